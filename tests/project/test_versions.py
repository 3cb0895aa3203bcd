"""What happens on a JAX or Flax in which a private name has moved, and the command that tells."""

import pathlib
import pkgutil
import re
import subprocess
import sys
import tomllib

import jax
import jax.numpy as jnp
import pytest
from packaging.requirements import Requirement

import jhooks
from jhooks._core.modules import libraries
from jhooks._jax import features
from tests.nets import Net, chain, scale, warm
from tests.small_hooks import add_one

ROOT = pathlib.Path(__file__).parents[2]
libraries.importable()  # Each declares its private names as it is loaded.
NAMES = {name.path: f for f in reversed(features.Feature.instances) for name in f.names}


def forward_hook(net):
    with net.on("forward", add_one):
        net(1.0)


def under_remat3(net):
    jax.config.update("jax_remat3", True)
    try:
        jhooks.capture(net, net.model)(1.0)
    finally:
        jax.config.update("jax_remat3", False)


def wrapper(net):
    with jhooks.register_forward_wrapper(net.model, lambda m, forward, args, _: forward(*args)):
        net(1.0)


# For each feature that is refused without its names: the libraries concerned, and a use of it.
BOTH = "linen", "nnx"
USES = {
    "any hook": (BOTH, forward_hook),
    "hooks on Linen modules": (["linen"], forward_hook),
    "hooks on NNX modules": (["nnx"], forward_hook),
    "hooks that are registered inside": (BOTH, lambda net: jax.jit(lambda: forward_hook(net))()),
    "host hooks": (BOTH, lambda net: net.on("forward", print, host=True)),
    "hooks on the calls of functions": (BOTH, lambda net: net.on("forward", add_one, at=":relu")),
    "hooks under jax_remat3": (BOTH, under_remat3),
    "hooks with state": (BOTH, lambda net: net.on("forward", lambda *_: (None, 0), state=0)),
    "eager": (BOTH, lambda net: jhooks.eager(net)),
    "wrappers on Linen": (["linen"], wrapper),
    "capture, remat and the tools": (["nnx"], lambda net: jhooks.capture(net, net.model)(1.0)),
    "parametrizations": (["nnx"], lambda net: jhooks.register_parametrization(net.model, abs)),
}


@pytest.fixture
def hide(monkeypatch):
    def hide(hidden):
        def resolve_name(path, usual=pkgutil.resolve_name):
            return usual(path + "_renamed" if path == hidden else path)

        monkeypatch.setattr(pkgutil, "resolve_name", resolve_name)
        features.look_up.cache_clear()

    yield hide
    features.look_up.cache_clear()


def test_every_private_name_is_there():
    for feature in NAMES.values():
        feature.require()


@pytest.mark.parametrize("name", NAMES)
def test_a_missing_name_disables_its_own_feature_and_no_other(library, name, hide):
    net, title = Net(library, chain(a=scale())), NAMES[name].title
    step = warm(jax.value_and_grad(net), 1.0)
    concerned, use = next((USES[key] for key in USES if title.startswith(key)), ((), None))
    assert use or NAMES[name].is_extra
    hide(name)
    if library in concerned:
        with pytest.raises(jhooks.HookError) as refusal:
            use(net)
        for part in (title, name.replace(":", "."), jax.__version__, features.TESTED_VERSIONS):
            assert part in str(refusal.value)
        assert jhooks.list_hooks() == []
    if library in concerned and use is forward_hook:
        assert step() == (3, 3)
    else:
        with net.on("forward", add_one, at="a"):
            with net.on("full_backward", lambda m, gi, go: (2 * gi[0],), at="a"):
                assert step() == (4, 6)


RENAME = """
import re, runpy, sys
from importlib.machinery import SourceFileLoader

usual, old_names = SourceFileLoader.get_code, re.compile(r"\\b(%s)\\b" % "|".join(sys.argv[1:]))

def get_code(loader, name):
    source = loader.get_source(name) if name.startswith("jax.") else ""
    if not old_names.search(source):
        return usual(loader, name)
    return compile(old_names.sub(r"\\1_renamed", source), loader.path, "exec", dont_inherit=True)

SourceFileLoader.get_code = get_code
runpy.run_module("jhooks", run_name="__main__")
"""


@pytest.mark.full
def test_the_command_finds_that_everything_works():
    done = subprocess.run([sys.executable, "-m", "jhooks"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\n(\d+) of \1 checks passed", done.stdout)
    assert done.stdout.count("works  forward hooks") == done.stdout.count("works  capture") == 2
    assert "OFF" not in done.stdout


@pytest.mark.full
def test_the_command_names_what_is_lost_on_a_jax_that_has_renamed_things():
    renamed = [
        *("_cached_compilation", "primitive_linearizations", "tracing_eqns", "backward_pass3"),
        *("_callback_op_sharding", "call_hi_primitive_p"),
    ]
    done = subprocess.run([sys.executable, "-c", RENAME, *renamed], capture_output=True, text=True)
    lines = [line.strip() for line in done.stdout.splitlines()]
    failed = [line.partition(": HookError")[0] for line in lines if line.startswith("FAILS")]
    lost = ["host hooks", "hooks on functions"]
    assert failed == [f"FAILS  {feature}" for feature in lost] * 2
    assert sum(line.startswith("OFF") for line in lines) == 4
    assert done.returncode == 1


@pytest.mark.parametrize("package", ["jax", "flax"])
def test_the_declared_bounds_are_the_stacks_that_are_tested(package):
    def pinned(stack):
        lines = (ROOT / ".ci" / f"{stack}.txt").read_text().split()
        return dict(line.split("==") for line in lines)[package]

    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (bounds,) = [r.specifier for r in map(Requirement, declared) if r.name == package]
    assert bounds == f">={pinned('floor')},<={pinned('newest')}"
    for stack in ("floor", "newest"):
        assert f"{package} {pinned(stack)}" in features.TESTED_VERSIONS


def test_a_traced_hook_needs_no_callback(library, hide):
    net = Net(library, scale())
    hide("jax._src.callback:_callback_op_sharding")
    assert jhooks.capture(net, net.model)(jnp.float32(1))[1]["output"][""] == 3

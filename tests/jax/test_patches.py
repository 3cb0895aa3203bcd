"""Each patch is installed only while a hook of its kind lives, whatever interrupts that."""

import itertools
import linecache
import pathlib
import sys

import flax
import jax
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import Net, Nnx, chain, scale, warm
from tests.small_hooks import add_one

PACKAGE = str(pathlib.Path(jhooks.__file__).parent)
OWNERS = {
    "linen": [
        sys.modules[f"flax.{name}"]
        for name in ("linen.module", "linen.transforms", "core.axes_scan")
    ],
    "nn.Module": [nn.Module],
    "nnx classes": [nnx.Linear, Nnx],
    "nnx.Module": [nnx.Module, type(nnx.Module)],
    "nnx graphs": [sys.modules["flax.nnx.graphlib"]],
    "nnx traces": [nnx.tracers.TraceState],
    "reads": [nnx.Variable, flax.core.Scope],
}


def attributes():
    """Every attribute, whatever its kind, but for the caches that Python itself adds."""
    return {
        (name, index, key): value
        for name, group in OWNERS.items()
        for index, owner in enumerate(group)
        for key, value in vars(owner).items()
        if not key.startswith(("__warning", "__annot", "__slotnames"))
    }


def changed(before):
    now, absent = attributes(), object()
    return {key for key in {*now, *before} if now.get(key, absent) is not before.get(key, absent)}


def patched(before):
    return {name for name, _, _ in changed(before)}


def anything(*_):
    return None


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("register", "want"),
    [
        (lambda: jhooks.register_optimizer_step_pre_hook(anything), set()),
        (lambda: jhooks.register_hook("x", anything), set()),
        (lambda: jhooks.register_state_dict_pre_hook(nn.Dense(1), anything), set()),
        (lambda: jhooks.register_state_dict_pre_hook(nnx.Linear, anything), set()),
        (
            lambda: jhooks.register_state_dict_pre_hook(Nnx(scale()), anything),
            {"nnx.Module", "nnx graphs"},
        ),
        (
            lambda: jhooks.register_module_buffer_registration_hook(anything),
            {"nn.Module", "nnx.Module"},
        ),
        (lambda: jhooks.register_forward_hook(nn.Dense, anything), {"linen"}),
        (
            lambda: jhooks.register_parametrization(nn.Dense, anything),
            {"linen", "reads", "nn.Module"},
        ),
        (
            lambda: jhooks.register_parametrization(nnx.Linear, anything),
            {"nnx classes", "nnx.Module", "nnx graphs", "reads"},
        ),
        (
            lambda: jhooks.register_forward_hook(nnx.Linear, anything),
            {"nnx classes", "nnx.Module", "nnx graphs"},
        ),
    ],
)
def test_a_hook_patches_only_what_it_needs(register, want):
    before, compiler = attributes(), dict(vars(pxla := sys.modules["jax._src.interpreters.pxla"]))
    with register():
        assert patched(before) == want
    assert (patched(before), vars(pxla)) == (set(), compiler)


@pytest.mark.parametrize(("cls", "name"), [(nn.Dense, "variables"), (nnx.Linear, "shape")])
def test_a_patched_property_is_seen_and_put_back(cls, name):
    before = attributes()
    with jhooks.register_parametrization(cls, anything):
        assert name in {key for _, _, key in changed(before)}
    assert changed(before) == set()


@pytest.mark.parametrize("inside", [False, True])
def test_a_model_traced_while_its_patches_were_absent_is_traced_again(library, inside):
    net, other = Net(library, scale()), nnx.Linear if library == "linen" else nn.Dense
    forward = jax.jit(lambda x: net(x))

    def run():
        for register in (
            lambda: jhooks.register_optimizer_step_pre_hook(anything),
            lambda: jhooks.register_forward_hook(other, anything),
        ):
            register()
            forward(1.0)
            with net.on("forward", add_one):
                yield forward(1.0)
            jhooks.remove_all_hooks()

    assert (jax.jit if inside else lambda f: f)(lambda: list(run()))() == [4, 4]


def test_a_hook_that_patches_nothing_still_warns_if_it_never_matched(library):
    net, tx = Net(library, scale()), optax.sgd(1.0)
    step = warm(lambda p: tx.update(jax.grad(net.forward)(p, 1.0), tx.init(p)), net.params)
    jhooks.register_optimizer_step_pre_hook(anything).remove()
    with pytest.warns(jhooks.HookWarning, match="hooked_optimizer"):
        with jhooks.register_optimizer_step_pre_hook(anything):
            step()


def interrupted(action, at):
    """Runs `action`, with Ctrl-C at the library's `at`-th line. False if it had fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and can_be_interrupted(frame) and next(lines) == at:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    def can_be_interrupted(frame):
        """Python checks for signals in calls and loops, not as it leaves a `with` or a `try`."""
        before, line = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 2 :][:2]
        return line.split()[0] != "with" and not (before.strip() == "finally:" and "(" not in line)

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.full
@pytest.mark.parametrize("by", [lambda model: model, type], ids=["instance", "class"])
@pytest.mark.parametrize("action", ["register", "disable", "enable", "remove", "remove all"])
def test_an_interrupt_leaves_a_hook_acting_exactly_if_it_is_listed(library, by, action):
    net, before = Net(library, chain(a=scale())), attributes()
    forward, at = jax.jit(lambda x: net(x)), 0

    def register():
        return jhooks.register_forward_hook(by(net.model), add_one, at="a")

    with register():  # The first hook of a process imports its library's package.
        net(1.0)
    while True:
        handle = None if action == "register" else register()
        if action == "enable":
            handle.disable()
        actions = {"register": register, "remove all": jhooks.remove_all_hooks}
        was_cut = interrupted(actions.get(action) or getattr(handle, action), at)
        listed = jhooks.list_hooks()
        assert net(1.0) == 3 + sum(hook.enabled for hook in listed)
        assert bool(patched(before)) == bool(listed)
        if at % 25 == 0:
            assert forward(1.0) == net(1.0)
        jhooks.remove_all_hooks()
        assert (net(1.0), forward(1.0), patched(before)) == (3, 3, set())
        if not was_cut:
            break
        at += 1 if at < 400 else 23  # By then it is wrapping one class after another.
    assert at > 30


@pytest.mark.full
def test_an_interrupted_capture_leaves_nothing_behind(library):
    net, before = Net(library, chain(a=scale())), attributes()
    captured = jhooks.capture(net, net.model, at="a")
    for at in itertools.count(0, 37):
        was_cut = interrupted(lambda: captured(1.0), at)
        assert (Net(library, scale())(1.0), net(1.0), patched(before)) == (3, 3, set())
        if not was_cut:
            break
    assert at > 500
    assert captured(1.0)[1]["output"]["a"] == 3

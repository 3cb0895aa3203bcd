"""That an executable is used again shows only as speed."""

import functools
import gc

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jhooks
from jhooks._core.registration import registry
from jhooks._hooks.reuse import executables, listener
from tests.nets import Net, chain, mesh, scale, warm
from tests.oracles.nested import X

pytestmark = pytest.mark.usefixtures("no_persistent_cache")


def test_each_program_has_its_own_scope_names(library):
    net = Net(library, scale())
    step = jax.jit(lambda x: net(x))
    kept = []

    def text(scope):
        hook = jax.named_scope(scope)(lambda module, args, out: jnp.sin(out))
        with net.on("forward", hook):
            kept.append(step.lower(1.0))
            return kept[-1].compile().as_text()

    assert "early/sin" in text("early")
    assert "late/sin" in text("late")
    assert "early/sin" in text("early")


def test_each_program_has_its_own_argument_names():
    with jhooks.register_forward_hook(nnx.Linear, print):
        lowered = [jax.jit(f).lower(1.0) for f in (lambda gain: -gain, lambda shift: -shift)]
        assert "shift" in [program.compile() for program in lowered][1].as_text()


def test_a_dump_is_written(tmp_path):
    with jhooks.register_forward_hook(nnx.Linear, print):
        first = jax.jit(lambda x: -x)
        first(1.0)
        jax.jit(lambda x: -x, compiler_options={"xla_dump_to": str(tmp_path / "xla")})(1.0)
        jax.config.update("jax_dump_ir_to", str(tmp_path / "jax"))
        try:
            jax.jit(lambda x: -x)(1.0)
        finally:
            jax.config.update("jax_dump_ir_to", "")
    assert list((tmp_path / "xla").iterdir())
    assert list((tmp_path / "jax").glob("*compile*"))


def multiply_by(k):
    return lambda module, args, out: k * out


def test_a_program_that_comes_out_the_same_is_not_compiled_again(library, compiles):
    net, hook = Net(library, chain(a=scale())), multiply_by(2)
    step, unrelated = warm(jax.grad(net), 1.0), warm(jnp.sort, X)

    def attempt(hook):
        compiles.clear()
        with net.on("forward", hook, at="a"):
            result = float(step())
            unrelated(), jnp.arctan(X)
        return result, len(compiles)

    assert attempt(hook)[0] == 6
    assert attempt(hook) == (6, 0)
    assert attempt(multiply_by(5)) == (15, 1)
    jax.clear_caches()
    gc.collect()
    assert attempt(hook) == (6, 3)


def test_a_reused_program_is_never_a_stale_one(library):
    net, devices, seen = Net(library, scale(1.0)), mesh(), []
    x = np.zeros(100_000, np.float32)

    def attempt(hook, **options):
        with net.on("forward", hook):
            kept.append(jax.jit(lambda x: net(x), **options))
            return kept[-1](given := jnp.array(x)), given

    kept = []  # Their programs stay in JAX's caches.
    for value in (1, 2):
        table = x.copy()
        table[54_321] = value
        assert attempt(lambda m, args, out, table=table: out + table)[0].sum() == value
    for spec in (jax.P(), jax.P("d")):
        sharding = jax.NamedSharding(devices, spec)
        result, _ = attempt(
            lambda m, args, out, s=sharding: jax.lax.with_sharding_constraint(out, s)
        )
        assert result.sharding.is_equivalent_to(sharding, 1)
    for donated in ((), (0,), ()):
        assert attempt(multiply_by(2), donate_argnums=donated)[1].is_deleted() == bool(donated)
    for device in jax.devices()[:2]:
        with jax.default_device(device):
            assert attempt(multiply_by(2))[0].devices() == {device}
    for value in (1, 2):
        attempt(lambda m, args, out, value=value: jax.debug.callback(lambda: seen.append(value)))
        jax.effects_barrier()
        fill = lambda _, value=value: x + value  # noqa: E731
        assert attempt(lambda m, args, out, f=fill: jax.pure_callback(f, out, out))[0][0] == value
    assert seen == [1, 2]


@pytest.mark.full
def test_the_programs_of_removed_hooks_warn_once_when_they_are_large(library, monkeypatch):
    jax.clear_caches()
    gc.collect()
    # The exceptions of earlier tests may still hold some programs, through their tracebacks.
    held = executables.bytes_held(registry.shared.keys.is_retired)
    monkeypatch.setattr(listener, "_BYTES_BEFORE_WARNING", held + 15_000)
    net = Net(library, scale())

    def attempt(k):
        with net.on("forward", multiply_by(k)):
            step()

    step = warm(lambda x: functools.reduce(lambda x, i: net(x) + i, range(100), x), 1.0)
    for _ in range(2):
        attempt(-1)
        with pytest.warns(jhooks.HookWarning, match=r"arguments.*jax.clear_caches\(\)") as caught:
            for k in range(8):
                attempt(k)
        assert len(caught) == 1
        jhooks.remove_all_hooks()
        jax.clear_caches()
        gc.collect()


def test_jaxs_cache_of_executables_can_be_cleared_while_a_hook_lives(library):
    net = Net(library, scale())
    forward = warm(lambda x: net(x), 1.0)
    with net.on("forward", multiply_by(2)):
        jax.extend.backend.clear_in_memory_compilation_cache()
        assert forward() == 6

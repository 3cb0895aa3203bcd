"""Hooks with JAX's export, donation and persistent cache, and with unusual dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from jhooks._jax.effects import ref_writes
from tests.models import Training, X
from tests.nets import FOUR_KINDS, Log, Net, Spec, close, plain, run_python, scale, warm


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_hooked_and_captured_steps_lower_for_accelerators(library, platform):
    run = Training(library)
    leaves, treedef = jax.tree.flatten(run.state)
    jhooks.register_forward_hook(type(run.model), lambda m, args, out: jnp.sin(out), at="fc")
    jhooks.register_module_full_backward_pre_hook(lambda m, go: (jnp.arctan2(go[0], 1),))
    captured = jhooks.capture(run.step, values=FOUR_KINDS, reduce=jhooks.stats)
    step = jax.jit(lambda leaves, x: jax.tree.leaves(captured(treedef.unflatten(leaves), x, 2)))
    text = jax.export.export(step, platforms=[platform])(leaves, X).mlir_module()
    assert "stablehlo.sine" in text
    assert "stablehlo.atan2" in text
    assert "callback" not in text


def test_an_exported_function_keeps_its_hooks(library):
    net = Net(library, scale())
    with net.on("forward", lambda m, args, out: -out):
        exported = jax.export.export(net.jitted)(net.params, 1.0)
    assert exported.call(net.params, 1.0) == -3


def test_donated_buffers(library):
    net, log = Net(library, scale(np.ones(64))), Log()
    update = lambda p: jax.tree.map(jnp.add, p, jax.grad(lambda p: net.forward(p, p["w"]).sum())(p))  # noqa: E731
    step = jax.jit(jhooks.capture(update, values="input"), donate_argnums=0)
    net.on("forward_pre", lambda m, args: log.append(args[0]), host=True)
    net.on("full_backward", lambda m, gi, go: (0 * gi[0],))
    params, inputs = jax.tree.map(jnp.copy, net.params), []
    for _ in range(3):
        old, (params, got) = params, step(params)
        assert old["w"].is_deleted()
        inputs.append(got["input"][""][0])
    close([inputs, log.read()], [[np.full(64, n) for n in (1, 2, 4)]] * 2)


@pytest.mark.full
def test_the_persistent_compilation_cache(tmp_path):
    script = f"""
import sys, jax, jhooks
from tests.nets import *
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
amount, hits = float(sys.argv[1]), []
jax.monitoring.register_event_listener(lambda event, **_: hits.append("cache_hits" in event))
for library in ("linen", "nnx"):
    net, log = Net(library, scale()), Log()
    step = warm(net, 1.0)
    with net.on("forward", lambda m, args, out: out + amount):
        assert step() == 3 + amount
        with net.on("forward", lambda m, args, out: log.append(out * amount), host=True):
            step()
    assert (step(), log) == (3, [(3 + amount) * amount])
assert any(hits) or amount == 1
"""
    for amount in "12":
        run_python(script, amount)


def test_sixty_four_bits(library):
    ref_writes._example_writes.cache_clear()  # As in a process that has had 64 bits from its start.
    with jax.enable_x64():
        net, log, tiny = Net(library, scale()), Log(), 2.0**-40
        loss = lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=2)[0]  # noqa: E731
        step = warm(jhooks.capture(jax.grad(loss), values="grad_input"), jnp.float64(1))
        net.on("full_backward", lambda m, gi, go: (gi[0] + tiny * jhooks.scan_index(),))
        net.on("full_backward", lambda m, gi, go: log.append(gi[0]), host=True)
        grad, got = step()
        assert (grad.dtype, grad) == (jnp.float64, 9 + 3 * tiny)
        assert (
            plain(got["grad_input"][""][0]) == plain(log.read()[::-1]) == [9 + 3 * tiny, 3 + tiny]
        )


def test_complex_values(library):
    net = Net(library, Spec(lambda m, z: z * z))
    step = warm(jhooks.capture(jax.grad(lambda z: net(z).imag), values="grad_output"), 1 + 2j)
    net.on("full_backward", lambda m, gi, go: (gi[0] * 1j,))
    grad, got = step()
    assert grad == 1j * jax.grad(lambda z: (z * z).imag)(1 + 2j)
    assert got["grad_output"][""] == jax.grad(jnp.imag)(0j)

import concurrent.futures
import functools
import gc
import itertools
import os
import socket
import subprocess
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.models import NnxMlp, Training, X, numbers
from tests.nets import (
    ENDURANCE,
    ROOT,
    Log,
    Net,
    Nnx,
    Spec,
    chain,
    close,
    collect,
    plain,
    run_python,
    scale,
    warm,
)

ALL = ("input", "output", "grad_input", "grad_output")
ENV = os.environ | {"JAX_PLATFORMS": "cpu"}  # This process may hold the accelerator.


@pytest.mark.filterwarnings("ignore:.*has been registered 10 times")
@pytest.mark.usefixtures("no_persistent_cache")  # One thread would read what another is writing.
@pytest.mark.parametrize("by_class", [False, True])
def test_eight_threads_see_their_hooks_exactly_while_registered(library, by_class):
    net = Net(library, chain(a=scale(0.0)))
    step, x, start = jax.jit(lambda x: net(x)), np.zeros(8, np.float32), threading.Barrier(8)
    step(x)

    def work(i):
        seen, target = [], net.cls if by_class else net.model
        start.wait()
        for n in range(1, 4):
            hook = lambda m, args, out, n=n: out.at[i].add(n)  # noqa: E731
            handle = jhooks.register_forward_hook(target, hook, at="a")
            for change in (list, handle.disable, handle.enable, handle.remove):
                change()
                seen.append(np.asarray(step(x))[i])
        return seen

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert results == [[value for n in range(1, 4) for value in (n, 0, n, 0)]] * 8
    assert not step(x).any()


def growth(cycle):
    """How many more memory blocks and arrays are held after 2,000 cycles or more than before."""

    def held():
        collect()
        return np.array([sys.getallocatedblocks(), len(jax.live_arrays())])

    for _ in range(200):
        cycle()
    before = held()
    for _ in range(2_000 * ENDURANCE):
        cycle()
    return held() - before


def test_memory_is_flat_over_eager_cycles(library):
    net, targets = (
        Net(library, scale()),
        itertools.cycle([lambda net: net.model, lambda net: net.cls]),
    )

    def cycle():
        with jhooks.register_forward_hook(next(targets)(net), lambda m, args, out: -out):
            assert net(1.0) == -3

    blocks, arrays = growth(cycle)
    assert blocks < 500  # One leaked object in each cycle would be 2,000.
    assert arrays <= 0


def test_memory_is_flat_over_toggled_and_captured_steps(library):
    net = Net(library, chain(a=scale()))
    step = jax.jit(jhooks.capture(jax.grad(net), net.model, values=ALL))
    handle = net.on("full_backward", lambda m, gi, go: (-gi[0],), at="a")
    toggles = itertools.cycle([(handle.enable, -3), (handle.disable, 3)])

    def cycle():
        toggle, want = next(toggles)
        toggle()
        assert float(step(1.0)[0]) == want

    blocks, arrays = growth(cycle)
    assert blocks < 500
    assert arrays <= 0


def hook_everything(run):
    jhooks.register_forward_pre_hook(run.model, lambda m, args: args, at="**")
    jhooks.register_forward_hook(type(run.model), lambda m, args, out: out * 1, at="fc")
    jhooks.register_full_backward_pre_hook(run.model, lambda m, go: go, at="**")
    jhooks.register_module_full_backward_hook(lambda m, gi, go: gi)
    jhooks.register_module_full_backward_hook(lambda *_: None, host=True)


def test_no_tracer_leaks(library):
    reference, run = Training(library), Training(library)
    want = reference.step(reference.state, X, 2)
    hook_everything(run)
    step = jhooks.capture(run.step, run.model, values=ALL)
    with jax.checking_leaks():
        result, _ = (jax.jit if library == "linen" else nnx.jit)(step, static_argnums=2)(
            run.state, X, 2
        )
    close(numbers(result), numbers(want))


def test_a_compiled_step_and_live_hooks_keep_no_model_or_array(library):
    run = Training(library)
    hook_everything(run)
    step = jax.jit(jhooks.capture(run.step, values=ALL), static_argnums=2)
    find = jhooks.find_nonfinite(run.step)
    step(run.state, X, 2), find(run.state, X, 2)
    refs = [weakref.ref(x) for x in jax.tree.leaves(run.state)]
    refs += [weakref.ref(run.model)] * (library == "nnx")  # A TrainState's apply_fn is static.
    del run
    gc.collect()
    assert [ref() for ref in refs] == [None] * len(refs)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward_pre", "forward", "full_backward", "reduce", "fn"])
@pytest.mark.parametrize("inside_capture", [False, True])
def test_an_error_leaves_everything_usable(library, error, where, inside_capture):
    def fail(*_):
        raise error

    reference, run = Training(library), Training(library)
    jit = jax.jit if library == "linen" else nnx.jit
    unpatched, before = nnx.Linear.__call__, numbers(run.state)
    fn = (lambda *args: fail(run.step(*args))) if where == "fn" else run.step
    if inside_capture or where in ("reduce", "fn"):
        fn = jhooks.capture(fn, run.model, values=ALL, reduce=fail if where == "reduce" else None)
    handle = jhooks.register_module_forward_hook(lambda m, args, out: out)
    if where not in ("reduce", "fn"):
        getattr(jhooks, f"register_{where}_hook")(type(run.model), fail, at="out")
    with pytest.raises(error):
        (fn if inside_capture else jit(fn, static_argnums=2))(run.state, X, 2)
    assert len(jhooks.list_hooks()) == (1 if where in ("reduce", "fn") else 2)
    with pytest.raises(jhooks.HookError):
        jhooks.current_path()
    handle.remove(), jhooks.remove_all_hooks()
    assert nnx.Linear.__call__ is unpatched
    close(numbers(run.state), before)
    close(numbers(run.step(run.state, X, 2)), numbers(reference.step(reference.state, X, 2)))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_hooked_and_captured_steps_lower_for_accelerators(library, platform):
    run = Training(library)
    leaves, treedef = jax.tree.flatten(run.state)
    jhooks.register_forward_hook(type(run.model), lambda m, args, out: jnp.sin(out), at="fc")
    jhooks.register_module_full_backward_pre_hook(lambda m, go: (jnp.arctan2(go[0], 1),))
    captured = jhooks.capture(run.step, values=ALL, reduce=jhooks.stats)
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


@pytest.mark.parametrize("first", ["interceptor", "hook"])
def test_a_users_interceptor_runs_outside_the_hooks_in_any_order_of_entry(first):
    def times_ten(body, args, kwargs, context):
        out = body(*args, **kwargs)
        return 10 * out if context.method_name == "__call__" else out

    net, add_one = Net("linen", scale()), lambda m, args, out: out + 1
    handle = net.on("forward", add_one) if first == "hook" else None
    with nn.intercept_methods(times_ten):
        handle = handle or net.on("forward", add_one)
        assert jax.jit(lambda x: net(x))(1.0) == 40
        handle.remove()
        assert net(1.0) == 30
    assert net(1.0) == 3


def test_linen_sow_and_capture_intermediates():
    net = Net("linen", chain(a=scale()))
    net.on("forward", lambda m, args, out: (m.sow("intermediates", "raw", out), None)[1], at="a")
    net.on("forward", lambda m, args, out: out + 1, at="a")
    step = jhooks.capture(lambda x: net(x, capture_intermediates=True), at="a")
    (_, sown), got = jax.jit(step)(1.0)
    assert plain(sown["intermediates"]["a"]) == {"raw": (3,), "__call__": (4,)}
    assert got["output"]["a"] == 4


def test_nnx_sow_under_capture():
    model = Nnx(chain(a=scale()))
    sow = lambda m, args, out: (m.sow(nnx.Intermediate, "raw", out), None)[1]  # noqa: E731
    jhooks.register_forward_hook(model, sow, at="a")
    jhooks.capture(lambda m, x: m(x))(model, 1.0)
    nnx.jit(lambda m, x: m(x))(model, 2.0)
    assert plain(model.a.raw.get_value()) == (3, 6)


@pytest.mark.parametrize("registered", ["before", "inside"])
def test_nnx_capture(registered):
    model, unpatched = NnxMlp(), (NnxMlp.__call__, nnx.Linear.__call__)
    want = model.fc(X) + 1
    register = lambda: jhooks.register_forward_hook(nnx.Linear, lambda m, args, out: out + 1)  # noqa: E731

    def forward(model):
        handle = register() if registered == "inside" else None
        return model.fc(X), handle and handle.remove()

    if registered == "before":
        register()
    (y, _), sown = nnx.capture(forward, nnx.Intermediate, method_outputs=nnx.Intermediate)(model)
    close(y, want)
    assert len(sown["fc"]["__call__"].get_value()) == 1
    jhooks.remove_all_hooks()
    assert (NnxMlp.__call__, nnx.Linear.__call__) == unpatched


def test_a_wrapper_that_someone_else_puts_back_does_not_double_later_hooks():
    class Model(nnx.Module):
        def __call__(self, x):
            return x

    model, add_one = Model(), lambda m, args, out: out + 1
    handle = jhooks.register_forward_hook(Model, add_one)
    nnx.capture(lambda m: handle.remove(), nnx.Intermediate, method_outputs=nnx.Intermediate)(model)
    with jhooks.register_forward_hook(Model, add_one):
        assert model(0) == 1


def test_two_processes_get_the_numbers_of_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def train(count):
        command = [
            sys.executable,
            "-m",
            "tests.core.distributed_training",
            str(count),
            str(port),
            str(tmp_path),
        ]
        workers = [subprocess.Popen([*command, str(i)], cwd=ROOT, env=ENV) for i in range(count)]
        try:
            assert [worker.wait(240) for worker in workers] == [0] * count
        finally:
            for worker in workers:
                worker.kill()
        return [dict(np.load(tmp_path / f"{count}-{i}.npz")) for i in range(count)]

    (alone,), (first, second) = train(1), train(2)
    close(first, alone)
    for library in ("linen", "nnx"):  # Host hooks run in the process that has the first device.
        assert alone.pop(f"{library} host").shape == (3, 8, 4)
        assert second.pop(f"{library} host").size == 0
        assert alone.pop(f"{library} watch").shape[1:] == (2,)
        assert second.pop(f"{library} watch").size == 0
    close(second, alone)


def test_a_garbage_collection_during_registration_does_not_deadlock():
    script = """
import gc, threading, jhooks
def litter():
    cycle = [threading.local()]
    cycle.append(cycle)
keep = jhooks.register_hook("x", abs)
gc.callbacks.append(lambda phase, _: phase == "stop" and litter())
for threshold in range(1, 60):
    gc.set_threshold(threshold)
    jhooks.register_hook("x", abs).remove()
"""
    run_python(script)


@pytest.mark.parametrize("kind", ["forward_pre", "forward"])
def test_hooks_leave_room_on_the_stack_for_a_deep_nnx_model(kind):
    class Outer(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return self.inner(x) + 1

    model, log = functools.reduce(lambda m, _: Outer(m), range(150), abs), Log()
    getattr(jhooks, f"register_{kind}_hook")(model, log.hook("ran"), at="**", host=True)
    assert (jax.jit(lambda x: model(x))(0.0), len(log.read())) == (150, 150)

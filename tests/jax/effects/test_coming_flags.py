"""Under JAX's experimental flags, a hook works, or is refused inside the operation concerned."""

import contextlib

import jax
import jax.numpy as jnp
import pytest

import jhooks
from jhooks import HookError, capture
from tests.nets import DOUBLE, Log, Net, Spec, close, plain, warm

FLAGS = ["jax_remat3", "jax_scan3", "jax_custom_vjp3", "jax_custom_jvp3"]
PRESENT = [flag for flag in FLAGS if flag in jax.config.values]


@contextlib.contextmanager
def turned_on(flag):
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, False)


def scanned(f):
    return lambda x: jax.lax.scan(lambda _, x: (None, f(x)), None, jnp.full(2, x))[1][1]


def with_custom_vjp(f):
    custom = jax.custom_vjp(lambda x: f(x))
    custom.defvjp(lambda x: (f(x), None), lambda _, g: (5 * g,))
    return custom


def with_custom_jvp(f):
    custom = jax.custom_jvp(lambda x: f(x))
    custom.defjvp(lambda xs, ts: (f(xs[0]), 5 * ts[0]))
    return custom


AROUND = dict(zip(FLAGS, [jax.checkpoint, scanned, with_custom_vjp, with_custom_jvp], strict=True))


@pytest.mark.parametrize("flag", PRESENT)
def test_capture_and_host_hooks_work_beside_the_operation(library, flag):
    net, log = Net(library, DOUBLE), Log()
    with turned_on(flag):
        forward = jax.jit(lambda x: AROUND[flag](jnp.abs)(net(x)))
        assert forward(1.0) == 2
        assert plain(jax.jit(capture(forward))(1.0)[1]["output"][""]) == 2
        net.on("forward", log.hook(), host=True)
        assert (forward(1.0), log.read()) == (2, [((1,), 2)])


@pytest.mark.parametrize("flag", PRESENT)
def test_gradient_hooks_work_to_the_second_order(library, flag):
    net = Net(library, Spec(lambda m, x: x**3))
    with turned_on(flag):
        first, hessian = warm(jax.grad(net), 2.0), warm(jax.hessian(net), 2.0)
        second = warm(jax.grad(jax.grad(lambda x: jhooks.point(x, "x") ** 3)), 2.0)
        net.on("full_backward", lambda m, gi, go: (2 * gi[0],))
        jhooks.register_hook("x", lambda g: 2 * g)
        assert (first(), hessian(), second(), jax.grad(net)(2.0)) == (24, 24, 48, 24)
        _, got = capture(net, net.model, values="grad_input", grad=True)(jnp.float32(2))
        assert plain(got["grad_input"][""]) == (24,)


@pytest.mark.parametrize("flag", PRESENT)
def test_a_traced_hook_works_inside_the_operation(library, flag):
    net = Net(library, DOUBLE)
    with turned_on(flag):
        forward = warm(AROUND[flag](lambda x: net(x)), 1.0)
        net.on("forward", lambda m, args, out: out + 1)
        assert forward() == 3


def test_a_backward_hook_works_inside_the_new_remat(library):
    net = Net(library, DOUBLE)
    with turned_on("jax_remat3"):
        step = warm(jax.grad(jax.checkpoint(lambda x: jnp.sin(net(x)))), 1.0)
        net.on("full_backward", lambda m, gi, go: (gi[0] + 1,))
        close(step(), 2 * jnp.cos(2.0) + 1)


def test_a_write_to_a_ref_inside_the_new_remat_is_refused(library):
    net, calls = Net(library, DOUBLE), jax.new_ref(0)

    def count(module, args, output):
        calls[...] += 1

    with turned_on("jax_remat3"):
        forward = jax.jit(jax.checkpoint(lambda x: net(x)))
        forward(1.0)
        net.on("forward", count)
        with pytest.raises(HookError, match="ref"):
            forward.trace(1.0)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_scan3"])
@pytest.mark.parametrize("between", [lambda f: f, jax.jit], ids=["", "jit"])
@pytest.mark.parametrize("use", ["capture", "host", "scan_index", "loop_index", "site_key"])
def test_what_would_go_wrong_inside_the_operation_is_refused(library, flag, between, use):
    net = Net(library, DOUBLE)
    hooks = {
        "scan_index": lambda m, args, out: out + jhooks.scan_index(),
        "loop_index": lambda m, args, out: out + jhooks.loop_index(default=-1),
        "site_key": lambda m, args, out: jax.random.normal(jhooks.site_key(jax.random.key(0))),
    }
    with turned_on(flag):
        forward = jax.jit(AROUND[flag](between(lambda x: net(x))))
        forward(1.0)
        if use == "capture":
            forward = capture(forward)
        elif use == "host":  # The oldest JAX can call the host from a scan, but not count it.
            net.on("forward", lambda *_: print(jhooks.loop_index(default=-1)), host=True)
        else:
            net.on("forward", hooks[use])
        for _ in range(2):
            with pytest.raises(HookError, match=f"inside .* {flag}.*narrow `at`"):
                forward(1.0)
                jhooks.flush()


def test_loop_index_counts_a_while_loop_under_jax_scan3(library):
    net = Net(library, DOUBLE)
    with turned_on("jax_scan3"):
        loop = warm(lambda x: jax.lax.while_loop(lambda x: x < 9, net, x), 1.0)
        net.on("forward", lambda m, args, out: out + jhooks.loop_index())
        assert loop() == 2 * (2 * 2 + 1) + 2


@pytest.mark.parametrize("flag", [flag for flag in PRESENT if "custom" in flag])
def test_inside_a_new_custom_derivative_nothing_is_lost_in_silence(library, flag):
    net, log = Net(library, DOUBLE), Log()
    with turned_on(flag):
        forward = jax.jit(AROUND[flag](lambda x: net(x)))
        step = warm(jax.value_and_grad(forward), 1.0)
        with pytest.raises(HookError, match="capture of ''.*Custom"):
            capture(forward)(1.0)
        with net.on("forward", log.hook(), host=True):
            assert (step(), log.read()) == ((2, 5), [((1,), 2)])
        with net.on("forward", lambda m, args, out: out + jhooks.loop_index(default=-1)):
            with pytest.raises(HookError, match="Custom.*loop_index"):
                jax.lax.while_loop(lambda x: x < 9, forward, 2.0)


@pytest.mark.parametrize("flag", [flag for flag in PRESENT if "custom" in flag])
def test_a_call_inside_a_new_custom_derivative_is_refused(library, flag):
    with turned_on(flag):
        custom = AROUND[flag](jnp.tanh)
        net = Net(library, Spec(lambda m, x: custom(x) + jnp.tanh(x)))
        step = warm(lambda x: (net(x), jax.value_and_grad(net)(x)[0]), 1.0)
        with pytest.raises(HookError, match="has a custom derivative"):
            with net.on("forward", lambda m, args, out: 0 * out, at=":tanh"):
                step()

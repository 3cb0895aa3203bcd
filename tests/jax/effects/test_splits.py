"""A hook fires once for each call, also where `grad` splits the operation around it in two."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import ONE, Net, scale, warm
from tests.small_hooks import count


@pytest.fixture
def net(library):
    return Net(library, scale(2.0))


def check_three_calls(net, step, want):
    seen = []
    handle = net.on("forward", count, state=0)
    net.on("forward", lambda m, args, out: seen.append(float(args[0])), host=True)
    with jhooks.watch(net.model, values="output", reduce=jnp.sum) as run:
        assert step() == want
    assert handle.state == {"": 3}
    assert run.steps.tolist() == [0] and len(run.history) == 3
    return seen


def in_cond(fn):
    return lambda y: jax.lax.cond(y > 0, fn, lambda y: y, y)


def in_remat(fn):
    return jax.checkpoint(lambda y: fn(y))


def in_while(fn, iterations=1):
    def loop(y):
        return jax.lax.while_loop(
            lambda carry: carry[0] < iterations, lambda carry: (carry[0] + 1, fn(carry[1])), (0, y)
        )[1]

    return loop


AROUND = {
    "cond": in_cond,
    "remat": in_remat,
    "while": in_while,
    "cond in remat": lambda fn: in_remat(in_cond(fn)),
}


@pytest.mark.needs("watch")
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("is_used, varies", [(True, False), (False, False), (False, True)])
def test_an_operation_without_gradients_in_a_differentiated_scan(net, around, is_used, varies):
    def loss(x, ys):
        first = ys[0]

        def body(total, y):
            factor = AROUND[around](net)(y if varies else first)
            return total * x * (factor if is_used else 1), None

        return jax.lax.scan(body, x, ys)[0]

    step = warm(jax.grad(loss), ONE, np.float32([1, 2, 3]))
    seen = check_three_calls(net, step, want=32 if is_used else 4)
    assert seen == ([1, 2, 3] if varies else [1, 1, 1])


def step_with_a_loop(net, stopped, has_remat):
    def loss(x):
        start = jax.lax.stop_gradient(x) if stopped == "input" else x
        end = in_while(net, 3)(start)
        return x * jax.lax.stop_gradient(end)

    return warm(jax.grad(in_remat(loss) if has_remat else loss), ONE)


@pytest.mark.needs("watch")
@pytest.mark.parametrize(
    "stopped, has_remat", [("input", True), ("input", False), ("output", False)]
)
def test_a_while_loop_whose_gradient_is_stopped(net, stopped, has_remat):
    step = step_with_a_loop(net, stopped, has_remat)
    assert check_three_calls(net, step, want=8) == [1, 2, 4]


def test_a_while_loop_that_has_tangents_under_remat(net):
    step, seen = step_with_a_loop(net, "output", has_remat=True), []
    net.on("forward", lambda m, args, out: seen.append(float(out)), host=True)
    assert step() == 8 and seen == [2, 4, 8]
    net.on("forward", count, state=0)
    with pytest.raises(jhooks.HookError, match="Put stop_gradient on the loop's inputs"):
        step()


@pytest.mark.needs("eager")
@pytest.mark.parametrize("has_remat", [True, False])
def test_an_eager_hook_in_a_while_loop(net, has_remat):
    def loss(x):
        return x * in_while(net, 3)(jax.lax.stop_gradient(x))

    step, seen = jhooks.eager(jax.grad(in_remat(loss) if has_remat else loss)), []
    step(ONE)
    net.on("forward", lambda m, args, out: seen.append(float(out)))
    assert step(ONE) == 8 and seen == [2, 4, 8]


@pytest.mark.parametrize("has_remat", [True, False])
def test_a_while_loop_under_linearize(net, has_remat):
    def tangent(x):
        loop = in_while(net, 3)
        _, linear = jax.linearize(in_remat(loop) if has_remat else loop, x)
        return linear(x)

    step, seen = warm(tangent, ONE), []
    net.on("forward", lambda m, args, out: seen.append(float(out)), host=True)
    assert step() == 8 and seen == [2, 4, 8]
    _, got = jhooks.capture(tangent, net.model, max_iterations=3)(ONE)
    assert {key: x.tolist() for key, x in got["output"].items()} == {"": [2, 4, 8]}

    net.on("forward", lambda m, args, out, factor: (out * factor, factor + 1), state=1.0)
    with pytest.raises(jhooks.HookError, match="runs again for its tangents"):
        step()

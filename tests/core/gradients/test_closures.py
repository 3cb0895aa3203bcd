"""A backward hook may close over the tracers of its own step."""

import collections

import jax
import jax.extend.backend
import pytest

import jhooks
from tests.nets import Net, chain, plain, scale


class Tracker:
    """Holds the forward pass's tracers, though its backward hook does not use them."""

    def __init__(self):
        self.outputs, self.grads, self.calls = [], [], 0

    def forward(self, module, args, out):
        self.outputs.append(out)

    def backward(self, module, grad_output):
        self.calls += 1
        self.grads.append(grad_output[0])


def test_a_hook_that_holds_forward_tracers_cannot_also_store_its_gradient(library):
    net, tracker = Net(library, scale()), Tracker()

    def step(x):
        net.on("forward", tracker.forward, host=False)
        net.on("full_backward_pre", tracker.backward, host=False)
        return jax.grad(net)(x)

    with pytest.raises(jhooks.HookError, match="cannot store its gradient.*list of its own"):
        jax.jit(step)(1.0)
    assert tracker.calls == 1


def test_it_can_with_a_list_of_its_own(library):
    net, outputs, grads = Net(library, scale()), [], []

    def loss(x):
        return net(x) ** 2, outputs

    def step(x):
        net.on("forward", lambda m, args, out: outputs.append(out), host=False)
        net.on("full_backward_pre", lambda m, go: grads.append(go[0]), host=False)
        return jax.grad(loss, has_aux=True)(x), grads

    assert plain(jax.jit(step)(1.0)) == ((18, [3]), [6])


@pytest.mark.all_cases
@pytest.mark.parametrize("held", ["of the step", "of the loss"])
@pytest.mark.parametrize("host", [None, False])
def test_a_hook_that_merely_holds_a_tracer_runs_once(library, held, host):
    net, factors, holder = Net(library, scale()), iter([2.0, 5.0]), {}

    def hook(module, grad_output):
        assert holder
        return (next(factors) * grad_output[0],)

    def step(x):
        def loss(y):
            holder["x"] = x if held == "of the step" else y
            with net.on("full_backward_pre", hook, host=host):
                return net(y)

        return jax.grad(loss)(x)

    assert jax.jit(step)(1.0) == 2 * 3
    assert list(factors) == [5.0]


def test_a_hook_may_store_the_gradients_of_two_passes_in_one_step(library):
    net = Net(library, scale())

    @jax.jit
    def step(x):
        grads = []
        with net.on("full_backward", lambda m, gi, go: grads.append(gi[0]), host=False):
            jax.grad(net)(x)
            jax.grad(lambda x: 2 * net(x))(x)
        return grads

    assert plain(step(1.0)) == [3, 6]


@pytest.mark.all_cases
@pytest.mark.parametrize("kind", ["module", "point", "hook_grad"])
def test_a_hook_that_uses_an_argument_of_the_step_outlasts_that_trace(library, kind):
    net = Net(library, scale(1.0))

    def gradient(x, gain):
        def loss(x):
            if kind == "module":
                net.on("full_backward", lambda m, gi, go: (gain * gi[0],))
            if kind == "point":
                jhooks.register_hook("x", lambda g: gain * g)
            if kind == "hook_grad":
                x = jhooks.hook_grad(x, lambda g: gain * g)
            return net(jhooks.point(x, "x")) ** 2

        return jax.grad(loss)(x)

    step = jax.jit(gradient)
    with jax.checking_leaks():
        assert step(1.0, 5.0) == 2 * 5
    # The hook runs again in the second backward pass, when the step's tracers are long dead.
    assert jax.grad(step)(1.0, 5.0) == 2 * 5 * 5


def test_a_backward_hook_that_uses_tracers_runs_once_on_the_users_own_objects(library):
    net = Net(library, chain(a=scale(2.0), b=scale(3.0)))
    saved, gains = collections.namedtuple("Saved", "outputs")([]), iter([10, 100, 7, 7])

    def step(x):
        net.on("forward", lambda m, args, out: saved.outputs.append(out), at="*", host=False)
        weigh = lambda m, go: (go[0] * saved.outputs.pop() * next(gains),)  # noqa: E731
        net.on("full_backward_pre", weigh, at="*")
        return jax.grad(net)(x)

    assert jax.jit(step)(1.0) == (2 * 2 * 10) * (3 * 6 * 100)

"""A backward hook may close over the tracers of its own step."""

import collections

import jax
import jax.extend.backend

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


def test_a_backward_hook_that_holds_tracers_changes_its_variables_once(library):
    net, tracker, total = Net(library, scale()), Tracker(), 0

    def step(x):
        def add(module, grad_output):
            nonlocal total
            total += len(tracker.outputs) * grad_output[0]

        net.on("forward", tracker.forward, host=False)
        net.on("full_backward_pre", tracker.backward, host=False)
        net.on("full_backward_pre", add, host=False)
        return jax.grad(lambda x: net(x) ** 2)(x), tracker.grads, total

    assert plain(jax.jit(step)(1.0)) == (18, [6], 6)
    assert tracker.calls == 1


def test_a_backward_hook_that_uses_tracers_runs_once_on_the_users_own_objects(library):
    net = Net(library, chain(a=scale(2.0), b=scale(3.0)))
    saved, gains = collections.namedtuple("Saved", "outputs")([]), iter([10, 100, 7, 7])

    def step(x):
        net.on("forward", lambda m, args, out: saved.outputs.append(out), at="*", host=False)
        weigh = lambda m, go: (go[0] * saved.outputs.pop() * next(gains),)  # noqa: E731
        net.on("full_backward_pre", weigh, at="*")
        return jax.grad(net)(x)

    assert jax.jit(step)(1.0) == (2 * 2 * 10) * (3 * 6 * 100)

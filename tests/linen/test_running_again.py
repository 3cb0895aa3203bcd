"""A hook may call the compact module that it is on, or one around that."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import jhooks
from tests.nets import EAGER, close


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        shift = self.param("shift", nn.initializers.normal(1.0), (2,))
        hidden = jnp.tanh(nn.Dense(2)(x))
        return nn.Dense(2)(hidden) + shift


X = jnp.array([1.0, -2.0])
VARIABLES = Block().init(jax.random.key(0), X)


def plainly(x):
    return Block().apply(VARIABLES, x)


RUNNING = []


def outermost_only(hook):
    """The calls that a hook makes are left without hooks."""

    def guarded(*args):
        if RUNNING:
            return None
        RUNNING.append(hook)
        try:
            return hook(*args)
        finally:
            RUNNING.pop()

    return guarded


@pytest.mark.all_cases
@pytest.mark.parametrize("run", [jax.jit, lambda fn: fn, EAGER])
def test_before_and_after_its_call_and_more_than_once(run):
    want = plainly(plainly(plainly(X))) - plainly(0 * X) - plainly(2 * X)
    step = run(lambda x: plainly(x))
    step(X)

    def before(module, args):
        return module(module(*args))

    def after(module, args, out):
        return out - module(0 * X) - module(2 * X)

    jhooks.register_forward_pre_hook(Block, outermost_only(before))
    jhooks.register_forward_hook(Block, outermost_only(after))
    close(step(X), want)


def test_from_a_hook_on_its_child():
    hidden = X @ VARIABLES["params"]["Dense_0"]["kernel"] + plainly(0 * X)
    want = nn.Dense(2).apply({"params": VARIABLES["params"]["Dense_1"]}, jnp.tanh(hidden))
    hook = outermost_only(lambda module, args, out: out + module.parent(0 * X))
    with jhooks.register_forward_hook(Block, hook, at="Dense_0"):
        close(jax.jit(lambda x: plainly(x))(X), want + VARIABLES["params"]["shift"])

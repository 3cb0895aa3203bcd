"""Adds hooks to a training step that is already compiled, and takes them away again."""

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

import jhooks


class Mlp(nn.Module):  # It knows nothing of hooks.
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.tanh(nn.Dense(32, name="hidden")(x))
        return nn.Dense(1, name="head")(x)


x = jnp.linspace(-3, 3, 64)[:, None]
y = jnp.sin(x)
model, optimizer = Mlp(), optax.adam(0.02)
params = model.init(jax.random.key(0), x)
state = params, optimizer.init(params)


@jax.jit
def train_step(state: tuple) -> tuple[tuple, jax.Array, jax.Array]:
    params, optimizer_state = state
    loss, grads = jax.value_and_grad(lambda p: ((model.apply(p, x) - y) ** 2).mean())(params)
    updates, optimizer_state = optimizer.update(grads, optimizer_state)
    hidden_norm = jnp.linalg.norm(grads["params"]["hidden"]["kernel"])
    return (optax.apply_updates(params, updates), optimizer_state), loss, hidden_norm


def train(state: tuple, steps: int) -> tuple:
    for _ in range(steps):
        state, _, _ = train_step(state)
    return state


def report(title: str, state: tuple) -> None:
    _, loss, hidden_norm = train_step(state)
    print(f"{title:<28} loss {loss:.4f}   hidden gradient {hidden_norm:.6f}")


def silence_half(module: nn.Module, args: tuple, output: jax.Array) -> jax.Array:
    return output.at[:, :16].set(0)


def clip(module: nn.Module, grad_input: tuple, grad_output: tuple) -> tuple:
    return (grad_input[0].clip(-1e-5, 1e-5),)


state = train(state, 20)  # The step is compiled from here on.
report("after 20 steps", state)

forward_hook = jhooks.register_forward_hook(model, silence_half, at="hidden")
report("with a forward hook", state)

backward_hook = jhooks.register_full_backward_hook(model, clip, at="head")
report("and a clipping hook", state)

backward_hook.remove()
forward_hook.remove()
report("with both removed", state)

report("after 200 more steps", train(state, 200))

"""A realistic model in Linen and in NNX, with the same names, and a training step for each."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn, nnx
from flax.training import train_state

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


class LinenMlp(nn.Module):
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x, *, train=True):
        types = {"dtype": self.dtype, "param_dtype": self.dtype}
        x = nn.Dense(4, name="fc", **types)(x)
        x = nn.BatchNorm(name="norm", **types)(x, use_running_average=not train)
        x = nn.Dropout(0.25, name="drop")(jnp.tanh(x), deterministic=not train)
        return nn.Dense(2, name="out", **types)(x)


class NnxMlp(nnx.Module):
    def __init__(self, dtype=jnp.float32, seed=0):
        options = {"dtype": dtype, "param_dtype": dtype, "rngs": nnx.Rngs(seed)}
        self.fc = nnx.Linear(3, 4, **options)
        self.norm = nnx.BatchNorm(4, **options)
        self.drop = nnx.Dropout(0.25, rngs=options["rngs"])
        self.out = nnx.Linear(4, 2, **options)

    def __call__(self, x, *, train=True):
        x = self.norm(self.fc(x), use_running_average=not train)
        return self.out(self.drop(jnp.tanh(x), deterministic=not train))


class TrainState(train_state.TrainState):
    batch_stats: dict


def linen_step(state, x, power):
    def loss(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        rngs = {"dropout": jax.random.key(state.step)}
        y, updated = state.apply_fn(variables, x, rngs=rngs, mutable="batch_stats")
        return (y**power).mean(), updated

    (value, updated), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, **updated), value


def nnx_step(state, x, power):
    model, optimizer = state
    value, grads = nnx.value_and_grad(lambda model: (model(x) ** power).mean())(model)
    optimizer.update(model, grads)
    return state, value


class Training:
    """`state, loss = step(state, x, power)`, where `power` is static."""

    def __init__(self, library, tx=None, dtype=jnp.float32):
        tx = tx or optax.sgd(0.1, momentum=0.9)
        if library == "linen":
            self.model, self.step = LinenMlp(dtype), linen_step
            variables = self.model.init(jax.random.key(0), X, train=False)
            self.state = TrainState.create(apply_fn=self.model.apply, tx=tx, **variables)
            self.state = self.state.replace(step=jnp.int32(0))
        else:
            self.model, self.step = NnxMlp(dtype), nnx_step
            self.state = self.model, nnx.Optimizer(self.model, tx, wrt=nnx.Param)


def numbers(tree):
    """Each array of a state, with RNG keys as their data."""
    return [
        jax.random.key_data(x) if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        for x in jax.tree.leaves(tree)
    ]

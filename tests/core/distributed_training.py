"""One process of a hooked, captured, sharded training run. test_distributed.py starts it."""

import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

import jhooks
from tests.models import Training, X, numbers


def add_up(module, args, out, total):
    return None, total + out.sum(0)


def train(library, mesh):
    def place(x, *spec):
        return jax.make_array_from_callback(
            x.shape, jax.NamedSharding(mesh, jax.P(*spec)), x.__getitem__
        )

    def shard(x):  # The hidden layer's width is split between the devices.
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(shard(jax.random.key_data(x)))
        return place(np.asarray(x), *[("d" if n == 4 else None) for n in x.shape])

    run, seen = Training(library), []
    state, x, cls = jax.tree.map(shard, run.state), place(X, "d"), type(run.model)
    captured = jhooks.capture(run.step, at="fc", values=["output", "grad_output"])
    step = jax.jit(captured, static_argnums=2)
    (state, _), _ = step(state, x, 2)
    with (
        jhooks.register_forward_hook(cls, lambda m, args, out: out**2, at="fc"),
        jhooks.register_full_backward_hook(
            cls, lambda m, gi, go: (gi[0].clip(-0.1, 0.1),), at="out"
        ),
        jhooks.register_forward_hook(
            cls, lambda m, args, out: seen.append(out), at="fc", host=True
        ),
        jhooks.register_forward_hook(cls, add_up, at="fc", state=np.zeros(4, np.float32)) as handle,
        jhooks.watch(cls, values=["output", "grad_output", "param_grad"], every=2) as watched,
    ):
        for _ in range(3):
            handle.state = jax.device_get(handle.state)
            (state, loss), got = step(state, x, 2)
    with jhooks.register_forward_hook(cls, lambda m, args, out: out**2, at="fc"):
        eagerly = jhooks.eager(run.step)(state, x, 2)
    arrays = multihost_utils.process_allgather(
        numbers((state, loss, got, handle.state, eagerly)), tiled=True
    )
    results = {f"{library} {i}": a for i, a in enumerate(arrays)}
    history = np.array(list(watched.history.values()))
    return results | {f"{library} host": np.array(seen), f"{library} watch": history}


if __name__ == "__main__":
    count, port, folder, index = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2 // int(count))
    if int(count) > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address, int(count), int(index), coordinator_bind_address=address
        )
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Auto,))
    np.savez(f"{folder}/{count}-{index}.npz", **train("linen", mesh), **train("nnx", mesh))

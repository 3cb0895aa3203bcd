"""One of two processes that do not always do the same. test_distributed.py starts it."""

import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jhooks
from tests.nets import Net, chain, scale


class Job:
    def __init__(self, library, explicit):
        kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
        self.mesh = jax.make_mesh((2,), ("d",), (kind,))
        self.net = Net(library, chain(a=scale(2.0), b=scale(3.0)))
        self.params = jax.device_get(self.net.params)
        self.is_first = jax.process_index() == 0
        loss = lambda params, x: self.net.forward(params, x).sum()  # noqa: E731
        self.jitted = jax.jit(jax.value_and_grad(loss))

    def batch(self, *numbers):
        sharding = jax.NamedSharding(self.mesh, jax.P("d"))
        return jax.make_array_from_callback((2,), sharding, np.float32(numbers).__getitem__)

    def step(self, *numbers):
        loss, _ = self.jitted(self.params, self.batch(*numbers))
        return float(loss)

    def alone(self):
        if self.is_first:
            assert float(self.jitted(self.params, np.ones(2, np.float32))[0]) == 12


def a_watch_goes_by_the_first_process(job):
    logged = []
    options = {"at": "a", "every": 2, "log": lambda values, step: logged.append(step)}
    with jhooks.watch(job.net.model, **options) as run:
        for i in range(4):
            assert job.step(i, 1) == 6 * (i + 1)
            job.alone()
        assert run.step == 4
        if job.is_first:
            run.step = 11
        assert [job.step(4, 1), job.step(5, 1)] == [30, 36]
    assert run.steps.tolist() == [0, 2, 12]
    assert run.history["output/a/mean"].tolist() == [1, 3, 6]
    assert logged == ([0, 2, 12] if job.is_first else [])

    with jhooks.watch(job.net.model, at="a", start=7) as run:
        job.alone(), job.step(1, 1)
    assert run.steps[-1] == 7 and run.step == 8


def a_finding_stops_every_process_at_one_call(job):
    with jhooks.detect_anomaly(job.net.model):
        with pytest.raises(jhooks.HookError, match="reached the root module"):
            for i in range(100):
                job.step(1, np.nan if i == 3 else 1)
        assert i == 35 and job.step(1, 1) == 12


def a_host_hook_cannot_change_the_program_of_its_process(job):
    handle = job.net.on("forward", lambda *_: handle.remove(), host=True)
    job.step(1, 1)
    if job.is_first:
        with pytest.raises(jhooks.HookError, match="several processes"):
            jhooks.flush()
    handle.remove()


def a_state_can_be_saved_at_any_time(job, folder):
    def hook(module, args, out, state):
        return None, {"total": state["total"] + out.sum(), "key": jax.random.split(state["key"])[0]}

    def through_orbax(name):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(f"{folder}/{name}", handle.state)
            checkpointer.wait_until_finished()
            handle.state = checkpointer.restore(f"{folder}/{name}", handle.state)

    initial = {"total": 0.0, "key": jax.random.key(0)}
    with job.net.on("forward", hook, at="a", state=initial) as handle:
        handle.state = {"a": {**initial, "total": jnp.float32(100)}}
        through_orbax("assigned")
        job.jitted.lower(job.params, job.batch(1, 1))
        through_orbax("lowered")
        job.step(1, 2)
        with warnings.catch_warnings(record=True, action="always") as caught:
            job.alone()
        assert ["does not update it" in str(x.message) for x in caught] == [True] * job.is_first
        through_orbax("trained")
        job.step(3, 4)
    assert (
        handle.state["a"]["total"].is_fully_replicated and float(handle.state["a"]["total"]) == 120
    )


def a_state_of_one_process_does_not_enter_the_job(job):
    def add_up(module, args, out, total):
        return None, total + out.sum()

    with job.net.on("forward", add_up, at="a", state=0.0) as handle:
        job.alone()
        if job.is_first:
            with pytest.raises(jhooks.HookError, match="has updated alone"):
                job.step(1, 1)
        handle.reset()
        job.step(1, 2)
    assert float(handle.state["a"]) == 6


if __name__ == "__main__":
    count, port, library, folder, index = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 1)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, int(count), int(index), coordinator_bind_address=address)
    for explicit in (False, True):
        job = Job(library, explicit)
        a_watch_goes_by_the_first_process(job)
        a_finding_stops_every_process_at_one_call(job)
        a_host_hook_cannot_change_the_program_of_its_process(job)
        a_state_can_be_saved_at_any_time(job, f"{folder}/{explicit}")
        a_state_of_one_process_does_not_enter_the_job(job)

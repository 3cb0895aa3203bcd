"""Hooks in a training run of several processes."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

from tests.nets import ROOT, close

pytestmark = pytest.mark.full

ENV = os.environ | {"JAX_PLATFORMS": "cpu"}  # This process may hold the accelerator.


def run_processes(module, count, *args):
    """Each is given the count, a port, `args` and its own index."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", f"tests.core.{module}", *map(str, [count, port, *args])]
    workers = [subprocess.Popen([*command, str(i)], cwd=ROOT, env=ENV) for i in range(count)]
    try:
        assert [worker.wait(240) for worker in workers] == [0] * count
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.needs("watch")
def test_two_processes_stay_in_step_whatever_one_does_alone(library, tmp_path):
    run_processes("distributed_job", 2, library, tmp_path)


@pytest.mark.needs("eager", "watch")
def test_two_processes_get_the_numbers_of_one(tmp_path):
    def train(count):
        run_processes("distributed_training", count, tmp_path)
        return [dict(np.load(tmp_path / f"{count}-{i}.npz")) for i in range(count)]

    (alone,), (first, second) = train(1), train(2)
    close(first, alone)
    for library in ("linen", "nnx"):  # Host hooks run in the process that has the first device.
        assert alone.pop(f"{library} host").shape == (3, 8, 4)
        assert second.pop(f"{library} host").size == 0
        assert alone[f"{library} watch"].shape[1:] == (2,)
    close(second, alone)

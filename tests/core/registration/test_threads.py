"""Registration is safe beside other threads and the garbage collector."""

import concurrent.futures
import sys
import threading

import jax
import numpy as np
import pytest

import jhooks
from tests.nets import Net, chain, run_python, scale


@pytest.mark.full
@pytest.mark.usefixtures("no_persistent_cache")  # One thread would read what another is writing.
@pytest.mark.parametrize("by_class", [False, True])
def test_eight_threads_see_their_hooks_exactly_while_registered(library, by_class):
    net = Net(library, chain(a=scale(0.0)))
    step, x, start = jax.jit(lambda x: net(x)), np.zeros(8, np.float32), threading.Barrier(8)
    step(x)

    def work(i):
        seen, target = [], net.cls if by_class else net.model
        start.wait()
        for n in range(1, 4):
            hook = lambda m, args, out, n=n: out.at[i].add(n)  # noqa: E731
            handle = jhooks.register_forward_hook(target, hook, at="a")
            for change in (list, handle.disable, handle.enable, handle.remove):
                change()
                seen.append(np.asarray(step(x))[i])
        return seen

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            results = list(pool.map(work, range(8)))
    finally:
        sys.setswitchinterval(interval)
    assert results == [[value for n in range(1, 4) for value in (n, 0, n, 0)]] * 8
    assert not step(x).any()


@pytest.mark.full
def test_a_garbage_collection_during_registration_does_not_deadlock():
    script = """
import gc, threading, jhooks
def litter():
    cycle = [threading.local()]
    cycle.append(cycle)
keep = jhooks.register_hook("x", abs)
gc.callbacks.append(lambda phase, _: phase == "stop" and litter())
for threshold in range(1, 60):
    gc.set_threshold(threshold)
    jhooks.register_hook("x", abs).remove()
"""
    run_python(script)

"""A training step under a watch that records every block's output and gradient."""

import contextlib
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
from timing import Race, enabled, no_collection
from training import ADAM, TOKENS, make_step, plain

import jhooks

QUEUED = 10


def count(module, args, out, calls):
    return None, calls + 1


@contextlib.contextmanager
def on_another_core():
    """Gives this thread a core that XLA does not use, as it has beside an accelerator."""
    own = os.sched_getaffinity(0)
    others = os.sched_getaffinity(os.getppid()) - own
    os.sched_setaffinity(0, others or own)
    yield
    os.sched_setaffinity(0, own)


def share_of_queueing(around, step):
    """How much of the time of ten steps the host needs to queue them, by the clock."""
    shares = []
    with around(), on_another_core(), no_collection():
        for _ in range(3):
            jhooks.flush()
            start = time.perf_counter()
            results = [step() for _ in range(QUEUED)]
            queued = time.perf_counter()
            jax.block_until_ready(results)
            shares.append((queued - start) / (time.perf_counter() - start))
    return float(np.median(shares))


def dispatch_cost(rounds):
    """What a watch adds to a call, in microseconds: at all, and for each further argument."""
    few, many = [jnp.zeros(1)] * 10, [jnp.zeros(1)] * 1010
    step = jax.jit(lambda xs: [jhooks.point(xs[0], "x") + x for x in xs], keep_unused=True)

    def calls(xs):
        return lambda: [step(xs) for _ in range(20)][-1]

    with jhooks.watch(at="x", values="output", every=10**9, start=1) as idle:
        on = enabled(idle)
        race = Race(
            rounds,
            few=calls(few),
            many=calls(many),
            on_few=(on, calls(few)),
            on_many=(on, calls(many)),
        )
    added = [
        (race.milliseconds(f"on_{x}") - race.milliseconds(x)) * 1000 / 20 for x in ("few", "many")
    ]
    each = (added[1] - added[0]) / (len(many) - len(few))
    return added[0] - each * len(few), each


def run(model, rounds):
    args = model.params, ADAM.init(model.params), TOKENS
    cls = type(model.target)
    step = jax.jit(make_step(plain(model)))
    values = ["output", "grad_output"]
    captured = jax.jit(
        jhooks.capture(
            make_step(plain(model)), cls, at="block*", values=values, reduce=jhooks.stats
        )
    )

    # To take an NNX model apart is slow in itself, so a loop that has to be fast splits it once.
    arrays, structure = jax.tree.flatten(args)
    on_arrays = jax.jit(lambda arrays: jax.tree.leaves(step(*structure.unflatten(arrays))))

    def one_step():
        return step(*args)

    def with_its_record():
        results = one_step()
        jhooks.flush()
        return results

    rounds *= 4  # The difference that matters here is 2%.
    with (
        jhooks.watch(cls, at="block*", every=10**9, start=1) as idle,
        jhooks.watch(cls, at="block*") as always,
        jhooks.detect_anomaly(cls) as anomaly,
        jhooks.register_forward_hook(cls, count, at="block0", state=0) as stateful,
    ):
        idling, recording, checking, counting = map(enabled, (idle, always, anomaly, stateful))
        race = Race(
            rounds,
            plain=one_step,
            state=(counting, one_step),
            capture=(counting, lambda: captured(*args)),
            idle=(idling, one_step),
            anomaly=(checking, with_its_record),
            always=(recording, with_its_record),
        )
        queueing = [share_of_queueing(x, lambda: on_arrays(arrays)) for x in (idling, checking)]
        of_trees = [share_of_queueing(x, one_step) for x in (idling, contextlib.nullcontext)]
    assert len(always.steps) >= rounds and len(idle.steps) == 0
    assert len(always.history) == 10 * model.depth
    fixed, each = dispatch_cost(rounds)
    return {
        "watch, an idle step / plain step": race.ratio("idle", "plain"),
        "watch, an idle step / one stateful hook": race.ratio("idle", "state"),
        "watch, a recorded step / plain step": race.ratio("always", "plain"),
        "watch, a recorded step / one stateful hook and a capture": race.ratio("always", "capture"),
        "watch, first call / plain step's": race.cold["idle"][0] / race.cold["plain"][0],
        "detect_anomaly / plain step": race.ratio("anomaly", "plain"),
        "Ten steps under an idle watch, time to queue / to run": queueing[0],
        "Ten steps under detect_anomaly, time to queue / to run": queueing[1],
        "The first of those, with the model's own pytrees as arguments": of_trees[0],
        "The same without a watch": of_trees[1],
        "Dispatch under a watch, µs more for a call": fixed,
        "Dispatch under a watch, µs more for each argument and its result": each,
    }

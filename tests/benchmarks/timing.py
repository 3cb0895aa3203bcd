import contextlib
import gc
import random
import statistics
import time

import jax

clock = time.process_time
compiles = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: compiles.append(1) if "backend_compile" in event else None
)


def once(fn):
    """The time of a call, in seconds, and how many compiles it made."""
    count, start = len(compiles), clock()
    jax.block_until_ready(fn())
    jax.effects_barrier()
    return clock() - start, len(compiles) - count


class Race:
    """Times several functions in turn, round after round, so that they meet the same noise.

    A contender is a function, or a pair of an untimed context manager factory and a function.
    """

    def __init__(self, rounds, **contenders):
        self.times, self.cold = {name: [] for name in contenders}, {}
        names = list(contenders)
        shuffler = random.Random(0)
        for i in range(-2, rounds):
            if i >= 0:  # What ran just before, and the memory that it freed, must favour none.
                shuffler.shuffle(names)
            for name in names:
                entry = contenders[name]
                around, fn = entry if isinstance(entry, tuple) else (contextlib.nullcontext, entry)
                with around(), no_collection():
                    seconds, count = once(fn)
                self.cold.setdefault(name, (seconds, count))
                if i >= 0:
                    self.times[name].append(seconds)

    def ratio(self, name, base):
        pairs = zip(self.times[name], self.times[base], strict=True)
        return statistics.median(a / b for a, b in pairs)

    def milliseconds(self, name):
        return 1000 * statistics.median(self.times[name])


@contextlib.contextmanager
def no_collection():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def enabled(*handles):
    """A context manager factory in which some hooks, otherwise disabled, are on."""
    for handle in handles:
        handle.disable()

    @contextlib.contextmanager
    def around():
        for handle in handles:
            handle.enable()
        yield
        for handle in handles:
            handle.disable()

    return around

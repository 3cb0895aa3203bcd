"""A training step under a watch that records every block's output and gradient."""

import jax
import jax.numpy as jnp
from timing import Race, enabled
from training import ADAM, TOKENS, make_step, plain

import jhooks


def run(model, rounds):
    args = model.params, ADAM.init(model.params), TOKENS
    count = jax.new_ref(jnp.int32(0))

    def increment(_, i, x):
        if i == 0:
            count[...] += 1
        return x

    step, counted = jax.jit(make_step(plain(model))), jax.jit(make_step(plain(model, increment)))
    cls, last = type(model.target), {}

    def keep(module, *values):
        last[jhooks.current_path(), len(values)] = values[-1]

    on_host = {"at": "block*", "host": True, "reduce": jhooks.stats}
    rounds *= 4  # The difference that matters here is 2%.
    with (
        # The median passes over the few steps that this one records.
        jhooks.watch(cls, at="block*", every=100) as seldom,
        jhooks.watch(cls, at="block*") as always,
        jhooks.register_forward_hook(cls, keep, **on_host) as forward,
        jhooks.register_full_backward_pre_hook(cls, keep, **on_host) as backward,
    ):
        race = Race(
            rounds,
            plain=lambda: step(*args),
            ref=lambda: counted(*args),
            seldom=(enabled(seldom), lambda: step(*args)),
            always=(enabled(always), lambda: step(*args)),
            host=(enabled(forward, backward), lambda: step(*args)),
        )
    assert len(always.steps) >= rounds and len(seldom.steps) == (len(always.steps) + 99) // 100
    assert len(always.history) == 10 * model.depth
    return {
        "watch, a step that is not recorded / plain step": race.ratio("seldom", "plain"),
        "A step that only increments a ref / plain step": race.ratio("ref", "plain"),
        "watch, a step that is not recorded / host hooks": race.ratio("seldom", "host"),
        "watch, a step that is recorded / plain step": race.ratio("always", "plain"),
        "watch, first call / plain step's": race.cold["seldom"][0] / race.cold["plain"][0],
    }

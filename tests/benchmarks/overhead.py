"""What hooks cost in Python: tracing, calls beside an unrelated hook, and registration."""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx
from timing import Race, enabled
from training import ADAM, TOKENS, make_step, plain

import jhooks


def unchanged(module, args, out):
    return out


def repeat(count, fn, *args):
    return lambda: [fn(*args) for _ in range(count)]


def tracing(model, rounds):
    args = model.params, ADAM.init(model.params), TOKENS

    def trace():
        jax.jit(make_step(plain(model))).trace(*args)

    with jhooks.register_forward_hook(type(model.target), unchanged, at="**") as handle:
        race = Race(rounds, plain=trace, hooked=(enabled(handle), trace))
    with jhooks.register_module_full_backward_hook(lambda m, gi, go: gi) as handle:
        backward = Race(rounds, plain=trace, hooked=(enabled(handle), trace))
    return {
        "Tracing, a forward hook on every module / none": race.ratio("hooked", "plain"),
        "Tracing, a backward hook on every module / none": backward.ratio("hooked", "plain"),
    }


def unrelated(model, rounds):
    token = jnp.zeros((1, 1), int)  # So small that the call is all overhead.
    other = nn.Conv if model.library == "linen" else nnx.Conv
    jit = jax.jit if model.library == "linen" else nnx.jit
    calls = {
        "Eager call": repeat(1, model.apply, model.params, token),
        "Warm dispatch": repeat(5, jit(lambda p, x: model.apply(p, x)), model.params, token),
    }

    class Live:
        def __enter__(self):
            jhooks.register_forward_hook(other, unchanged)

        def __exit__(self, *_):
            jhooks.remove_all_hooks()

    def with_hook(name):
        if name == "Eager call":
            return Race(4 * rounds, plain=calls[name], hooked=(Live, calls[name]))
        # One registration throughout, since each new one would compile. A disabled hook keeps
        # jhooks' patches in place, so the unhooked times come before and after instead.
        before = Race(2 * rounds, plain=calls[name])
        with Live():
            race = Race(4 * rounds, hooked=calls[name])
        race.times["plain"] = (
            before.times["plain"] + Race(2 * rounds, plain=calls[name]).times["plain"]
        )
        return race

    return {
        f"{name}, an unrelated hook / none": with_hook(name).ratio("hooked", "plain")
        for name in calls
    }


def registration(model, rounds):
    target = model.target if model.library == "linen" else model.target.block0

    def cycle(count):
        for handle in [jhooks.register_forward_hook(target, unchanged) for _ in range(count)]:
            handle.remove()

    race = Race(rounds, few=functools.partial(cycle, 200), many=functools.partial(cycle, 2000))
    return {"Register and remove 2,000 hooks / 200": race.ratio("many", "few")}


def run(model, rounds):
    return tracing(model, 5) | unrelated(model, rounds) | registration(model, 5)

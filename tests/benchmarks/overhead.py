"""What hooks cost in Python: tracing, calls beside an unrelated hook, and registration."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
from flax import linen as nn, nnx
from timing import Race, enabled
from training import ADAM, TOKENS, make_step, plain

import jhooks


def unchanged(module, args, out):
    return out


def repeat(count, fn, *args):
    return lambda: [fn(*args) for _ in range(count)]


def tracing(model, rounds):
    args = model.params, ADAM.init(model.params), TOKENS

    def below(frames):
        return below(frames - 1) if frames else jax.jit(make_step(plain(model))).trace(*args)

    # CPython is slow where a call crosses a chunk of its stack, which moves a ratio by a fifth.
    # So each round of two calls starts at another depth.
    calls = itertools.count()

    def trace():
        below(next(calls) // 2 * 11 % 200)

    with jhooks.register_forward_hook(type(model.target), unchanged, at="**") as handle:
        race = Race(rounds, plain=trace, hooked=(enabled(handle), trace))
    with jhooks.register_module_full_backward_hook(lambda m, gi, go: gi) as handle:
        backward = Race(rounds, plain=trace, hooked=(enabled(handle), trace))
    with jhooks.register_forward_hook(type(model.target), unchanged, at="**:softmax") as handle:
        function = Race(rounds, plain=trace, hooked=(enabled(handle), trace))
    return {
        "Tracing, a hook on every softmax / none": function.ratio("hooked", "plain"),
        "Tracing, a forward hook on every module / none": race.ratio("hooked", "plain"),
        "Tracing, a backward hook on every module / none": backward.ratio("hooked", "plain"),
    }


def unrelated(model, rounds):
    token = jnp.zeros((1, 1), int)  # So small that the call is all overhead.
    other = nn.Conv if model.library == "linen" else nnx.Conv
    jit = jax.jit if model.library == "linen" else nnx.jit
    eager = repeat(1, model.apply, model.params, token)
    warm = repeat(5, jit(lambda p, x: model.apply(p, x)), model.params, token)

    @contextlib.contextmanager
    def registered(on):
        handle = jhooks.register_forward_hook(other, unchanged)
        if not on:
            handle.disable()
        yield
        jhooks.remove_all_hooks()

    live = Race(4 * rounds, none=eager, on=(lambda: registered(True), eager))
    # A new registration in each round would compile, so dispatch is measured in two stages.
    first = Race(4 * rounds, none=warm, off=(lambda: registered(False), warm))
    handle = jhooks.register_forward_hook(other, unchanged)
    second = Race(4 * rounds, off=warm, on=(enabled(handle), warm))
    jhooks.remove_all_hooks()
    return {
        "Eager call, an unrelated hook / none": live.ratio("on", "none"),
        "Warm dispatch, an unrelated hook / none": (
            first.ratio("off", "none") * second.ratio("on", "off")
        ),
    }


def registration(model, rounds):
    target = model.target if model.library == "linen" else model.target.block0

    def cycle(count):
        for handle in [jhooks.register_forward_hook(target, unchanged) for _ in range(count)]:
            handle.remove()

    race = Race(rounds, few=functools.partial(cycle, 200), many=functools.partial(cycle, 2000))
    return {"Register and remove 2,000 hooks / 200": race.ratio("many", "few")}


def run(model, rounds):
    return tracing(model, rounds) | unrelated(model, rounds) | registration(model, 5)

"""Trying one hook after another, as in a notebook."""

import functools
import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers
from timing import Race, once
from training import ADAM, TOKENS, make_step, plain

import jhooks

PROMPT = np.arange(12, dtype=np.int32)[None]


@functools.cache
def steering(rounds):
    """DistilGPT-2's shape, with random weights. A try sets a strength and reads the logits."""
    config, strengths, traces = transformers.GPT2Config(n_layer=6), itertools.count(1), []
    ours, theirs = transformers.FlaxGPT2LMHeadModel(config), transformers.GPT2LMHeadModel(config)
    alpha, direction = jax.new_ref(jnp.float32(0)), np.ones(config.n_embd, np.float32)
    theirs.eval()

    @jax.jit
    def forward(params, tokens):
        traces.append(1)
        return ours(tokens, params=params).logits

    def steer(strength):
        hook = lambda module, args, out: (out[0] + strength() * direction, *out[1:])  # noqa: E731
        return jhooks.register_forward_hook(ours.module, hook, at="transformer.h.2")

    def with_ref():
        alpha[...] = np.float32(next(strengths))
        return forward(ours.params, PROMPT)

    def with_new_hook(strength):
        steer(lambda: strength)
        logits = forward(ours.params, PROMPT)
        jhooks.remove_all_hooks()
        return logits

    @torch.no_grad()
    def in_torch():
        vector = next(strengths) * torch.tensor(direction)
        hook = lambda module, args, out: (out[0] + vector, *out[1:])  # noqa: E731
        with theirs.transformer.h[2].register_forward_hook(hook):
            return theirs(torch.tensor(PROMPT).long(), use_cache=False).logits

    with steer(lambda: alpha[...]):
        race = Race(rounds, ref=with_ref, torch=in_torch)
    count = len(traces) - 1
    again = Race(
        3,
        new=lambda: with_new_hook(next(strengths)),
        same=lambda: with_new_hook(-1),
        torch=in_torch,
    )
    jhooks.remove_all_hooks()
    return {
        "PyTorch's try, ms": race.milliseconds("torch"),
        "A new value in a ref / PyTorch's try": race.ratio("ref", "torch"),
        "A new value in a ref, traces": count,
        "The same hook again / PyTorch's try": again.ratio("same", "torch"),
        "A new hook / PyTorch's try": again.ratio("new", "torch"),
    }


def again(model):
    args = model.params, ADAM.init(model.params), TOKENS
    step, unrelated = jax.jit(make_step(plain(model))), jax.jit(jnp.sort)

    def attempt(k, work):
        with jhooks.register_forward_hook(
            type(model.target), lambda m, args, out: k * out, at="block0"
        ):
            return once(work)

    def other_work():
        return unrelated(TOKENS), jnp.cumsum(TOKENS) + 1

    once(lambda: step(*args))
    pairs = [[attempt(k, lambda: step(*args)) for _ in range(2)] for k in (2, 3, 4)]
    later = [attempt(k, lambda: (step(*args), other_work()))[1] for k in (2, 3, 4)][1:]
    jhooks.remove_all_hooks()
    return {
        "The same hook again on a step / its first time": statistics.median(
            b[0] / a[0] for a, b in pairs
        ),
        "The same hook again on a step, compiles": max(b[1] for _, b in pairs),
        "Unrelated work under a later set of hooks, compiles": max(later),
    }


def run(model, rounds):
    return again(model) | steering(rounds)  # That builds its own model, whatever the depth.

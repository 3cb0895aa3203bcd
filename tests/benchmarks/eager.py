"""Trying a new hook at a new site under `jhooks.eager`, on a model of DistilGPT-2's shape."""

import functools
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn, nnx
from timing import Race, compiles, once

import jhooks

WIDTH, HEADS, DEPTH, VOCABULARY = 768, 12, 6, 50257
PROMPT = np.arange(12, dtype=np.int32)[None]
SITES = ["", ".ln1", ".out", ".ln2", ".down"]  # In each block, those with outputs of one shape.


def block(m, x):
    q, k, v = jnp.unstack(m.qkv(m.ln1(x)).reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
    x = x + m.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
    return x + m.down(jax.nn.gelu(m.up(m.ln2(x))))


def gpt2(m, tokens, blocks):
    x = m.wte(tokens) + m.wpe(jnp.arange(tokens.shape[1]))
    return m.wte.attend(m.ln_f(blocks(x)))


def unrolled(m, x):
    for i in range(DEPTH):
        x = getattr(m, f"h{i}")(x)
    return x


class LinenBlock(nn.Module):
    def setup(self):
        self.ln1, self.ln2 = nn.LayerNorm(), nn.LayerNorm()
        self.qkv, self.out = nn.Dense(3 * WIDTH), nn.Dense(WIDTH)
        self.up, self.down = nn.Dense(4 * WIDTH), nn.Dense(WIDTH)

    def __call__(self, x):
        return block(self, x)


class Linen(nn.Module):
    is_scanned: bool

    def setup(self):
        self.wte, self.wpe = nn.Embed(VOCABULARY, WIDTH), nn.Embed(1024, WIDTH)
        self.ln_f = nn.LayerNorm()
        for name in ["h"] if self.is_scanned else [f"h{i}" for i in range(DEPTH)]:
            setattr(self, name, LinenBlock())

    def __call__(self, tokens):
        if not self.is_scanned:
            return gpt2(self, tokens, functools.partial(unrolled, self))
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        scan = nn.scan(lambda h, x: (h(x), None), length=DEPTH, **axes)
        return gpt2(self, tokens, lambda x: scan(self.h, x)[0])


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.ln1, self.ln2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.out = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        return block(self, x)


class Nnx(nnx.Module):
    def __init__(self, is_scanned, rngs):
        self.is_scanned = is_scanned
        self.wte = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(1024, WIDTH, rngs=rngs)
        self.ln_f = nnx.LayerNorm(WIDTH, rngs=rngs)
        if is_scanned:
            self.h = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(rngs(), DEPTH))
        for i in range(0 if is_scanned else DEPTH):
            setattr(self, f"h{i}", NnxBlock(rngs))

    def __call__(self, tokens):
        if not self.is_scanned:
            return gpt2(self, tokens, functools.partial(unrolled, self))
        scan = nnx.scan(lambda x, h: h(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return gpt2(self, tokens, lambda x: scan(x, self.h))


def build(library, is_scanned):
    """The target, the weights, and a function of those and the tokens. No array is a temporary."""

    def filled(shapes):
        return jax.tree.map(lambda x: jnp.full(x.shape, 0.01, x.dtype), shapes)

    if library == "linen":
        model = Linen(is_scanned)
        return model, filled(jax.eval_shape(model.init, jax.random.key(0), PROMPT)), model.apply
    model = filled(nnx.eval_shape(lambda: Nnx(is_scanned, nnx.Rngs(0))))
    return model, model, lambda model, tokens: model(tokens)


def tries(target, run, is_scanned):
    """A function that tries a new hook, at the next site. The hook decides by the values."""
    blocks = ["h"] if is_scanned else [f"h{i}" for i in range(DEPTH)]
    paths = itertools.cycle([name + site for site in SITES for name in blocks])
    strengths, direction = itertools.count(1), jnp.ones(WIDTH)

    def attempt():
        strength = next(strengths)

        def steer(module, args, out):
            is_its_layer = not is_scanned or jhooks.scan_index() == strength % DEPTH
            if is_its_layer and out.max() < 1e9:
                return out + strength * direction

        with jhooks.register_forward_hook(target, steer, at=next(paths)):
            return run()

    return attempt


def in_torch():
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=DEPTH)).eval()
    strengths, direction = itertools.count(1), torch.ones(WIDTH)

    @torch.no_grad()
    def attempt():
        strength = next(strengths)

        def steer(module, args, out):
            if out[0].max() < 1e9:
                return (out[0] + strength * direction, *out[1:])

        with model.transformer.h[strength % DEPTH].register_forward_hook(steer):
            return model(torch.tensor(PROMPT).long(), use_cache=False).logits

    return attempt


def peak_memory(library, is_scanned, how):
    """The most that a new process holds, in kilobytes. It makes the weights and ten calls."""
    command = [sys.executable, __file__, library, str(int(is_scanned)), how]
    return int(subprocess.run(command, capture_output=True, check=True).stdout)


def measure(library, is_scanned, rounds):
    target, weights, apply = build(library, is_scanned)
    traces = []

    def first_call(transform):
        jax.clear_caches()
        return transform(lambda *args: traces.append(1) or apply(*args))(weights, PROMPT)

    first = Race(3, jit=lambda: first_call(jax.jit), eager=lambda: first_call(jhooks.eager))
    jitted = jax.jit(lambda *args: apply(*args))
    eager = jhooks.eager(lambda *args: traces.append(1) or apply(*args))
    np.testing.assert_allclose(eager(weights, PROMPT), jitted(weights, PROMPT), atol=1e-3)
    attempt = tries(target, lambda: eager(weights, PROMPT), is_scanned)
    once(attempt)  # This compiles the hook's own three operations.
    counts = len(traces), len(compiles)
    race = Race(rounds, eager=attempt, jit=lambda: jitted(weights, PROMPT), torch=in_torch())
    new_traces, new_compiles = len(traces) - counts[0], len(compiles) - counts[1]
    memory = [peak_memory(library, is_scanned, how) for how in ("eager", "jit")]
    figures = {
        "a new hook / PyTorch's try": race.ratio("eager", "torch"),
        "a new hook / the warm jitted call": race.ratio("eager", "jit"),
        "a new hook, traces and compiles": new_traces + new_compiles,
        "first call / jit's": first.ratio("eager", "jit"),
        "peak memory / jit's": memory[0] / memory[1],
    }
    form = "scanned" if is_scanned else "unrolled"
    return {f"eager, {form}: {name}": figure for name, figure in figures.items()}


@functools.cache
def both_forms(library, rounds):
    return measure(library, False, rounds) | measure(library, True, rounds)


def run(model, rounds):
    return both_forms(model.library, rounds)  # It builds its own models, whatever the depth.


def print_peak_memory(library, is_scanned, how):
    target, weights, apply = build(library, int(is_scanned))
    forward = functools.partial(
        {"jit": jax.jit, "eager": jhooks.eager}[how](apply), weights, PROMPT
    )
    call = tries(target, forward, int(is_scanned)) if how == "eager" else forward
    for each in [forward] + [call] * 9:
        once(each)
    with open("/proc/self/status") as status:
        print(next(line.split()[1] for line in status if line.startswith("VmHWM")))


if __name__ == "__main__":
    print_peak_memory(*sys.argv[1:])

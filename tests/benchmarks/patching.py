"""Activation patching at 48 sites: four blocks, at each of twelve positions."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from timing import Race, once
from transformer import WIDTH, in_torch

import jhooks

PROMPT = np.arange(12, dtype=np.int32)[None]
PATCH = np.ones(WIDTH, np.float32)


def in_torch_with_hooks(depth, layers, batched):
    model, tokens, patch = in_torch(depth), torch.tensor(PROMPT).long(), torch.tensor(PATCH)

    def run(layer, rows, positions, tokens):
        def hook(module, args, out):
            out[rows, positions] = patch

        with model[1 + layer].register_forward_hook(hook):
            return model(tokens)[:, -1, 0]

    @torch.no_grad()
    def sweep():
        if batched:
            return [
                run(i, torch.arange(12), torch.arange(12), tokens.expand(12, -1)) for i in layers
            ]
        return [run(i, 0, position, tokens) for i in layers for position in range(12)]

    return sweep


def run(model, rounds):
    layers = range(0, model.depth, model.depth // 4)

    def patch(out, position):
        return out.at[0, position].set(PATCH)

    def one(params, tokens, layer, position):
        def tap(_, i, x):
            return jnp.where(layer == i, patch(x, position), x) if i in layers else x

        return model.apply(params, tokens, tap)[0, -1, 0]

    by_hand = jax.jit(jax.vmap(one, (None, None, 0, 0)))
    sites = np.repeat(layers, 12), np.tile(range(12), 4)
    sweep = jhooks.sweep(
        lambda params, tokens: model.apply(params, tokens)[0, -1, 0],
        model.target,
        patch,
        at=[f"block{i}" for i in layers],
        over=range(12),
    )
    jitted = jax.jit(sweep)
    race = Race(
        rounds,
        jhooks=lambda: jitted(model.params, PROMPT),
        unjitted=lambda: sweep(model.params, PROMPT),
        hand=lambda: by_hand(model.params, PROMPT, *sites),
        loop=in_torch_with_hooks(model.depth, layers, batched=False),
        batched=in_torch_with_hooks(model.depth, layers, batched=True),
    )
    for form in (sweep, jitted):
        ours = np.concatenate(list(form(model.params, PROMPT).values()))
        np.testing.assert_allclose(ours, by_hand(model.params, PROMPT, *sites), atol=1e-3)
    doubled = jax.tree.map(lambda x: 2 * x, model.params)
    _, compiles_again = once(lambda: sweep(doubled, PROMPT))
    return {
        "Jitted sweep / hand-written vmap": race.ratio("jhooks", "hand"),
        "Jitted sweep / PyTorch's hook loop": race.ratio("jhooks", "loop"),
        "Sweep without jit / PyTorch's hook loop": race.ratio("unjitted", "loop"),
        "Sweep without jit, a later call, s": race.milliseconds("unjitted") / 1000,
        "Sweep without jit, compiles for new weights": compiles_again,
        "Hand-written vmap / PyTorch's hook loop": race.ratio("hand", "loop"),
        "Batched PyTorch / PyTorch's hook loop": race.ratio("batched", "loop"),
        "Jitted sweep, compiles": race.cold["jhooks"][1],
        "Jitted sweep, first call, s": race.cold["jhooks"][0],
    }

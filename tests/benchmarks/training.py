"""A training step with statistics, or a host hook, on every block."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from flax import nnx
from timing import Race, enabled
from transformer import VOCABULARY, in_torch, untapped

import jhooks

TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(8, 64), dtype=np.int32)
ADAM = optax.adam(1e-3)


def cross_entropy(logits, tokens):
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens).mean()


def make_step(gradients):
    """`gradients(params, tokens)` gives the gradients and anything else to return."""

    def step(params, state, tokens):
        grads, extra = gradients(params, tokens)
        updates, state = ADAM.update(grads, state)
        return optax.apply_updates(params, updates), state, extra

    return step


def plain(model, tap=untapped):
    def loss(params, tokens):
        return cross_entropy(model.apply(params, tokens, tap), tokens)

    return lambda params, tokens: (jax.grad(loss)(params, tokens), None)


@jax.custom_vjp
def probe(x, slot):
    """The gradient of `slot` is the statistics of the gradient of `x`."""
    return x


probe.defvjp(
    lambda x, slot: (x, None),
    lambda _, g: (g, jax.tree.map(jnp.float32, jhooks.stats(g))),
)


def by_hand(model):
    def loss(params, slots, tokens):
        seen = []

        def tap(_, i, x):
            seen.append(jhooks.stats(jax.lax.stop_gradient(x)))
            return probe(x, slots[i])

        return cross_entropy(model.apply(params, tokens, tap), tokens), seen

    def gradients(params, tokens):
        slots = [dict.fromkeys(jhooks.stats(jnp.zeros(1)), 0.0)] * model.depth
        (grads, backward), forward = jax.grad(loss, (0, 1), has_aux=True)(params, slots, tokens)
        return grads, (forward, backward)

    return gradients


def with_sow_and_perturb(model):
    """Flax's own tools, which also need the model edited."""

    def tap(m, i, x):
        kind = "intermediates" if model.library == "linen" else nnx.Intermediate
        m.sow(kind, f"stats{i}", jhooks.stats(jax.lax.stop_gradient(x)))
        return m.perturb(f"grad{i}", x)

    def loss(params, zeros, tokens):
        if model.library == "linen":
            logits, seen = model.apply(params | zeros, tokens, tap, mutable="intermediates")
        else:
            logits, seen = nnx.capture(params, nnx.Intermediate, init=zeros)(tokens, tap)
        return cross_entropy(logits, tokens), seen

    def gradients(params, tokens):
        if model.library == "linen":
            _, zeros = model.apply(params, tokens, tap, mutable="perturbations")
        else:
            _, zeros = nnx.capture(params, nnx.Perturbation)(tokens, tap)
        (grads, backward), forward = jax.grad(loss, (0, 1), has_aux=True)(params, zeros, tokens)
        return grads, (forward, jax.tree.map(jhooks.stats, backward))

    return gradients


def torch_step(depth, hooks):
    model, seen, tokens = in_torch(depth), {}, torch.tensor(TOKENS).long()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def stats(x):
        x = x.detach()
        return x.mean(), x.std(), x.abs().max(), (x == 0).float().mean(), (~x.isfinite()).sum()

    for i, block in enumerate(model[1:-1] if hooks else []):
        block.register_forward_hook(lambda m, a, out, i=i: seen.update({("f", i): stats(out)}))
        block.register_full_backward_hook(lambda m, gi, go, i=i: seen.update({i: stats(go[0])}))

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()

    return step


def run(model, rounds):
    args = model.params, ADAM.init(model.params), TOKENS
    last = {}

    def callback(_, i, x):
        jax.debug.callback(lambda x: last.update({i: x}), x)
        return x

    def empty_callback(_, i, x):
        if i == 0:
            jax.debug.callback(lambda: None)
        return x

    options = {"at": "block*", "values": ["output", "grad_output"], "reduce": jhooks.stats}
    steps = {
        "plain": make_step(plain(model)),
        "hand": make_step(by_hand(model)),
        "jhooks": jhooks.capture(make_step(plain(model)), model.target, **options),
        "flax": make_step(with_sow_and_perturb(model)),
        "empty": make_step(plain(model, empty_callback)),
        "callback": make_step(plain(model, callback)),
    }
    steps = {name: jax.jit(step) for name, step in steps.items()}
    contenders = {name: lambda step=step: step(*args) for name, step in steps.items()}
    keep = lambda m, args, out: last.update({jhooks.current_path(): out})  # noqa: E731
    with (
        jhooks.register_forward_hook(type(model.target), keep, at="block*", host=True) as handle,
    ):
        race = Race(
            rounds,
            **contenders,
            host=(enabled(handle), contenders["plain"]),
            torch_plain=torch_step(model.depth, hooks=False),
            torch=torch_step(model.depth, hooks=True),
        )
    ours, hand = (steps[name].lower(*args).compile() for name in ("jhooks", "hand"))
    memory = [f.memory_analysis().temp_size_in_bytes for f in (ours, hand)]
    return {
        "Plain step, ms": race.milliseconds("plain"),
        "Statistics: capture / by hand": race.ratio("jhooks", "hand"),
        "Statistics: capture / by hand, FLOPs": (
            ours.cost_analysis()["flops"] / hand.cost_analysis()["flops"]
        ),
        "Statistics: capture / by hand, temporary memory": memory[0] / memory[1],
        "Statistics: capture, compiles": race.cold["jhooks"][1],
        "Statistics: capture / plain step": race.ratio("jhooks", "plain"),
        "Statistics: Flax's sow and perturb / capture": race.ratio("flax", "jhooks"),
        "Statistics: PyTorch eager / capture": race.ratio("torch", "jhooks"),
        "No hooks: PyTorch eager / plain step": race.ratio("torch_plain", "plain"),
        "Host hooks / plain step": race.ratio("host", "plain"),
        "One empty jax.debug.callback / plain step": race.ratio("empty", "plain"),
        "jax.debug.callback on each block / plain step": race.ratio("callback", "plain"),
    }

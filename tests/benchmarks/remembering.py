"""A training step that keeps each block's largest activations, by a hook with state or by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from timing import Race, enabled
from training import ADAM, TOKENS, make_step, plain
from transformer import WIDTH

import jhooks


def larger(old, x):
    return jnp.maximum(old, jnp.abs(x).max((0, 1)))


def run(model, rounds):
    args = model.params, ADAM.init(model.params), TOKENS
    refs = [jax.new_ref(jnp.zeros(WIDTH)) for _ in range(model.depth)]

    def by_hand(_, i, x):
        refs[i][...] = larger(refs[i][...], jax.lax.stop_gradient(x))
        return x

    def hook(module, args, out, old):
        return None, larger(old, out)

    step, edited = jax.jit(make_step(plain(model))), jax.jit(make_step(plain(model, by_hand)))
    options = {"at": "block*", "state": jnp.zeros(WIDTH)}
    with jhooks.register_forward_hook(type(model.target), hook, **options) as handle:
        race = Race(
            4 * rounds,  # The difference that matters here is 2%.
            plain=lambda: step(*args),
            hand=lambda: edited(*args),
            jhooks=(enabled(handle), lambda: step(*args)),
        )
    np.testing.assert_allclose(list(handle.state.values()), [ref[...] for ref in refs], rtol=1e-4)
    return {
        "State on every block / the same in refs, by hand": race.ratio("jhooks", "hand"),
        "State on every block / plain step": race.ratio("jhooks", "plain"),
    }

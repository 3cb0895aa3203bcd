"""GPT-2 in NNX, with its blocks scanned, and the load hooks that bring in PyTorch's weights."""

import json
import pathlib
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers
from flax import nnx

import jhooks


class Attention(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.c_attn = nnx.Linear(width, 3 * width, rngs=rngs)
        self.c_proj = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.unstack(self.c_attn(x).reshape(len(x), 3, self.heads, -1), axis=1)
        return self.c_proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.c_fc = nnx.Linear(width, 4 * width, rngs=rngs)
        self.c_proj = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(nnx.gelu(self.c_fc(x)))


def layer_norm(width: int, rngs: nnx.Rngs) -> nnx.LayerNorm:
    return nnx.LayerNorm(width, epsilon=1e-5, use_fast_variance=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.ln_1, self.attn = layer_norm(width, rngs), Attention(width, heads, rngs)
        self.ln_2, self.mlp = layer_norm(width, rngs), Mlp(width, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt2(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, self.depth = config["n_embd"], config["n_layer"]
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, rngs=rngs)
        block = nnx.vmap(lambda key: Block(width, config["n_head"], nnx.Rngs(key)))
        self.h = block(jax.random.split(rngs(), self.depth))
        self.ln_f = layer_norm(width, rngs)

    def __call__(self, tokens: jax.Array, position: Any = ...) -> jax.Array:
        """The logits that follow one position of a sequence, or each."""
        x = self.wte(tokens) + self.wpe(jnp.arange(len(tokens)))
        x, _ = jax.lax.scan(lambda x, block: (block(x), None), x, self.h)
        return self.unembed(x[position])

    def unembed(self, x: jax.Array) -> jax.Array:
        return self.wte.attend(self.ln_f(x))


def tidy(model: Gpt2, state: dict, *_: Any) -> None:
    """Drops the prefix, the tied head and the stored masks, and stacks the layers."""
    given = {key.removeprefix("transformer."): state.pop(key) for key in list(state)}
    for key, value in given.items():
        if key.startswith("h.0.") and not key.endswith((".attn.bias", ".masked_bias")):
            name = key.removeprefix("h.0.")
            state[f"h.{name}"] = np.stack([given[f"h.{i}.{name}"] for i in range(model.depth)])
        elif not key.startswith(("h.", "lm_head.")):
            state[key] = value


WEIGHT_NAMES = {nnx.Linear: "kernel", nnx.LayerNorm: "scale", nnx.Embed: "embedding"}


def rename(module: nnx.Module, state: dict, prefix: str, *_: Any) -> None:
    # GPT-2 stores its linear layers as (in, out), as Flax does, so nothing is transposed.
    state[prefix + WEIGHT_NAMES[type(module)]] = state.pop(prefix + "weight")


def load(source: str) -> tuple[Gpt2, tokenizers.Tokenizer]:
    """Loads from a folder, or from a Hugging Face model of that name."""

    def file(name: str) -> str:
        is_folder = pathlib.Path(source).is_dir()
        return f"{source}/{name}" if is_folder else huggingface_hub.hf_hub_download(source, name)

    config = json.loads(pathlib.Path(file("config.json")).read_text())
    model = nnx.eval_shape(lambda: Gpt2(config, nnx.Rngs(0)))
    with (
        jhooks.register_load_state_dict_pre_hook(model, tidy),
        jhooks.register_load_state_dict_pre_hook(model, rename, at=list(WEIGHT_NAMES)),
    ):
        jhooks.load_state_dict(model, safetensors.numpy.load_file(file("model.safetensors")))
    return model, tokenizers.Tokenizer.from_file(file("tokenizer.json"))

"""`jhooks.remat` against remat written into the model, and saved-tensor hooks against none."""

import functools
import warnings

import jax
import jax.numpy as jnp
from timing import Race
from training import TOKENS, plain
from transformer import Model

import jhooks


def costs(model):
    program = jax.jit(plain(model)).lower(model.params, TOKENS).compile()
    return program.memory_analysis().temp_size_in_bytes, program.cost_analysis()["flops"]


def to_int8(x):
    scale = jnp.maximum(jnp.abs(x).max(), 1e-30) / 127
    return jnp.round(x / scale).astype(jnp.int8), scale


PAIRS = {
    "bfloat16": (lambda x: x.astype(jnp.bfloat16), lambda x: x.astype(jnp.float32)),
    "int8": (to_int8, lambda packed: packed[0] * packed[1]),
}


def saved_tensors(model, rounds, form):
    def compiled():
        return jax.jit(plain(model)).lower(model.params, TOKENS).compile()

    programs = {"plain": compiled()}
    for name, pair in PAIRS.items():
        with jhooks.register_saved_tensors_hooks(type(model.target), *pair, at="block*"):
            programs[name] = compiled()
    memory = {name: x.memory_analysis().temp_size_in_bytes for name, x in programs.items()}
    calls = {name: functools.partial(x, model.params, TOKENS) for name, x in programs.items()}
    with warnings.catch_warnings(action="ignore", category=jhooks.HookWarning):
        race = Race(rounds, **calls)  # Each program is meant to keep the hooks that it had.
    figures = {}
    for name in PAIRS:
        figures[f"{name} / plain, temporary memory, {form}"] = memory[name] / memory["plain"]
        figures[f"{name} / plain, time, {form}"] = race.ratio(name, "plain")
    return figures


def run(model, rounds):
    with jhooks.remat(type(model.target), at="block*"):
        ours = costs(model)
    written = costs(Model(model.library, model.depth, remat=True))
    return {
        "remat / written into the model, temporary memory": ours[0] / written[0],
        "remat / written into the model, FLOPs": ours[1] / written[1],
        **saved_tensors(model, rounds, "unrolled"),
        **saved_tensors(Model(model.library, model.depth, scanned=True), rounds, "scanned"),
    }

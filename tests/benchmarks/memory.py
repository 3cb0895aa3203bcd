"""`jhooks.remat` on every block, against remat written into the model."""

import jax
from training import TOKENS, plain
from transformer import Model

import jhooks


def costs(model):
    program = jax.jit(plain(model)).lower(model.params, TOKENS).compile()
    return program.memory_analysis().temp_size_in_bytes, program.cost_analysis()["flops"]


def run(model, rounds):
    with jhooks.remat(type(model.target), at="block*"):
        ours = costs(model)
    written = costs(Model(model.library, model.depth, remat=True))
    return {
        "remat / written into the model, temporary memory": ours[0] / written[0],
        "remat / written into the model, FLOPs": ours[1] / written[1],
    }

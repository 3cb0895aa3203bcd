"""How much of a step `profile` accounts for, whether it follows the work, and what it costs."""

import jax
from timing import Race
from training import TOKENS, plain
from transformer import Model

import jhooks
from jhooks._tools.profile.running import Runnable
from jhooks._tools.summary.inventory import Inventory, Request


def measure(model, rounds, at):
    step = jax.jit(plain(model))
    return jhooks.profile(step, model.target, at=at, runs=rounds)(model.params, TOKENS)


def mlp_time(model, block, rounds):
    table = measure(model, rounds, at=[f"{block}.up", f"{block}:gelu", f"{block}.down"])
    return sum(row.forward_time + row.backward_time for row in table)


def compiled_by_profile(step, model):
    inventory = Inventory(Request(step, model.target, "**", None), (model.params, TOKENS), {})
    runnable = Runnable(inventory.listing.program)
    arguments = runnable._arguments()
    return lambda: runnable._jitted(*arguments)


def run(model, rounds):
    figures = {}
    for form, block in (("unrolled", "block1"), ("scanned", "blocks")):
        options = {"library": model.library, "depth": model.depth, "scanned": form == "scanned"}
        narrow, wide = Model(**options), Model(**options, wide=1)
        table = measure(narrow, rounds, at="**")
        figures[f"Share of a gradient's time in some row, {form}"] = (
            1 - table.other_time / table.total_time
        )
        ratio = mlp_time(wide, block, rounds) / mlp_time(narrow, block, rounds)
        figures[f"Time of an MLP that is four times as wide / before, {form}"] = ratio

        step = jax.jit(plain(narrow))
        compiled = step.lower(narrow.params, TOKENS).compile()
        race = Race(
            4 * rounds,
            plain=lambda compiled=compiled, params=narrow.params: compiled(params, TOKENS),
            profiled=compiled_by_profile(step, narrow),
        )
        figures[f"Profiled program / plain, {form}"] = race.ratio("profiled", "plain")
    return figures

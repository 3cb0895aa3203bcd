"""How much of a step `profile` accounts for, whether it follows the work, and what it costs."""

import collections
import re
import statistics

import jax
from timing import Race
from training import TOKENS, plain
from transformer import Model

import jhooks
from jhooks._tools.profile.running import Runnable
from jhooks._tools.summary.inventory import Inventory, Request


def measure(model, at):
    step = jax.jit(plain(model))
    return jhooks.profile(step, model.target, at=at)(model.params, TOKENS)


def mlp_times(model):
    """That of each block's MLP, by the path of the block."""
    times = collections.Counter()
    for row in measure(model, at=["block*.up", "block*:gelu", "block*.down"]):
        times[re.match(r"\w+", row.path)[0]] += row.forward_time + row.backward_time
    return times


def widening(narrow, wide):
    times = mlp_times(wide)
    if "blocks" in times:  # All the layers of a scan are wide.
        return times["blocks"] / mlp_times(narrow)["blocks"]
    return times.pop("block1") / statistics.mean(times.values())


def compiled_by_profile(step, model):
    inventory = Inventory(Request(step, model.target, "**", None), (model.params, TOKENS), {})
    runnable = Runnable(inventory.listing.program)
    arguments = runnable._arguments()
    return lambda: runnable._jitted(*arguments)


def run(model, rounds):
    figures = {}
    for form in ("unrolled", "scanned"):
        options = {"library": model.library, "depth": model.depth, "scanned": form == "scanned"}
        narrow, wide = Model(**options), Model(**options, wide=1)
        table = measure(narrow, at="**")
        figures[f"Share of a gradient's time in some row, {form}"] = (
            1 - table.other_time / table.total_time
        )
        ratio = statistics.median(widening(narrow, wide) for _ in range(rounds // 2))
        figures[f"An MLP four times as wide / a usual one, {form}"] = ratio

        step = jax.jit(plain(narrow))
        compiled = step.lower(narrow.params, TOKENS).compile()
        race = Race(
            4 * rounds,
            plain=lambda compiled=compiled, params=narrow.params: compiled(params, TOKENS),
            profiled=compiled_by_profile(step, narrow),
        )
        figures[f"Profiled program / plain, {form}"] = race.ratio("profiled", "plain")
    return figures

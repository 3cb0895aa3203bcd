"""Prints the table in docs/performance.md. Run it as `python tests/benchmarks`."""

import argparse
import importlib
import os
import sys
import time

WORK = ["training", "remembering", "watching", "patching", "memory", "notebook", "eager"]
WORK += ["overhead", "unhooked", "scaling", "profiling"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--work", nargs="+", choices=WORK, default=WORK)
parser.add_argument("--depths", nargs="+", type=int, default=[4, 40])
parser.add_argument("--rounds", type=int, default=21)
parser.add_argument("--gpu", action="store_true", help="run on the GPU, and time by the clock")
options = parser.parse_args()

if options.gpu:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # PyTorch shares the card.
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"  # As in PyTorch.
    torch, timing = map(importlib.import_module, ("torch", "timing"))
    torch.set_default_device("cuda")
    timing.clock = lambda: torch.cuda.synchronize() or time.perf_counter()
else:  # One core, chosen before XLA and PyTorch size their thread pools.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["JAX_PLATFORMS"] = "cpu"
    importlib.import_module("torch").set_num_threads(1)

columns = {}
for depth in options.depths:
    for library in ("Linen", "NNX"):
        model = importlib.import_module("transformer").Model(library.lower(), depth)
        column = columns[f"{library}, {depth} layers"] = {}
        for work in options.work:
            column |= importlib.import_module(work).run(model, options.rounds)
        print(library, depth, column, file=sys.stderr)

print("| Measure |", " | ".join(columns), "|")
print("|---|" + "--:|" * len(columns))
for row in column:
    cells = (
        f"{c[row]:.2f}" if isinstance(c[row], float) else str(c[row]) for c in columns.values()
    )
    print(f"| {row} |", " | ".join(cells), "|")

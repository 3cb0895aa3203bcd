"""How many random programs an oracle runs."""

import os

import pytest

# A count, as in 2000, or a range of seeds, as in 1000:2000.
REQUESTED = os.environ.get("JHOOKS_PROGRAMS")


def seeds(usual):
    """The seeds that JHOOKS_PROGRAMS asks for, or else the `usual` number of them."""
    return range(*map(int, REQUESTED.split(":"))) if REQUESTED else range(usual)


def for_each_seed(*, quick, full, slow=()):
    """Parametrizes a test by `seed`, with so many seeds in each tier.

    The quick tier leaves out those that are `slow`.
    """
    in_quick_tier = set(seeds(quick)) - set(slow)
    cases = [
        pytest.param(seed, marks=[] if seed in in_quick_tier else pytest.mark.full)
        for seed in seeds(full)
    ]
    return pytest.mark.parametrize("seed", cases)

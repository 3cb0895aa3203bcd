"""Chooses the cases of the quick tier. tests/README.md gives the rule."""

import collections
import itertools
import zlib


def quick_cases(cases):
    """The set of those among the collected `cases` that run without `--full`."""
    by_test = collections.defaultdict(list)
    for case in cases:
        if not case.get_closest_marker("full"):
            by_test[case.path, case.originalname].append(case)

    chosen = set()
    turns = collections.defaultdict(lambda: itertools.cycle(["linen", "nnx"]))
    for (file, name), candidates in by_test.items():
        if candidates[0].get_closest_marker("all_cases"):
            chosen.update(candidates)
            continue
        if {"linen", "nnx"} <= {library_of(case) for case in candidates}:
            library = next(turns[file])
            candidates = [case for case in candidates if library_of(case) == library]
        # The first case tends to be the plainest. A checksum of the name spreads the choice over
        # the transforms and options, and is the same in every process and every run.
        chosen.add(candidates[zlib.crc32(name.encode()) % len(candidates)])
    return chosen


def library_of(case):
    return case.callspec.params.get("library") if hasattr(case, "callspec") else None

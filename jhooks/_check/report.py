"""Runs the checks on each library, and prints what works."""

import importlib
import pathlib
import platform
import warnings

import jax
import numpy as np

import jhooks
from jhooks._check import of_kernel
from jhooks._check.sample import Check, Sample
from jhooks._jax import features

_SAMPLES = {"Linen": "jhooks._linen.sample", "NNX": "jhooks._nnx.sample"}


def all_checks() -> list[Check]:
    """Those of the kernel, and those in the `check.py` of each feature's folder."""
    checks = list(of_kernel.CHECKS)
    package = pathlib.Path(jhooks.__file__).parent
    for path in sorted(package.glob("*/*/check.py")):
        folders = path.parent.relative_to(package).parts
        checks += importlib.import_module(".".join(["jhooks", *folders, "check"])).CHECKS
    return checks


def _describe(error: Exception) -> str:
    first_line, _, _ = str(error).partition("\n")
    return f"{type(error).__name__}: {first_line}"


def _problem(check: Check, sample: Sample) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", jhooks.HookWarning)
            result = np.asarray(check.run(sample)).tolist()
    except Exception as error:
        return _describe(error)
    if result != check.expected:
        return f"got {result}, but expected {check.expected}"
    return None


def _report(feature: str, problem: str | None) -> bool:
    if problem is None:
        print(f"  works  {feature}", flush=True)
    else:
        print(f"  FAILS  {feature}: {problem}", flush=True)
    return problem is None


def _try_library(sample_module: str) -> list[bool]:
    try:
        sample = Sample(importlib.import_module(sample_module).build)
    except Exception as error:
        return [_report("the library itself, without hooks", _describe(error))]
    return [_report(check.feature, _problem(check, sample)) for check in all_checks()]


def main() -> int:
    """Returns the exit status, which is 0 if every check gave the right result."""
    print(f"Python {platform.python_version()}, {features.installed_versions()}")
    print(f"Device: {jax.devices()[0].device_kind}")
    print(f"jhooks is tested on {features.TESTED_VERSIONS}.")
    results = []
    for library, sample_module in _SAMPLES.items():
        print(f"\n{library}")
        results += _try_library(sample_module)
    print("\nExtras")
    for feature in features.Feature.instances:
        if feature.is_extra:
            print(f"  {'on ' if feature.is_available else 'OFF'}    {feature.title}")
    print(f"\n{sum(results)} of {len(results)} checks passed.")
    return 0 if all(results) else 1

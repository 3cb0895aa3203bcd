"""Builds one description of a model in Linen, NNX or PyTorch, and helps to run and check it."""

import gc
import os
import pathlib
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks

ROOT = pathlib.Path(__file__).parents[1]
ONE = np.float32(1)
FOUR_KINDS = ("input", "output", "grad_input", "grad_output")
REMOVABLE_TOOLS = ("eager", "sweep", "watch")

BY_INSTANCE_AND_CLASS = pytest.mark.parametrize(
    "by", [lambda model: model, type], ids=["instance", "class"]
)
WITH_AND_WITHOUT_JIT = pytest.mark.parametrize(
    "transform", [jax.jit, lambda f: f], ids=["jit", "plain"]
)

# Multiplies the number of cycles in the tests that look for leaks.
ENDURANCE = int(os.environ.get("JHOOKS_ENDURANCE", "1"))


class Spec:
    """A module whose call is `fn(module, *args)`. Members are parameters or other specs."""

    def __init__(self, fn, **members):
        self.fn = fn
        self.children = {k: v for k, v in members.items() if isinstance(v, Spec)}
        self.params = {k: np.float32(v) for k, v in members.items() if k not in self.children}

    def values(self):
        below = {name: child.values() for name, child in self.children.items()}
        own = {name: jnp.asarray(value) for name, value in self.params.items()}
        return own | {name: values for name, values in below.items() if values}


def scale(w=3.0):
    return Spec(lambda m, x: m.p("w") * x, w=w)


def chain(**children):
    def run(module, x):
        for name in children:
            x = getattr(module, name)(x)
        return x

    return Spec(run, **children)


def dense(seed, size=3):
    w = np.random.default_rng(seed).normal(size=(size, size)) / 2
    return Spec(lambda m, x: x @ m.p("w"), w=w)


DOUBLE = Spec(lambda m, x: 2 * x)
AUTOENCODER = chain(encoder=scale(), decoder=scale())


class Linen(nn.Module):
    spec: Spec

    def setup(self):
        for name, value in self.spec.params.items():
            setattr(self, name, self.param(name, lambda _, value=value: jnp.asarray(value)))
        for name, child in self.spec.children.items():
            setattr(self, name, Linen(child))

    @nn.nowrap
    def p(self, name):
        return getattr(self, name)

    def __call__(self, *args, **kwargs):
        return self.spec.fn(self, *args, **kwargs)


class Nnx(nnx.Module):
    def __init__(self, spec):
        self.spec = spec
        for name, value in spec.params.items():
            setattr(self, name, nnx.Param(jnp.asarray(value)))
        for name, child in spec.children.items():
            setattr(self, name, Nnx(child))

    def p(self, name):
        return getattr(self, name)[...]

    def __call__(self, *args, **kwargs):
        return self.spec.fn(self, *args, **kwargs)


class Net:
    """`forward(params, *args)` runs the model, with parameters in a plain nested dict."""

    def __init__(self, library, spec):
        self.library, self.params = library, spec.values()
        self.model = Linen(spec) if library == "linen" else Nnx(spec)
        self.cls = type(self.model)
        self.jitted = jax.jit(self.forward)

    def forward(self, params, *args, **kwargs):
        if self.library == "linen":
            return self.model.apply({"params": params}, *args, **kwargs)
        return nnx.merge(nnx.graphdef(self.model), params)(*args, **kwargs)

    def __call__(self, *args, **kwargs):
        return self.forward(self.params, *args, **kwargs)

    @property
    def saved(self):
        """The keyword arguments that `state_dict` and `load_state_dict` need."""
        return {"variables": {"params": self.params}} if self.library == "linen" else {}

    def on(self, kind, hook, **options):
        return getattr(jhooks, f"register_{kind}_hook")(self.model, hook, **options)


def for_tabulate():
    """A model of new classes, since `nnx.tabulate` leaves copies of inherited methods in each."""

    class Sequential(nnx.Sequential): ...

    class Linear(nnx.Linear): ...

    return Sequential(Linear(1, 1, rngs=nnx.Rngs(0)))


def in_torch(torch, spec):
    class Module(torch.nn.Module):
        def __init__(self, spec):
            super().__init__()
            self.spec = spec
            for name, value in spec.params.items():
                setattr(self, name, torch.nn.Parameter(torch.tensor(value)))
            for name, child in spec.children.items():
                setattr(self, name, Module(child))

        def p(self, name):
            return getattr(self, name)

        def forward(self, *args, **kwargs):
            return self.spec.fn(self, *args, **kwargs)

    return Module(spec)


def warm(fn, *args):
    """Jits and compiles `fn`, so that a hook added afterwards meets a stale program."""
    jitted = jax.jit(fn)
    jitted(*args)
    return lambda: jitted(*args)


def eager(fn, *args, **options):
    """`jhooks.eager`, looked up only when it is used."""
    return jhooks.eager(fn, *args, **options)


EAGER = pytest.param(eager, marks=pytest.mark.needs("eager"), id="eager")


def close(got, want, tolerance=1e-5):
    got, want = jax.tree.leaves(got), jax.tree.leaves(want)
    assert len(got) == len(want) > 0
    for a, b in zip(got, want, strict=True):
        assert np.shape(a) == np.shape(b)
        a, b = (np.asarray(x, np.result_type(np.complex128)) for x in (a, b))
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def statistics(x):
    """What `jhooks.stats` should give, by NumPy in float64."""
    x = np.asarray(x, np.float64)
    return {
        "mean": x.mean(),
        "std": x.std(),
        "absmax": abs(x).max(),
        "zeros": (x == 0).mean(),
        "nonfinite": (~np.isfinite(x)).sum(),
    }


def plain(tree):
    """Nested Python numbers, for comparing with `==`."""
    return jax.tree.map(lambda x: np.asarray(x).tolist(), tree)


def collect():
    """Frees all that can be freed, so that what remains can be measured."""
    # Python's attribute cache is bounded, but holds a few thousand names as it fills.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()


class Log(list):
    """Collects what host hooks see."""

    def hook(self, label=None):
        def record(module, *values):
            self.append(label if label is not None else plain(values))

        return record

    def read(self):
        jhooks.flush()
        seen = self[:]
        self.clear()
        return seen


def mesh(explicit=False):
    """Up to four devices along the axis "d"."""
    count = max(n for n in (1, 2, 4) if n <= jax.device_count())
    kind = jax.sharding.AxisType.Explicit if explicit else jax.sharding.AxisType.Auto
    return jax.make_mesh((count,), ("d",), (kind,), devices=jax.devices()[:count])


def stopped_at(step, errors, match):
    """Runs `step(i)` without waiting for its results, and gives the `i` that raised."""
    with pytest.raises(errors, match=match):
        for i in range(200):
            step(np.float32(i))
    return i


def run_python(script, *args):
    """Runs a script in a new process, which can import `tests`. It must end without an error."""
    command = [sys.executable, "-c", textwrap.dedent(script), *args]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}  # This process may hold the accelerator.
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env, timeout=120)
    assert done.returncode == 0, done.stderr
    return done

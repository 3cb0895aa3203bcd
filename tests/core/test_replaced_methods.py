"""A hook follows a method or a class that is replaced, or says that it cannot."""

import functools
import sys

import jax
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookWarning
from tests.nets import BY_INSTANCE_AND_CLASS
from tests.small_hooks import add_one


def doubler(library):
    class Model(nn.Module if library == "linen" else nnx.Module):
        def __call__(self, x):
            return 2 * x

    model = Model()
    return model, (lambda x: model.apply({}, x)) if library == "linen" else lambda x: model(x)


@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize("wraps", [False, True])
def test_an_nnx_method_that_is_replaced_stays_hooked(by, wraps):
    model, forward = doubler("nnx")
    with jhooks.register_forward_hook(by(model), add_one):
        old = type(model).__call__
        new = lambda self, x: 10 * old(self, x)  # noqa: E731
        type(model).__call__ = functools.wraps(old)(new) if wraps else new
        assert jax.jit(forward)(1.0) == 21
    assert (type(model).__call__, forward(1.0)) == (new, 20)


def test_a_linen_method_that_is_replaced_stays_hooked_or_warns():
    model, forward = doubler("linen")
    old = type(model).__call__
    with pytest.warns(HookWarning, match="add_one .* stopped firing on '': Model.__call__ was"):
        with jhooks.register_forward_hook(model, add_one):
            assert forward(1.0) == 3
            type(model).__call__ = lambda self, x: 5 * x
            assert forward(1.0) == 5
    type(model).__call__ = old


def test_a_hook_survives_a_notebooks_autoreload(library):
    (model, forward), (reloaded, _) = doubler(library), doubler(library)
    with jhooks.register_forward_hook(model, add_one):
        old, new = type(model).__call__, type(reloaded).__call__
        old.__code__, old.__dict__ = new.__code__, new.__dict__  # What IPython does.
        assert jax.jit(forward)(1.0) == 3
    assert forward(1.0) == 2


@BY_INSTANCE_AND_CLASS
def test_a_class_that_autoreload_defines_anew_is_followed_or_warns(library, by, monkeypatch):
    (model, forward), (reloaded, _) = doubler(library), doubler(library)
    old, new = type(model), type(reloaded)
    old.__qualname__ = new.__qualname__ = "Model"
    jhooks.register_forward_hook(by(model), add_one)
    assert forward(1.0) == 3
    monkeypatch.setattr(sys.modules[__name__], "Model", new, raising=False)
    object.__setattr__(model, "__class__", new)  # IPython moves each instance over.
    if (library, by(model)) == ("nnx", model):
        assert forward(1.0) == 3
    else:
        with pytest.warns(HookWarning, match="add_one .* class Model, which has been defined anew"):
            forward(1.0)


def test_a_first_hook_registered_inside_nnx_capture_outlives_it():
    model, forward = doubler("nnx")
    unpatched = type(model).__call__
    register = lambda m: jhooks.register_forward_hook(type(m), add_one) and m(1.0)  # noqa: E731
    y, _ = nnx.capture(register, nnx.Intermediate, method_outputs=nnx.Intermediate)(model)
    assert (y, jax.jit(forward)(1.0)) == (3, 3)
    jhooks.remove_all_hooks()
    assert type(model).__call__ is unpatched

"""Hooks beside NNX's own `sow` and `capture`, and in deep models."""

import functools

import jax
import pytest
from flax import nnx

import jhooks
from tests.models import NnxMlp, X
from tests.nets import Log, Nnx, chain, close, plain, scale


def test_nnx_sow_under_capture():
    model = Nnx(chain(a=scale()))
    sow = lambda m, args, out: (m.sow(nnx.Intermediate, "raw", out), None)[1]  # noqa: E731
    jhooks.register_forward_hook(model, sow, at="a")
    jhooks.capture(lambda m, x: m(x))(model, 1.0)
    nnx.jit(lambda m, x: m(x))(model, 2.0)
    assert plain(model.a.raw.get_value()) == (3, 6)


@pytest.mark.parametrize("registered", ["before", "inside"])
def test_nnx_capture(registered):
    model, unpatched = NnxMlp(), (NnxMlp.__call__, nnx.Linear.__call__)
    want = model.fc(X) + 1
    register = lambda: jhooks.register_forward_hook(nnx.Linear, lambda m, args, out: out + 1)  # noqa: E731

    def forward(model):
        handle = register() if registered == "inside" else None
        return model.fc(X), handle and handle.remove()

    if registered == "before":
        register()
    (y, _), sown = nnx.capture(forward, nnx.Intermediate, method_outputs=nnx.Intermediate)(model)
    close(y, want)
    assert len(sown["fc"]["__call__"].get_value()) == 1
    jhooks.remove_all_hooks()
    assert (NnxMlp.__call__, nnx.Linear.__call__) == unpatched


def test_a_wrapper_that_someone_else_puts_back_does_not_double_later_hooks():
    class Model(nnx.Module):
        def __call__(self, x):
            return x

    model, add_one = Model(), lambda m, args, out: out + 1
    handle = jhooks.register_forward_hook(Model, add_one)
    nnx.capture(lambda m: handle.remove(), nnx.Intermediate, method_outputs=nnx.Intermediate)(model)
    with jhooks.register_forward_hook(Model, add_one):
        assert model(0) == 1


@pytest.mark.parametrize("kind", ["forward_pre", "forward"])
@pytest.mark.full
def test_hooks_leave_room_on_the_stack_for_a_deep_nnx_model(kind):
    class Outer(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return self.inner(x) + 1

    model, log = functools.reduce(lambda m, _: Outer(m), range(150), abs), Log()
    getattr(jhooks, f"register_{kind}_hook")(model, log.hook("ran"), at="**", host=True)
    assert (jax.jit(lambda x: model(x))(0.0), len(log.read())) == (150, 150)

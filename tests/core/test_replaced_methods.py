"""Ways in which a hook could stop firing, or fire on. Each works, or says why not."""

import functools
import gc
import sys

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookWarning
from tests.nets import (
    BY_INSTANCE_AND_CLASS,
    WITH_AND_WITHOUT_JIT,
    Log,
    Net,
    Nnx,
    Spec,
    chain,
    plain,
    scale,
    warm,
)
from tests.small_hooks import add_one


@WITH_AND_WITHOUT_JIT
@pytest.mark.parametrize(
    "edit",
    [lambda out: out["y"].__imul__(0), lambda out: out.update(y=0)],
    ids=["array", "container"],
)
def test_a_host_hook_that_edits_in_place_warns_once(library, transform, edit):
    net = Net(library, Spec(lambda m, x: {"y": 2 * x}))
    forward = transform(lambda x: net(x)["y"])
    forward(jnp.ones(2))
    with pytest.warns(HookWarning, match="on the root module changed .* in place") as caught:
        with net.on("forward", lambda m, args, out: (edit(out), None)[1], host=True):
            assert plain([forward(jnp.ones(2)), forward(jnp.ones(2))]) == [[2, 2]] * 2
    assert len(caught) == 1


def test_a_host_hook_that_reads_nan_does_not_warn(library):
    net, log = Net(library, scale()), Log()
    net.on("forward", lambda m, args, out: log.append(out.flags.writeable), host=True)
    jax.jit(net)(jnp.full((2, 3), jnp.nan).T)
    assert log.read() == [True]


def test_a_sweep_whose_edit_returns_nothing_warns(library):
    net = Net(library, chain(a=scale(), b=scale()))
    with pytest.warns(HookWarning, match=r"returned None at each of \['a', 'b'\]"):
        jhooks.sweep(net, net.model, lambda out, _: None, at="*")(jnp.ones(()))
    only_b = lambda out, _: -out if jhooks.current_path() == "b" else None  # noqa: E731
    assert dict(jhooks.sweep(net, net.model, only_b, at="*")(jnp.ones(()))) == {"a": 9, "b": -9}


@pytest.mark.parametrize("how", ["remove", "disable", "remove all"])
@pytest.mark.parametrize(("kind", "want"), [("forward", [2]), ("full_backward", [2, 4, 8, 16])])
def test_a_host_hook_that_removes_itself_in_a_scan_fires_as_in_a_loop(library, how, kind, want):
    net, log = Net(library, scale(2.0)), Log()

    def once(module, first, second):
        log.append(second if kind == "forward" else first[0])
        jhooks.remove_all_hooks() if how == "remove all" else getattr(handle, how)()

    stack = lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=4)[0]  # noqa: E731
    for step in (
        warm(jax.grad(stack), 1.0),
        lambda: jax.grad(lambda x: net(net(net(net(x)))))(1.0),
    ):
        handle = net.on(kind, once, host=True)
        step()
        assert log.read() == want
        if how == "disable":
            handle.enable()
            step()
            assert log.read() == want
        handle.remove()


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


def test_a_graphdef_split_while_its_hook_is_disabled_warns():
    model, twin = Nnx(chain(a=scale())), Nnx(chain(a=scale()))
    handle = jhooks.register_forward_hook(model, add_one, at="a")
    model(1.0), handle.disable()
    graphdef, state = nnx.split(model)
    forward = warm(lambda state: nnx.merge(graphdef, state)(1.0), state)
    handle.enable()
    assert (model(1.0), twin(1.0)) == (4, 3)
    with pytest.warns(HookWarning, match="add_one .* on 'a' .* while it was disabled"):
        forward()


def test_an_object_that_is_replaced_while_its_hook_is_disabled_warns():
    step, model = jax.jit(lambda model: (model, model(1.0))), Nnx(chain(a=scale()))
    step(model)
    handle = jhooks.register_forward_hook(model, add_one, at="a")
    model(1.0), handle.disable()
    model, _ = step(model)
    gc.collect()
    with pytest.warns(HookWarning, match="add_one .* has lost 'a'"):
        handle.enable()


class Coder(nnx.Module):
    def encode(self, x):
        return 2 * x


class Holder(nnx.Module):
    def __init__(self):
        self.coder = Coder()
        self.stored = self.coder.encode

    def __call__(self, x):
        return self.stored(self.coder.encode(x))


@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_a_bound_method_that_the_model_stored_earlier_warns(by, transform):
    model, forward = Holder(), transform(lambda model: model(1.0))
    forward(model)
    message = "on 'coder' misses calls through the bound method encode"
    with pytest.warns(HookWarning, match=message):
        jhooks.capture(forward, by(model), at="coder", method="encode")(model)
    with jhooks.register_forward_hook(by(model), add_one, at="coder", method="encode"):
        with pytest.warns(HookWarning, match=f"add_one .*{message}"):
            forward(model)
        model.stored = model.coder.encode
        assert model(1.0) == 7


@pytest.mark.parametrize("hold", [lambda f: (f,), lambda f: (functools.partial(f),)])
def test_a_stored_bound_method_warns_even_if_it_is_the_only_call(hold):
    model = Nnx(Spec(lambda m, x: m.held[0](x), a=scale()))
    model.held = hold(model.a.__call__)
    jhooks.register_forward_hook(model, add_one, at="a")
    with pytest.warns(HookWarning, match="on 'a' misses calls through the bound method"):
        model(1.0)


def test_a_first_hook_registered_inside_nnx_capture_outlives_it():
    model, forward = doubler("nnx")
    unpatched = type(model).__call__
    register = lambda m: jhooks.register_forward_hook(type(m), add_one) and m(1.0)  # noqa: E731
    y, _ = nnx.capture(register, nnx.Intermediate, method_outputs=nnx.Intermediate)(model)
    assert (y, jax.jit(forward)(1.0)) == (3, 3)
    jhooks.remove_all_hooks()
    assert type(model).__call__ is unpatched

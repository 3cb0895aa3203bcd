"""A copy or a stored bound method that would miss a hook is refused."""

import functools
import gc

import jax
import pytest
from flax import nnx

import jhooks
from tests.nets import BY_INSTANCE_AND_CLASS, Nnx, Spec, chain, scale, warm
from tests.small_hooks import add_one


def test_a_graphdef_split_while_its_hook_is_disabled_is_refused():
    model, twin = Nnx(chain(a=scale())), Nnx(chain(a=scale()))
    handle = jhooks.register_forward_hook(model, add_one, at="a")
    model(1.0), handle.disable()
    graphdef, state = nnx.split(model)
    forward = warm(lambda state: nnx.merge(graphdef, state)(1.0), state)
    handle.enable()
    assert (model(1.0), twin(1.0)) == (4, 3)
    with pytest.raises(jhooks.HookError, match="add_one .* on 'a' .* registered or enabled"):
        forward()


def test_an_object_that_is_replaced_while_its_hook_is_disabled_is_refused():
    step, model = jax.jit(lambda model: (model, model(1.0))), Nnx(chain(a=scale()))
    step(model)
    handle = jhooks.register_forward_hook(model, add_one, at="a")
    model(1.0), handle.disable()
    model, _ = step(model)
    gc.collect()
    with pytest.raises(jhooks.HookError, match="add_one .* has lost 'a'"):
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
def test_a_bound_method_that_the_model_stored_earlier_is_refused(by, transform):
    model, forward = Holder(), transform(lambda model: model(1.0))
    forward(model)
    message = "on 'coder' misses calls through the bound method encode"
    with pytest.raises(jhooks.HookError, match=message):
        jhooks.capture(forward, by(model), at="coder", method="encode")(model)
    with jhooks.register_forward_hook(by(model), add_one, at="coder", method="encode"):
        with pytest.raises(jhooks.HookError, match=f"add_one .*{message}"):
            forward(model)
        model.stored = model.coder.encode
        assert model(1.0) == 7


@pytest.mark.parametrize("hold", [lambda f: (f,), lambda f: (functools.partial(f),)])
def test_a_stored_bound_method_is_refused_even_if_it_is_the_only_call(hold):
    model = Nnx(Spec(lambda m, x: m.held[0](x), a=scale()))
    model.held = hold(model.a.__call__)
    jhooks.register_forward_hook(model, add_one, at="a")
    with pytest.raises(jhooks.HookError, match="on 'a' misses calls through the bound method"):
        model(1.0)

"""Behaviours from PyTorch's own hook tests that fit no other file."""

import pickle
import weakref

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import Log, Net, Spec, chain, close, dense, scale, warm


def test_all_kinds_fire_when_only_parameters_are_differentiated(library):
    net, log = Net(library, chain(a=dense(0), b=dense(1))), Log()
    step = warm(jax.grad(lambda p: net.forward(p, jnp.ones(3)).sum()), net.params)
    want, kinds = step(), ["forward_pre", "forward", "full_backward_pre", "full_backward"]
    for kind in reversed(kinds):
        net.on(kind, log.hook(kind), host=True)
    for _ in range(2):
        close(step(), want)
        assert log.read() == kinds


@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_are_counted_as_they_come_and_go(library, is_global):
    net, log = Net(library, scale()), Log()

    def on(kind, label):
        if is_global:
            return getattr(jhooks, f"register_module_{kind}_hook")(log.hook(label), host=True)
        return net.on(kind, log.hook(label), host=True)

    first = on("forward", "f")
    net.jitted(net.params, 1.0), net.jitted(net.params, 1.0)
    on("forward", "g"), on("full_backward", "b")
    _, pullback = jax.vjp(net.jitted, net.params, 1.0)
    pullback(1.0), pullback(1.0)
    first.remove()
    net.jitted(net.params, 1.0)
    assert "".join(log.read()) == "ff" + "fg" + "bb" + "g"


def test_a_state_hook_may_precede_the_variables():
    model, log = nn.Dense(2), Log()
    jhooks.register_state_dict_pre_hook(model, log.hook("saving"))
    variables = model.init(jax.random.key(0), jnp.ones(3))
    assert list(jhooks.state_dict(model, variables=variables)) == ["bias", "kernel"]
    assert log == ["saving"]


def test_a_state_hook_does_not_hold_its_module(library):
    net, freed = Net(library, Spec(None, w=1.0)), []
    net.on("load_state_dict_pre", lambda *_: None)
    finalizer = weakref.finalize(net.model, freed.append, True)
    del net.model
    assert (freed, finalizer.alive) == ([True], False)


class LinenEmpty(nn.Module):
    pass


class NnxEmpty(nnx.Module):
    pass


def test_a_hooked_model_can_be_pickled(library):
    model, log = LinenEmpty() if library == "linen" else NnxEmpty(), Log()
    saved = {"variables": {}} if library == "linen" else {}
    jhooks.register_load_state_dict_pre_hook(type(model), log.hook("class"))
    jhooks.register_load_state_dict_pre_hook(model, log.hook("instance"))
    jhooks.load_state_dict(pickle.loads(pickle.dumps(model)), {}, **saved)
    assert log == (["class", "instance"] if library == "linen" else ["class"])

"""A traced hook that treats tracers as arrays, or keeps them, gets a warning."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jhooks
from jhooks import HookWarning
from tests.nets import AUTOENCODER, Net, warm

ACTIVATIONS = {}


class Recorder:
    def __init__(self):
        self.calls, self.last = 0, None

    def keep(self, module, args, out):
        self.last = out

    def count(self, module, args, out):
        self.calls += 1


def faulty_hooks():
    kept = []

    def keeps_and_returns(module, args, out):
        kept.append(out.mean())
        return out

    return {
        "list": (lambda m, args, out: kept.append(out), "keeps a tracer"),
        "global": (lambda m, args, out: ACTIVATIONS.update(x=out), "keeps a tracer"),
        "self": (Recorder().keep, "keeps a tracer"),
        "partial": (
            functools.partial(lambda d, m, args, out: d.update(x=out), {}),
            "keeps a tracer",
        ),
        "returns": (keeps_and_returns, "keeps a tracer"),
        "prints": (lambda m, args, out: print(out.mean()), "runs only while tracing"),
        "counts": (Recorder().count, "runs only while tracing"),
    }


@pytest.mark.parametrize("name", faulty_hooks())
def test_a_traced_hook_that_expects_concrete_values_warns_once(library, name):
    net = Net(library, AUTOENCODER)
    forward, (hook, problem) = warm(net, 1.0), faulty_hooks()[name]
    with net.on("forward", hook, at="*"):
        with pytest.warns(HookWarning, match=f"{problem}.*host=True.*capture") as caught:
            assert forward() == 9
    assert len(caught) == 1
    with net.on("forward", hook, at="*", host=False):
        forward()
    with net.on("forward", hook, at="*"):
        net(jnp.ones(()))
    ACTIVATIONS.clear()


def test_a_backward_hook_that_keeps_a_tracer_warns(library):
    net, kept = Net(library, AUTOENCODER), []
    step = warm(jax.grad(net), 1.0)
    net.on("full_backward", lambda m, gi, go: kept.append(go))
    with pytest.warns(HookWarning, match="keeps a tracer"):
        step()


@pytest.mark.parametrize(
    "hook",
    [
        lambda m, args, out: -out if jhooks.current_path() == "decoder" else None,
        lambda m, args, out: jax.debug.callback(lambda _: None, out),
    ],
    ids=["acts on one module", "has an effect"],
)
def test_a_sound_hook_does_not_warn(library, hook, recwarn):
    net = Net(library, AUTOENCODER)
    forward = warm(net, 1.0)
    with net.on("forward", hook, at="*"):
        assert abs(forward()) == 9
    assert not [w for w in recwarn if w.category is HookWarning]

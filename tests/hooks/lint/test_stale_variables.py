"""A variable that changes after a hook was traced gets a warning, and no other does."""

import collections
import types

import jax
import jax.extend.backend
import jax.numpy as jnp
import pytest
from flax import nnx

import jhooks
from jhooks import HookWarning
from tests.nets import Net, Nnx, chain, scale, warm
from tests.small_hooks import Steering

GAIN = 1.0


def times(k, kind="forward"):
    """A hook that multiplies by `k()`.

    It must be in this file: jhooks looks for variables only in helpers from the hook's own.
    """
    return lambda module, *values: jax.tree.map(
        lambda x: k() * x, values[-1 if kind == "forward" else 0]
    )


class Config:
    k = 1


def rebindings():
    """Hooks, each with a name that it reads and a function that binds that anew."""
    alpha, options, steering, config = (
        1.0,
        {"k": jnp.ones(())},
        Steering(),
        types.SimpleNamespace(k=1, heads=(1,)),
    )

    vector = nnx.Param(jnp.ones(()))

    def set_alpha():
        nonlocal alpha
        alpha = 4.0

    return {
        "alpha": (times(lambda: alpha), set_alpha),
        "GAIN": (times(lambda: GAIN), lambda: globals().update(GAIN=GAIN + 1)),
        r"options\['k'\]": (times(lambda: options["k"]), lambda: options.update(k=jnp.zeros(()))),
        "self.alpha": (steering, lambda: setattr(steering, "alpha", 4.0)),
        "config.heads": (times(lambda: config.heads[0]), lambda: setattr(config, "heads", (4,))),
        "Config.k": (times(lambda: Config.k), lambda: setattr(Config, "k", Config.k + 1)),
        "vector": (times(lambda: vector[...]), lambda: vector.set_value(jnp.zeros(()))),
        "config.k": (times(lambda: config.k), lambda: setattr(config, "k", 4)),
    }


@pytest.mark.parametrize("name", rebindings())
def test_a_variable_that_is_reassigned_warns_once(library, name):
    net, (hook, rebind) = Net(library, scale()), rebindings()[name]
    forward = jax.jit(lambda x: net(x))
    forward(1.0)
    with pytest.warns(jhooks.HookWarning, match=f"`{name}`.*new_ref.*loop_index") as caught:
        with net.on("forward", hook):
            first = forward(1.0)
            rebind()
            assert forward(1.0) == first
    assert len(caught) == 1


@pytest.mark.parametrize("kind", ["forward", "full_backward_pre"])
def test_a_hook_that_counts_its_calls_warns(library, kind):
    net, calls = Net(library, scale()), 0
    step = warm(jax.grad(net), 1.0)

    def count():
        nonlocal calls
        calls += 1
        return calls

    with pytest.warns(jhooks.HookWarning, match="`calls`"), net.on(kind, times(count, kind)):
        assert step() == step() == 3


def test_no_warning_if_nothing_is_stale(library):
    net, steering, alpha, log = Net(library, scale()), Steering(), 1.0, collections.deque()
    forward = warm(lambda x: net(x), 1.0)
    with net.on("forward", steering), net.on("forward", times(lambda: log.append(1) or alpha)):
        forward()
        steering.unread, alpha = 1, float("1")
    state = {"k": 1, "step": 0}
    with net.on("forward", times(lambda: state["k"])):
        forward()
        state["step"] += 1
    with net.on("forward", times(lambda: alpha)):
        for alpha in (1.0, 2.0):  # Each of these runs the hook's Python again.
            assert net(1.0) == jhooks.capture(net, net.model)(1.0)[0] == 3 * alpha


@pytest.mark.parametrize(
    ("holder", "kind"),
    [("target", "number"), *(("another module", kind) for kind in ("variable", "array", "number"))],
)
def test_a_stale_value_on_an_nnx_module(holder, kind):
    model, step = Nnx(chain(a=scale())), nnx.jit(lambda model, x: model(x))
    other = Nnx(scale())
    owner = {"target": model, "another module": other}[holder]
    wrap = {
        "variable": lambda x: nnx.Variable(jnp.float32(x)),
        "array": jnp.float32,
        "number": float,
    }
    owner.gain = wrap[kind](2)
    hook = {
        "target": lambda m, args, out: model.gain * out,
        "another module": lambda m, args, out: other.gain * out,
    }[holder]
    with jhooks.register_forward_hook(model, hook):
        assert step(model, 1.0) == 6
        model.a.w[...] = jnp.float32(4)  # The hook does not read this, so there is no warning.
        assert step(model, 1.0) == 8
    with pytest.warns(HookWarning, match="reads `(model.gain|other|other.gain)`"):
        with jhooks.register_forward_hook(model, hook):
            step(model, 1.0)
            owner.gain = wrap[kind](5)


def test_a_hook_that_names_its_target_for_anything_but_values_gets_no_warning():
    model = Nnx(chain(a=scale()))

    @nnx.jit
    def step(model):
        model.a.w[...] += 1
        return model(1.0)

    def hook(module, args, out):
        assert module is not model.a and model.a.w.shape == ()
        return out + module.w[...]

    with jhooks.register_forward_hook(model, hook, at="a"):
        assert (step(model), step(model)) == (8, 10)


@pytest.mark.parametrize("tool", [jhooks.find_nonfinite, jhooks.summary, jhooks.capture])
def test_a_tool_that_traces_a_spliced_model_does_not_make_it_seem_stale(net, tool):
    spliced = Nnx(scale(2.0))
    with net.on("forward", lambda m, args, out: spliced(out), at="a"):  # A warning would raise.
        tool(jax.jit(lambda x: net(x)), spliced)(jnp.float32(1))
        assert jax.jit(lambda x: net(x))(1.0) == 12

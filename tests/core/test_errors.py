"""What a wrong use of a hook raises or warns, and that everything is usable afterwards."""

import gc
import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn, nnx
from flax.training.train_state import TrainState

import jhooks
from jhooks import HookError, HookWarning
from tests.models import Training, X, numbers
from tests.nets import AUTOENCODER, FOUR_KINDS, WITH_AND_WITHOUT_JIT, Net, Spec, close, scale, warm
from tests.small_hooks import negate


def refused(message, register, *args, **kwargs):
    """Checks the error, and that nothing stays registered or patched."""
    unpatched = nnx.Linear.__call__
    with pytest.raises(HookError, match=message):
        register(*args, **kwargs)
    assert jhooks.list_hooks() == []
    assert nnx.Linear.__call__ is unpatched


@pytest.mark.parametrize(
    ("target", "fix"),
    [
        (lambda: {"params": {}}, "model that these parameters belong to"),
        (
            lambda: TrainState.create(apply_fn=nn.Dense(1).apply, params={}, tx=optax.sgd(1)),
            "apply_fn",
        ),
        (lambda: types.SimpleNamespace(module=nn.Dense(1)), r"pass its `\.module`"),
        (lambda: nn.Dense(1).apply, "name the method"),
        (lambda: dict, "the class dict"),
    ],
)
def test_a_target_that_is_no_module(target, fix):
    refused(f"Expected a Flax module.*{fix}", jhooks.register_forward_hook, target(), negate)


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("kind", "hook", "options", "message"),
    [
        ("forward", lambda out: out, {}, r"3 arguments \(module, args, output\)"),
        ("forward", lambda m, a, kw, out: out, {}, "or pass with_kwargs=True"),
        ("forward_pre", lambda m, a: a, {"with_kwargs": True}, r"\(module, args, kwargs\)"),
        (
            "full_backward_pre",
            negate,
            {},
            r"negate \(small_hooks.py:\d+\).*grad_output",
        ),
        ("full_backward", None, {}, "must be a function"),
        ("forward", negate, {"method": "forward"}, "no method 'forward'.*__call__"),
        ("forward", negate, {"method": None}, "must be the name of a method"),
        ("forward", negate, {"at": 3}, "Cannot select by 3"),
        ("forward", negate, {"at": []}, "selects nothing"),
        ("forward", negate, {"at": lambda path: True}, r"predicate \(path, module\)"),
        ("forward", negate, {"at": nn.Dense(1)}, "Give its path or its class"),
    ],
)
def test_a_bad_registration(library, kind, hook, options, message):
    refused(message, Net(library, AUTOENCODER).on, kind, hook, **options)


@pytest.mark.all_cases
def test_a_bad_tensor_hook():
    refused("name of a point.*hook_grad", jhooks.register_hook, jnp.ones(1), lambda g: g)
    refused(r"\(grad\)", jhooks.register_hook, "x", negate)
    refused("'all' or 'any'", jhooks.register_multi_grad_hook, ["x"], print, mode="some")
    refused("list of names", jhooks.register_multi_grad_hook, "x", print)


class TwoHeads(nn.Module):
    def setup(self):
        self.first = nn.Dense(1, use_bias=False)
        self.second = nn.Sequential([nn.Dense(1, use_bias=False, parent=None)])

    def __call__(self, x):
        return self.first(x)

    def other(self, x):
        return self.second(x)


@pytest.mark.parametrize("at", ["second", "second.*", ["first", "second"]])
def test_a_linen_module_that_only_a_later_call_reaches_is_no_miss(at):
    model, x = TwoHeads(), jnp.ones(1)
    params = model.init(jax.random.key(0), x, method=lambda self, x: self(x) + self.other(x))
    other = jax.jit(lambda: model.apply(params, x, method="other"))
    unhooked = other()
    with jhooks.register_forward_hook(model, negate, at=at):
        jax.jit(model.apply)(params, x)
        close(other(), -unhooked)

    with pytest.warns(HookWarning, match="has not fired: so far, at='secnd' matches no module"):
        with jhooks.register_forward_hook(model, negate, at=["second", "secnd"]):
            model.apply(params, x)
    with pytest.warns(HookWarning, match="never matched"):
        with jhooks.register_forward_hook(model, negate, at="second"):
            model.apply(params, x)


@pytest.mark.parametrize("at", ["encodr", ["decoder", "encodr"]])
def test_at_matching_nothing_in_an_nnx_instance_is_an_error(at):
    message = "at='encodr' matches no module.*closest paths are 'encoder'"
    refused(message, Net("nnx", AUTOENCODER).on, "forward", negate, at=at)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda g: (g, g), "invalid number of {}, got 2, but expected 1"),
        (lambda g: g, "invalid number of {}, got a bare value, but expected 1"),
        (lambda g: (g[:1],), r"changed the size of value: got shape \(1,\), but expected \(2,\)"),
        (lambda g: (g.astype(jnp.bfloat16),), "type of value: got bfloat16, but expected float32"),
        (lambda g: (1.0,), "returned float, but expected an array"),
    ],
)
@pytest.mark.parametrize("kind", ["full_backward", "full_backward_pre"])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_wrong_gradient(library, kind, result, message, is_global):
    net = Net(library, AUTOENCODER)
    step = warm(jax.grad(lambda x: net(x).sum()), jnp.ones(2))

    def wrong(module, grads, *_):
        return result(grads[0]) if jhooks.current_path() == "decoder" else None

    register = getattr(jhooks, f"register_module_{kind}_hook")
    name = "grad_input" if kind == "full_backward" else "grad_output"
    with register(wrong) if is_global else net.on(kind, wrong, at="decoder"):
        with pytest.raises(HookError, match=f"wrong .* on 'decoder'.*{message.format(name)}"):
            step()
    assert step().tolist() == [9, 9]


def test_a_gradient_of_the_wrong_structure():
    loss = lambda x: jhooks.hook_grad({"a": x}, lambda g: {"b": g["a"]})["a"]  # noqa: E731
    with pytest.raises(HookError, match="changed the structure"):
        jax.grad(loss)(1.0)


def test_a_kwargs_pre_hook_that_returns_no_pair(library):
    net = Net(library, scale())
    net.on("forward_pre", lambda m, args, kwargs: args, with_kwargs=True)
    with pytest.raises(HookError, match="must return None or a tuple"):
        net(1.0)


def test_a_host_hook_that_returns_a_value(library):
    net = Net(library, scale())
    forward = warm(net, 1.0)
    with pytest.raises(HookError, match=r"negate .* only observes"):
        with net.on("forward", negate, host=True):
            assert forward() == 3


def test_other_misuse():
    with pytest.raises(HookError, match="outside a hook"):
        jhooks.current_path()
    with pytest.raises(HookError, match="example arguments"):
        jhooks.named_modules(nn.Dense(1))
    handle = jhooks.register_module_forward_hook(negate)
    handle.remove()
    with pytest.raises(HookError, match="has been removed"):
        handle.enable()


@pytest.mark.full
def test_a_script_that_ends_with_live_hooks_ends_quietly():
    script = """
import jhooks
from flax import nnx
model = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
handle = jhooks.register_forward_hook(model, lambda m, args, out: out, at="**")
nnx.model = model
"""
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert (run.returncode, "Exception" in run.stderr, "Traceback" in run.stderr) == (
        0,
        False,
        False,
    )


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
@pytest.mark.parametrize("host", [False, True])
def test_an_exception_from_a_hook_has_a_note_that_says_where(library, kind, host):
    def faulty(*_):
        raise KeyError("mine")

    net = Net(library, AUTOENCODER)
    step = warm(jax.grad(net), 1.0)
    with pytest.raises(KeyError) as caught:
        with net.on(kind, faulty, at="decoder", host=host):
            step()
    notes = [note for note in caught.value.__notes__ if "faulty" in note]
    assert len(notes) == 1
    assert re.fullmatch(r".*hook faulty \(test_errors.py:\d+\) on 'decoder' raised this.", notes[0])


@pytest.fixture
def without_collections():
    """At the recursion limit, a collection would fail to finalize other tests' objects."""
    gc.disable()
    yield
    gc.enable()


@WITH_AND_WITHOUT_JIT
def test_a_hook_that_calls_its_own_module_without_end(library, transform, without_collections):
    net = Net(library, AUTOENCODER)
    with net.on("forward", lambda m, args, out: m(out), at="decoder"):
        with pytest.raises(HookError, match="on 'decoder' calls its own module"):
            transform(lambda x: net(x))(1.0)
    with net.on("forward", lambda m, args, out: m(out) if out < 50 else None, at="decoder"):
        assert net(1.0) == 81


def test_a_hook_that_forgets_to_return_is_told_so(library):
    net = Net(library, scale())
    forward = warm(net, 1.0)
    net.on("forward", lambda m, args, out: (2 * out, None)[1])
    with pytest.warns(HookWarning, match="To change the value, return the new one"):
        forward()


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["", "jit"])
def test_capturing_the_gradient_of_a_frozen_layer_says_that_it_is_frozen(library, inner):
    net = Net(library, AUTOENCODER)
    grad = inner(jax.grad(lambda w, x: net.forward(net.params | {"decoder": {"w": w}}, x)))
    with pytest.raises(HookError, match="frozen") as caught:
        jhooks.capture(grad, at="encoder", values="grad_output")(1.0, 2.0)
    assert "inside the capture" not in str(caught.value)


@pytest.mark.parametrize("use", ["capture", "host hook"])
def test_an_error_of_reduce_names_the_site_and_the_array(library, use):
    net = Net(library, Spec(lambda m, x: m.a(x, jnp.arange(3)), a=Spec(lambda m, x, i: x)))
    last = lambda x: x[:, -1]  # noqa: E731
    with pytest.raises(IndexError) as raised:
        if use == "capture":
            jhooks.capture(net, net.model, at="a", values="input", reduce=last)(jnp.ones((1, 2)))
        else:
            net.on("forward_pre", lambda m, args: None, at="a", host=True, reduce=last)
            net(jnp.ones((1, 2)))
    assert "on 'a' gave `reduce` the array int32[3]" in " ".join(raised.value.__notes__)


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: jhooks.site_key(0), "key"),
        (lambda: jhooks.site_key(jax.random.split(jax.random.key(0))), "key"),
        (lambda: jhooks.site_key(jnp.zeros(2)), "key"),
        (lambda: jhooks.loop_index(default="none"), "default"),
    ],
)
def test_a_bad_argument_in_a_hook_is_named(library, use, name):
    net = Net(library, scale())
    with pytest.raises(HookError, match=f"`{name}` must be"), net.on("forward", lambda *_: use()):
        net.jitted(net.params, 1.0)


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda net: jhooks.capture(net, net.model, values=None), "values"),
        (lambda net: jhooks.capture(net, net.model, values=[["output"]]), "values"),
        (lambda net: jhooks.capture(net, net.model, reduce=str)(1.0), "reduce"),
        (lambda net: jhooks.state_dict(net.model, prefix=None, **net.saved), "prefix"),
        (lambda net: jhooks.stats(net.params), "x"),
    ],
)
def test_a_bad_argument_of_a_function_is_named(library, use, name):
    with pytest.raises(HookError, match=f"`{name}`"):
        use(Net(library, scale()))


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward_pre", "forward", "full_backward", "reduce", "fn"])
@pytest.mark.parametrize("inside_capture", [False, True])
def test_an_error_leaves_everything_usable(library, error, where, inside_capture):
    def fail(*_):
        raise error

    reference, run = Training(library), Training(library)
    jit = jax.jit if library == "linen" else nnx.jit
    unpatched, before = nnx.Linear.__call__, numbers(run.state)
    fn = (lambda *args: fail(run.step(*args))) if where == "fn" else run.step
    if inside_capture or where in ("reduce", "fn"):
        fn = jhooks.capture(
            fn, run.model, values=FOUR_KINDS, reduce=fail if where == "reduce" else None
        )
    handle = jhooks.register_module_forward_hook(lambda m, args, out: out)
    if where not in ("reduce", "fn"):
        getattr(jhooks, f"register_{where}_hook")(type(run.model), fail, at="out")
    with pytest.raises(error):
        (fn if inside_capture else jit(fn, static_argnums=2))(run.state, X, 2)
    assert len(jhooks.list_hooks()) == (1 if where in ("reduce", "fn") else 2)
    with pytest.raises(jhooks.HookError):
        jhooks.current_path()
    handle.remove(), jhooks.remove_all_hooks()
    assert nnx.Linear.__call__ is unpatched
    close(numbers(run.state), before)
    close(numbers(run.step(run.state, X, 2)), numbers(reference.step(reference.state, X, 2)))


def test_a_pre_hook_that_drops_an_argument_is_named(library):
    net = Net(library, Spec(lambda m, x: m.a(x, 2.0), a=Spec(lambda m, x, mask: x * mask)))
    forward = warm(net, 1.0)
    with net.on("forward_pre", lambda module, args: args[0] + 1, at="a"):
        with pytest.raises(TypeError, match="(?s)mask.*on 'a' has changed the number of arguments"):
            forward()

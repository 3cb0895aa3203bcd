import functools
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
from tests.nets import WITH_AND_WITHOUT_JIT, Net, Nnx, Spec, chain, scale, warm
from tests.small_hooks import negate

MODEL = chain(encoder=scale(), decoder=scale())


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
            r"negate \(test_errors.py:\d+\).*grad_output",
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
    refused(message, Net(library, MODEL).on, kind, hook, **options)


def test_a_bad_tensor_hook():
    refused("name of a point.*hook_grad", jhooks.register_hook, jnp.ones(1), lambda g: g)
    refused(r"\(grad\)", jhooks.register_hook, "x", negate)
    refused("'all' or 'any'", jhooks.register_multi_grad_hook, ["x"], print, mode="some")
    refused("list of names", jhooks.register_multi_grad_hook, "x", print)


@pytest.mark.parametrize("at", ["encodr", ["decoder", "encodr"]])
def test_at_matching_nothing_in_an_nnx_instance_is_an_error(at):
    message = "at='encodr' matches no module.*closest paths are 'encoder'"
    refused(message, Net("nnx", MODEL).on, "forward", negate, at=at)


@pytest.mark.parametrize(
    ("library", "by_class"), [("linen", False), ("linen", True), ("nnx", True)]
)
def test_at_matching_nothing_otherwise_warns_once_after_the_first_call(library, by_class):
    net = Net(library, MODEL)
    forward = warm(net, 1.0)
    with jhooks.register_forward_hook(net.cls if by_class else net.model, negate, at="encodr"):
        with pytest.warns(HookWarning, match="negate.*closest paths are 'encoder'") as caught:
            forward()
        net(1.0)
    assert [warning.filename for warning in caught] == [caught[0].filename]
    assert "tests" in caught[0].filename


def test_a_hook_that_never_matched_warns_on_removal(library):
    net, other = Net(library, MODEL), Net(library, scale())
    net.on("forward", negate).remove()  # Nothing ran, so nothing is amiss.
    handle = net.on("forward", negate)
    other(1.0)
    with pytest.warns(HookWarning, match="never matched"):
        handle.remove()


def test_the_warning_names_an_earlier_graphdef_and_bound_method():
    model = Nnx(MODEL)
    graphdef, state = nnx.split(model)
    for run in (lambda x: nnx.merge(graphdef, state)(x), model.__call__):
        with pytest.warns(HookWarning, match="graphdef split earlier.*bound method taken earlier"):
            with jhooks.register_forward_hook(model, negate):
                jax.jit(run)(1.0)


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
    net = Net(library, MODEL)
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
    net = Net(library, MODEL)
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
    net, kept = Net(library, MODEL), []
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
    net = Net(library, MODEL)
    forward = warm(net, 1.0)
    with net.on("forward", hook, at="*"):
        assert abs(forward()) == 9
    assert not [w for w in recwarn if w.category is HookWarning]


def test_a_host_hook_that_returns_a_value(library):
    net = Net(library, scale())
    forward = warm(net, 1.0)
    with pytest.raises(HookError, match=r"negate .* only observes"):
        with net.on("forward", negate, host=True):
            assert forward() == 3


def test_registering_the_same_code_again_and_again_warns_once(library):
    net = Net(library, Spec(lambda m, x: x))
    forward = warm(net, 1.0)
    with pytest.warns(HookWarning, match=r"enable\(\).*inside the jitted function") as caught:
        for amount in range(12):
            with net.on("forward", lambda m, args, out, amount=amount: out + amount):
                forward()
    assert len(caught) == 1


def test_other_misuse():
    with pytest.raises(HookError, match="outside a hook"):
        jhooks.current_path()
    with pytest.raises(HookError, match="example arguments"):
        jhooks.named_modules(nn.Dense(1))
    handle = jhooks.register_module_forward_hook(negate)
    handle.remove()
    with pytest.raises(HookError, match="has been removed"):
        handle.enable()


def test_a_method_bound_earlier_warns_when_only_its_children_were_seen():
    class Model(nnx.Module):
        def __init__(self):
            self.inner = Nnx(scale())

        def encode(self, x):
            return self.inner(x)

    step = jax.jit(Model().encode)
    with pytest.warns(HookWarning, match="bound method taken before"):
        with jhooks.register_forward_hook(Model, negate, method="encode"):
            step(1.0)


def test_a_hook_that_ends_with_its_trace_unused_warns(library):
    net = Net(library, scale())
    with pytest.warns(HookWarning, match="register it outside"):
        jax.jit(lambda: net.on("forward", negate) and None)()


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

    net = Net(library, MODEL)
    step = warm(jax.grad(net), 1.0)
    with pytest.raises(KeyError) as caught:
        with net.on(kind, faulty, at="decoder", host=host):
            step()
    notes = [note for note in caught.value.__notes__ if "faulty" in note]
    assert len(notes) == 1
    assert re.fullmatch(r".*hook faulty \(test_errors.py:\d+\) on 'decoder' raised this.", notes[0])


@WITH_AND_WITHOUT_JIT
def test_a_hook_that_calls_its_own_module_without_end(library, transform):
    net = Net(library, MODEL)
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


def test_a_sweep_shows_the_structure_that_differs(library):
    net = Net(library, Spec(lambda m, x: (x,)))
    with pytest.raises(HookError, match=r"returned PyTreeDef\(\*\), but .* PyTreeDef\(\(\*,\)\)"):
        jhooks.sweep(net, net.model, lambda out, _: out[0], at="")(jnp.ones(4))


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["", "jit"])
def test_capturing_the_gradient_of_a_frozen_layer_says_that_it_is_frozen(library, inner):
    net = Net(library, MODEL)
    grad = inner(jax.grad(lambda w, x: net.forward(net.params | {"decoder": {"w": w}}, x)))
    with pytest.raises(HookError, match="frozen") as caught:
        jhooks.capture(grad, at="encoder", values="grad_output")(1.0, 2.0)
    assert "inside the capture" not in str(caught.value)

"""A hook that does nothing is told so once, with the fix, and one that works is left alone."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookError, HookWarning
from tests.nets import (
    AUTOENCODER,
    BY_INSTANCE_AND_CLASS,
    Net,
    Nnx,
    Spec,
    chain,
    run_python,
    scale,
    warm,
)
from tests.small_hooks import add_one, negate


def compile_ahead(fn):
    return jax.jit(fn).lower(1.0).compile()


def export(fn):
    exported = jax.export.export(jax.jit(fn))(1.0)
    return lambda x: exported.call(x)


@pytest.mark.parametrize("fix", [compile_ahead, export])
def test_a_program_that_was_fixed_before_the_hook(library, fix):
    net = Net(library, scale())
    step = fix(lambda x: net(x))
    with pytest.warns(HookWarning, match="compiled ahead of time, or exported") as warned:
        with net.on("forward", add_one):
            assert step(1.0) == step(1.0) == 3
    assert len(warned) == 1
    with net.on("forward", add_one):
        assert fix(lambda x: net(x))(1.0) == 4


@pytest.mark.full
def test_a_hook_that_is_never_removed_is_reported_at_exit():
    script = """
        import jax, jhooks
        step = jax.jit(lambda x: jhooks.point(x, "x")).lower(1.0).compile()
        jhooks.register_value_hook("x", abs)
        step(1.0)
    """
    done = run_python(script)
    assert done.stderr.count("compiled ahead of time") == 1


@BY_INSTANCE_AND_CLASS
def test_apply_with_a_function_as_method_warns_only_of_a_real_miss(by):
    net = Net("linen", chain(a=scale(), b=scale()))
    method = lambda model, x: model.b(model.a(x))  # noqa: E731
    forward = warm(lambda x: net.model.apply({"params": net.params}, x, method=method), 1.0)
    with jhooks.register_forward_hook(by(net.model), add_one, at="b"):
        assert forward() == 10
    with jhooks.register_parametrization(by(net.model), jnp.negative, at="b.w"):
        assert forward() == -9
    with pytest.warns(HookWarning, match="at 'c' never matched"):
        with jhooks.register_forward_hook(by(net.model), add_one, at="c"):
            forward()


class LinenTable(nn.Module):
    def look_up(self, x):
        return 2 * x


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        return LinenTable(name="table").look_up(x)


class NnxTable(nnx.Module):
    def look_up(self, x):
        return 2 * x


class NnxModel(nnx.Module):
    def __init__(self):
        self.table = NnxTable()

    def __call__(self, x):
        return self.table.look_up(x)


@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize("at", ["table", "table:look_up"])
@pytest.mark.parametrize("use", ["hook", "capture"])
def test_a_module_that_is_called_by_another_method(library, by, at, use):
    model = LinenModel() if library == "linen" else NnxModel()
    fn = (lambda x: model.apply({}, x)) if library == "linen" else model
    with pytest.raises((HookError, HookWarning), match="write at='table', method='look_up'"):
        if use == "capture":
            jhooks.capture(fn, by(model), at=at)(1.0)
        else:
            jhooks.register_forward_hook(by(model), add_one, at=at)
            fn(1.0)


@pytest.mark.parametrize(
    ("fn", "at", "hint"),
    [
        (lambda x: x / 2, ":divide", "write ':true_divide'"),
        (lambda x: x**x, ":pow", "write ':power'"),
        (lambda x: jax.lax.max(x, x), ":max", "write ':lax.max'"),
    ],
)
def test_a_function_that_is_called_under_another_name(library, fn, at, hint):
    net = Net(library, Spec(lambda m, x: fn(x)))
    with pytest.raises(HookError, match=hint):
        jhooks.capture(net, net.model, at=at)(jnp.ones(2))
    with pytest.warns(HookWarning, match=hint), net.on("forward", add_one, at=at):
        net(jnp.ones(2))


@pytest.mark.parametrize(
    ("library", "by_class"), [("linen", False), ("linen", True), ("nnx", True)]
)
def test_at_matching_nothing_otherwise_warns_once_after_the_first_call(library, by_class):
    net = Net(library, AUTOENCODER)
    forward = warm(net, 1.0)
    with jhooks.register_forward_hook(net.cls if by_class else net.model, negate, at="encodr"):
        with pytest.warns(HookWarning, match="negate.*closest paths are 'encoder'") as caught:
            forward()
        net(1.0)
    assert [warning.filename for warning in caught] == [caught[0].filename]
    assert "tests" in caught[0].filename


def test_a_hook_that_never_matched_warns_on_removal(library):
    net, other = Net(library, AUTOENCODER), Net(library, scale())
    net.on("forward", negate).remove()  # Nothing ran, so nothing is amiss.
    handle = net.on("forward", negate)
    other(1.0)
    with pytest.warns(HookWarning, match="never matched"):
        handle.remove()


def test_the_warning_names_an_earlier_clone_and_bound_method():
    model = Nnx(AUTOENCODER)
    for run in (nnx.clone(model), model.__call__):
        with pytest.warns(HookWarning, match="earlier copy.*bound method taken earlier"):
            with jhooks.register_forward_hook(model, negate):
                jax.jit(lambda x, run=run: run(x))(1.0)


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

"""A hook that does nothing is told so once, with the fix, and one that works is left alone."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookError, HookWarning
from tests.nets import BY_INSTANCE_AND_CLASS, Linen, Net, Nnx, Spec, chain, run_python, scale, warm
from tests.small_hooks import add_one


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


@pytest.mark.parametrize("holder", ["target", "child of the target", "another module"])
@pytest.mark.parametrize("kind", ["variable", "array", "number"])
def test_a_stale_value_on_an_nnx_module(holder, kind):
    model, step = Nnx(chain(a=scale())), nnx.jit(lambda model, x: model(x))
    other = Nnx(scale())
    owner = {"target": model, "child of the target": model.a, "another module": other}[holder]
    wrap = {
        "variable": lambda x: nnx.Variable(jnp.float32(x)),
        "array": jnp.float32,
        "number": float,
    }
    owner.gain = wrap[kind](2)
    hook = {
        "target": lambda m, args, out: model.gain * out,
        "child of the target": lambda m, args, out: model.a.gain * out,
        "another module": lambda m, args, out: other.gain * out,
    }[holder]
    with jhooks.register_forward_hook(model, hook):
        assert step(model, 1.0) == 6
        model.a.w[...] = jnp.float32(4)  # The hook does not read this, so there is no warning.
        assert step(model, 1.0) == 8
    with pytest.warns(HookWarning, match="reads `(model.gain|model.a.gain|other|other.gain)`"):
        with jhooks.register_forward_hook(model, hook):
            step(model, 1.0)
            owner.gain = wrap[kind](5)


def test_stack_says_when_its_default_leaves_out_functions(library):
    net = Net(library, chain(a=Spec(lambda m, x: jax.nn.relu(x) + 1)))
    _, got = jhooks.capture(net, net.model, at=["a", "a:relu"])(2.0)
    with pytest.warns(HookWarning, match="leaves out the calls of functions, such as 'a:relu'"):
        assert got.stack("output").tolist() == [3]
    assert got.stack("output", "**").tolist() == [3]
    assert got.stack("output", ["**", "**:relu"]).tolist() == [2, 3]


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


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda net: jhooks.capture(net, net.model, values=None), "values"),
        (lambda net: jhooks.capture(net, net.model, values=[["output"]]), "values"),
        (lambda net: jhooks.capture(net, net.model, reduce=str)(1.0), "reduce"),
        (lambda net: jhooks.sweep(net, net.model, jnp.add, at="", over=["a"]), "over"),
        (lambda net: jhooks.state_dict(net.model, prefix=None, **net.saved), "prefix"),
        (lambda net: jhooks.stats(net.params), "x"),
    ],
)
def test_a_bad_argument_of_a_function_is_named(library, use, name):
    with pytest.raises(HookError, match=f"`{name}`"):
        use(Net(library, scale()))


@pytest.mark.parametrize("lift", [nn.jit, nn.remat])
def test_a_lifted_method_of_an_unbound_module_does_as_it_does_without_hooks(lift):
    class Sampler(nn.Module):
        @lift
        def start(self, x):
            return 2 * x

    def outcome():
        try:
            return float(Sampler().start(1.0))
        except Exception as error:
            return type(error), str(error)

    want = outcome()
    with jhooks.register_forward_hook(Linen, add_one):
        assert outcome() == want
        assert Net("linen", scale())(1.0) == 4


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

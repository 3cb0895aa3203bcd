"""Calls of functions as sites."""

import copy
import functools
import inspect
import math
import pickle
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import (
    BY_INSTANCE_AND_CLASS,
    WITH_AND_WITHOUT_JIT,
    Log,
    Net,
    Spec,
    chain,
    close,
    mesh,
    plain,
    warm,
)
from tests.small_hooks import add_one

X = np.float32([[0.5, -1.0], [-0.25, 2.0]])


def calling(fn):
    return Spec(lambda m, x: fn(m.p("w") * x), w=1.0)


def double(x):
    return 2 * x


def keys(fn, net, at, *args, **options):
    return list(jhooks.capture(fn, net.model, at=at, **options)(*args)[1]["output"])


def scaled_matmul(x):
    x, scales = jnp.tile(x, (1, 1, 16)), jnp.ones((1, 2, 1))
    return jax.nn.scaled_matmul(x, x, scales, scales)


HOW_TO_CALL = {
    "dot_product_attention": lambda x: jax.nn.dot_product_attention(*[x[:, None]] * 3),
    "one_hot": lambda x: jax.nn.one_hot((x > 0).astype(int), 2) * x,
    "log1mexp": lambda x: jax.nn.log1mexp(abs(x)),
    "scaled_matmul": scaled_matmul,
    "scaled_dot_general": lambda x: jax.nn.scaled_dot_general(x, x, (((1,), (1,)), ((), ()))),
}
JAX_NN = [name for name, x in vars(jax.nn).items() if callable(x) and name[0] != "_"]
JAX_NN.remove("get_scaled_dot_general_config")  # It takes no array.


@pytest.mark.parametrize("name", JAX_NN)
def test_every_function_of_jax_nn(library, name):
    fn = HOW_TO_CALL.get(name, getattr(jax.nn, name))
    net = Net(library, chain(a=calling(fn), b=Spec(lambda m, x: jnp.sin(x))))
    triple = lambda m, args, out: 3 * out  # noqa: E731
    if name == "scaled_matmul":  # JAX can neither differentiate it nor compile it for a CPU.
        with net.on("forward", lambda m, args, out: out[0], at=f"a:{name}"):
            assert jax.eval_shape(net, X).shape == (2, 2)
        return
    step = warm(jax.value_and_grad(lambda x: net(x).sum()), X)
    value, grad = jax.value_and_grad(lambda x: jnp.sin(3 * fn(x)).sum())(X)
    with net.on("forward", triple, at=f"a:{name}"):
        close(step(), (value, grad))
        close(net(X).sum(), value)
        with net.on("full_backward_pre", lambda m, g: (-g[0],), at=f"a:{name}"):
            close(step(), (value, grad if name == "one_hot" else -grad))


@pytest.mark.parametrize("name", ["relu", "tanh", "gelu", "maximum"])
@pytest.mark.parametrize("jit", [True, False])
def test_outside_jit_a_hook_sees_numbers_at_each_call(library, name, jit):
    fn = getattr(jax.nn, name, lambda x: jnp.maximum(x, 0))
    net, seen = Net(library, calling(fn)), []
    net(X)
    with jax.disable_jit(not jit):
        with net.on("forward", lambda m, args, out: seen.append(out.tolist()), at=f":{name}"):
            net(X), net(X), fn(X)
        assert seen == [fn(X).tolist()] * 2


def test_each_kind_of_hook_and_its_arguments(library):
    net = Net(library, chain(a=Spec(lambda m, x: jax.nn.leaky_relu(x, negative_slope=0.5))))
    step, log, at = warm(jax.value_and_grad(net), -4.0), Log(), "a:leaky_relu"

    def steeper(module, args, kwargs):
        assert (jhooks.current_path(), module.spec) == (at, net.model.spec.children["a"])
        return (args[0] + 1,), {"negative_slope": 4 * kwargs["negative_slope"]}

    net.on("forward_pre", steeper, at=at, with_kwargs=True)
    net.on("forward", add_one, at=at)
    net.on("forward", lambda m, args, out: 10 * out, at=at, prepend=True)
    net.on("full_backward_pre", lambda m, go: (3 * go[0],), at=at)
    net.on("full_backward", lambda m, gi, go: (gi[0] + go[0],), at=at)
    net.on("forward", log.hook(), at=at, host=True, with_kwargs=True)
    net.on("full_backward", log.hook(), at=at, host=True)
    assert plain(step()) == (-59, 63)
    assert log.read() == [((-3,), {"negative_slope": 2}, -59), ((63,), (3,))]
    jhooks.remove_all_hooks()
    assert plain(step()) == (-2, 0.5)


def test_always_call(library):
    net, seen = Net(library, Spec(lambda m, x: jax.nn.glu(x))), []
    with net.on("forward", lambda m, args, out: seen.append(out), at=":glu", always_call=True):
        with pytest.raises(AssertionError):
            net(jnp.ones(3))
    assert seen == [None]


@BY_INSTANCE_AND_CLASS
def test_a_call_belongs_to_the_innermost_module(library, by):
    inner = Spec(lambda m, x: jnp.exp(m.b(x)), b=calling(jnp.exp))
    net = Net(library, Spec(lambda m, x: jnp.exp(m.a(x)), a=inner))
    forward = warm(net, -1.0)
    with jhooks.register_forward_hook(by(net.model), lambda m, args, out: -out, at="a:exp"):
        close(forward(), np.exp(-np.exp(np.exp(-1))))
    assert keys(net, net, "**:exp", 1.0) == ["a.b:exp", "a:exp", ":exp"]
    assert keys(net, net, ["a", ":exp", "a.b:exp"], 1.0) == ["a.b:exp", "a", ":exp"]
    assert keys(net, net, "**", 1.0) == ["a.b", "a", ""]


def test_a_list_fires_once_at_each_site(library):
    net = Net(library, chain(a=calling(jax.nn.relu), b=calling(jax.nn.relu)))
    forward = warm(net, 1.0)
    with net.on("forward", add_one, at=["a:relu", "*:relu", "b", jhooks.calls(jax.nn.relu)]):
        assert forward() == 4


def test_calls_are_numbered_within_each_call_of_the_module(library):
    twice = Spec(lambda m, x: jnp.abs(3 * jnp.abs(x)))
    net = Net(library, Spec(lambda m, x: m.a(m.a(x)), a=twice))
    forward = warm(net, 1.0)
    with net.on("forward", add_one, at="a:abs#1"):
        assert forward() == 13
    _, got = jax.jit(
        jhooks.capture(jax.grad(net), net.model, at="a:abs", values=["output", "grad_output"])
    )(1.0)
    names = ["a#0:abs#0", "a#0:abs#1", "a#1:abs#0", "a#1:abs#1"]
    assert [got["output"][name] for name in names] == [1, 3, 3, 9]
    assert [got["grad_output"][name] for name in names] == [9, 3, 3, 1]
    assert keys(net, net, "a:abs#1", 1.0) == ["a#0:abs#1", "a#1:abs#1"]
    with pytest.raises(KeyError, match="more than once"):
        got["output"]["a:abs"]


def test_a_module_keeps_its_number_if_only_one_of_its_calls_has_the_function(library):
    child = Spec(lambda m, x, bend: jax.nn.relu(x) if bend else x)
    net = Net(library, Spec(lambda m, x: m.a(m.a(x, False), True), a=child))
    assert keys(net, net, ["a", "a:relu"], 1.0) == ["a#0", "a#1:relu", "a#1"]


def body(x, _=None):
    return jax.nn.relu(x), None


jitted = jax.jit(lambda x: body(x)[0])
CACHED = {
    "jit": jitted,
    "remat": lambda x: jax.checkpoint(body)(x)[0],
    "scan": lambda x: jax.lax.scan(body, x, length=1)[0],
    "cond": lambda x: jax.lax.cond(True, jax.nn.relu, jnp.negative, x),
    "retraced scan": lambda x: jax.lax.scan(lambda c, x: body(x), 0, x[None])[0],
}


@pytest.mark.parametrize("helper", CACHED.values(), ids=CACHED)
@WITH_AND_WITHOUT_JIT
def test_a_trace_that_jax_shares_carries_no_hook_to_another_call(library, helper, transform):
    thrice = Spec(lambda m, x: helper(2 * helper(2 * helper(x))))
    net = Net(library, chain(a=calling(helper), b=thrice, c=calling(helper)))
    forward, one = transform(lambda x: net(x)), jnp.float32(1)
    assert forward(one) == 4
    with net.on("forward", add_one, at="b:relu#1"):
        assert (forward(one), forward(one), helper(one)) == (6, 6, 1)
    with net.on("forward", add_one, at="*:relu"):
        assert (forward(one), helper(one)) == (16, 1)


def test_calls_that_jax_makes_count(library):
    net = Net(library, chain(a=calling(jax.nn.silu), b=calling(jax.nn.silu)))
    forward = warm(net, X)
    with net.on("forward", lambda m, args, out: 0 * out + 2, at="b:sigmoid"):
        close(forward(), 2 * jax.nn.silu(X))
    assert keys(net, net, ["*:silu", "*:sigmoid"], X) == [
        "a:sigmoid",
        "a:silu",
        "b:sigmoid",
        "b:silu",
    ]


@pytest.mark.parametrize("helper", [jax.nn.relu, *CACHED.values()], ids=["direct", *CACHED])
def test_a_derivative_rule_makes_no_calls(library, helper):
    net, log = Net(library, calling(helper)), Log()
    with net.on("forward", log.hook("relu"), at=":relu", host=True):
        with net.on("forward", lambda m, args, out: 3 * out, at=":relu"):
            assert plain(jax.value_and_grad(net)(jnp.float32(1))) == (3, 3)
    assert log.read() == ["relu"]


def test_nor_do_the_rules_of_primitives(library):
    net = Net(library, Spec(lambda m, x: jax.grad(lambda x: (x @ x).sum())(x)))
    assert keys(jax.vmap(net), net, ":dot_general", X[None]) == [":dot_general"]


def test_nor_do_hooks(library):
    net = Net(library, Spec(lambda m, x: jax.nn.relu(m.a(jhooks.point(x, "x"))), a=calling(abs)))
    forward = warm(net, 1.0)
    net.on("forward", lambda m, args, out: jax.nn.relu(out) + 1, at=["a", ":relu"])
    jhooks.register_value_hook("x", jax.nn.relu)
    assert forward() == 3


def test_nor_do_linens_setup_and_initialisers():
    class Child(nn.Module):
        def setup(self):
            self.w = self.param("w", lambda _: jnp.exp(0.0)) * jnp.exp(0.0)

        def __call__(self, x):
            return jnp.exp(self.w * x)

    model = nn.Sequential([Child(), jnp.exp])
    with jhooks.register_forward_hook(model, add_one, at="**:exp"):
        y, variables = model.init_with_output(jax.random.key(0), 0.0)
        close((y, model.apply(variables, 0.0)), (math.e, math.e**2 + 1))


def test_a_call_inside_a_custom_derivative_is_refused(library):
    custom = jax.custom_jvp(lambda x: jnp.exp(x))
    custom.defjvps(lambda t, y, x: t * y)
    net = Net(library, Spec(lambda m, x: jnp.exp(custom(x))))
    with pytest.raises(jhooks.HookError, match="custom"), net.on("forward", add_one, at=":exp"):
        net(0.0)


class Scaler:
    def __init__(self, k):
        self.k = k

    def __call__(self, x):
        return self.k * x

    def scale(self, x):
        return self.k * x


def closure(k=2):
    return lambda x, *, zero=0: k * x + zero


def custom_vjp():
    fn = jax.custom_vjp(lambda x: 2 * x)
    fn.defvjp(lambda x: (fn(x), None), lambda _, g: (2 * g,))
    return fn


FUNCTIONS = {
    "plain": lambda: (double, closure()),
    "closure": lambda: (closure(), closure()),
    "jit": lambda: (jax.jit(closure()), jax.jit(closure())),
    "nnx.jit": lambda: (nnx.jit(closure()), nnx.jit(closure())),
    "custom_vjp": lambda: (custom_vjp(), custom_vjp()),
    "object": lambda: (Scaler(2), Scaler(2)),
    "method": lambda: (Scaler(2).scale, Scaler(2).scale),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_any_python_function_however_it_is_held(library, kind):
    fn, twin = FUNCTIONS[kind]()
    table, partial = {"f": fn}, functools.partial(fn)
    net = Net(library, chain(a=calling(lambda x: twin(partial(table["f"](x)))), b=calling(fn)))
    step = warm(jax.value_and_grad(net), 1.0)
    with net.on("forward", lambda m, args, out: 3 * out, at=jhooks.calls(fn, at="a")):
        assert plain(step()) == (144, 144)
        assert (net(1.0), net(1.0), fn(1.0)) == (144, 144, 2)
    assert plain(step()) == (16, 16)


def test_a_deep_copy_of_a_model_still_calls_the_function():
    model = copy.deepcopy(nnx.Sequential(jax.nn.relu, jax.nn.tanh))
    with jhooks.register_forward_hook(model, add_one, at=[":relu", ":tanh"]):
        close(model(0.0), math.tanh(1) + 1)


class LinenCoder(nn.Module):
    def encode(self, x):
        return jnp.abs(x)

    def __call__(self, x):
        return jnp.abs(3 * self.encode(2 * jnp.abs(x)))


class NnxCoder(nnx.Module):
    def encode(self, x):
        return jnp.abs(x)

    def __call__(self, x):
        return jnp.abs(3 * self.encode(2 * jnp.abs(x)))


def test_any_method_counts_unless_one_is_named(library):
    model = LinenCoder() if library == "linen" else NnxCoder()
    bound = model.bind({}) if library == "linen" else model
    whole, part = warm(lambda x: bound(x), 1.0), warm(lambda x: bound.encode(x), 1.0)
    with jhooks.register_forward_hook(model, add_one, at=":abs#1"):
        assert (whole(), part()) == (9, 1)
    with jhooks.register_forward_hook(model, add_one, at=":abs"):
        assert (whole(), part()) == (16, 2)
    with jhooks.register_forward_hook(model, add_one, at=":abs#0", method="encode"):
        assert (whole(), part()) == (9, 2)


def test_sharded_arrays(library):
    net, devices = Net(library, chain(a=calling(jax.nn.softmax))), mesh(explicit=True)
    x = jax.device_put(np.tile(X, (2, 1)), jax.NamedSharding(devices, jax.P("d")))
    with jax.set_mesh(devices):
        forward = warm(jhooks.capture(net, net.model, at="a:softmax"), x)
        with net.on("forward", add_one, at="a:softmax"):
            value = forward()[1]["output"]["a:softmax"]
    close(value, jax.nn.softmax(np.tile(X, (2, 1))) + 1)
    assert value.sharding.is_equivalent_to(x.sharding, 2)


def state_of(fn):
    inner = [
        fn,
        getattr(fn, "_cache_miss", None),
        getattr(fn, "__wrapped__", None),
        type(fn).__call__,
    ]
    return [
        (type(x), getattr(x, "__code__", None), dict(getattr(x, "__dict__", {}))) for x in inner
    ]


@pytest.mark.parametrize("fn", [double, jax.nn.gelu, jax.nn.silu, jax.nn.relu, jnp.maximum])
def test_a_function_is_patched_only_while_a_hook_lives(library, fn):
    net, before, signature = Net(library, calling(fn)), state_of(fn), inspect.signature(fn)
    first, second = (net.on("forward", add_one, at=jhooks.calls(fn)) for _ in range(2))
    first.remove()
    assert state_of(fn) != before
    assert inspect.signature(fn) == signature
    if inspect.isfunction(fn):
        assert pickle.loads(pickle.dumps(fn)) is fn
        assert f"def {fn.__name__}(" in inspect.getsource(fn)
    second.remove()
    assert state_of(fn) == before
    jhooks.summary(Net(library, calling(jax.nn.gelu)))(X)
    assert state_of(fn) == before


def test_another_thread_gets_the_plain_result(library):
    seen = []

    def meanwhile(x):
        thread = threading.Thread(target=lambda: seen.append(jax.nn.relu(1.0)))
        thread.start(), thread.join()
        return jax.nn.relu(x)

    net = Net(library, calling(meanwhile))
    with net.on("forward", add_one, at=":relu"):
        assert (net(1.0), seen) == (2, [1])


def test_a_function_whose_code_is_replaced_warns(library):
    fn = closure()
    net = Net(library, calling(fn))
    with pytest.warns(jhooks.HookWarning, match="code has been replaced"):
        with net.on("forward", add_one, at=jhooks.calls(fn)):
            assert net(1.0) == 3
            fn.__code__ = (lambda k: lambda x: k + x + 5)(0).__code__
    assert net(1.0) == 8


@pytest.mark.parametrize("name", ["a:relu", "a:b", "layer:0"])
def test_a_name_with_a_colon_still_selects_its_module_or_point(library, name):
    net = Net(library, chain(**{name: calling(lambda x: jhooks.point(x, f"in {name}"))}))
    forward = warm(net, 1.0)
    with net.on("forward", add_one, at=name), jhooks.register_value_hook(f"in {name}", double):
        assert forward() == 3
    assert keys(net, net, [name, f"in {name}"], 1.0) == [f"in {name}", name]


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("at", "message"),
    [
        (lambda: "a:sofmax", "Write 'a:softmax'"),
        (lambda: ":no_such_thing", "no function 'no_such_thing'"),
        (lambda: ":softmax#last", "numbered from 0"),
        (lambda: ":can_cast", "Cannot reach"),
        (lambda: nn.relu, r"write at='\*\*:relu'"),
        (lambda: ["a:relu", jax.nn.softmax], r"write at='\*\*:softmax'"),
        (lambda: double, r"write at=jhooks.calls\(double\)"),
        (lambda: jhooks.calls(np.tanh), r"Cannot reach.*'\*\*:tanh'"),
        (lambda: jhooks.calls(len), "Cannot reach the calls of len"),
        (lambda: jhooks.calls("relu"), r"'\*\*:relu'"),
        (lambda: jhooks.calls(functools.partial(double)), r"\.func"),
        (lambda: jhooks.calls(nn.Dense), "a class"),
        (lambda: jhooks.calls(double, at="a:relu"), "names a function"),
    ],
)
def test_a_mistake_is_refused_and_leaves_nothing(library, at, message):
    net, before = Net(library, chain(a=calling(jax.nn.relu))), state_of(jax.nn.relu)
    with pytest.raises(jhooks.HookError, match=message):
        net.on("forward", add_one, at=at())
    with pytest.raises(jhooks.HookError, match=message):
        keys(net, net, at(), X)
    assert (jhooks.list_hooks(), state_of(jax.nn.relu)) == ([], before)


@pytest.mark.parametrize("at", ["softmax", "mlp:softmax", "atn:softmax", "attn:softmax#1"])
def test_a_capture_that_matches_nothing_offers_the_closest_site(library, at):
    net = Net(library, chain(attn=calling(jax.nn.softmax), mlp=calling(jax.nn.relu)))
    with pytest.raises(jhooks.HookError, match="closest paths are.*'attn:softmax'"):
        keys(net, net, at, X)


@BY_INSTANCE_AND_CLASS
def test_a_hook_on_a_call_that_is_never_made_warns_after_the_first_run(library, by):
    net = Net(library, chain(a=calling(jax.nn.relu)))
    with jhooks.register_forward_hook(by(net.model), add_one, at=["a:relu", "a:gelu"]):
        with pytest.warns(jhooks.HookWarning, match="'a:gelu' matches no call"):
            net(X)


def test_state_hooks_take_no_functions(library):
    with pytest.raises(jhooks.HookError, match="Cannot select by calls"):
        Net(library, calling(double)).on("state_dict_pre", add_one, at=jhooks.calls(double))


@pytest.mark.all_cases
def test_a_value_hook_comes_before_the_gradients_hooks_and_capture(library):
    net, seen = Net(library, calling(lambda x: jhooks.point(x, "in.x") ** 2)), []
    step = warm(jhooks.capture(jax.value_and_grad(net), net.model, at="in.x"), 1.0)
    with (
        jhooks.register_value_hook("in.*", double),
        jhooks.register_value_hook("in.x", lambda x: x + 1, prepend=True),
        jhooks.register_value_hook("in.x", seen.append, host=True),
        jhooks.retain_grad("in.x") as kept,
    ):
        result, got = step()
    assert plain((result, got["output"]["in.x"], seen, kept.grad)) == ((16, 16), 4, [4], 8)
    assert plain(step()[0]) == (1, 2)


def test_capturing_attention_patterns_costs_what_returning_them_does(library):
    def attend(m, x, returned=None):
        weights = jax.nn.softmax(m.p("w") * x @ x.T)
        if returned is not None:
            returned.append(weights)
        return weights @ x

    layers = {name: Spec(attend, w=1.0) for name in "ab"}
    net = Net(library, Spec(lambda m, x, kept=None: m.b(m.a(x, kept), kept), **layers))

    def by_hand(params, x):
        return net.forward(params, x, returned := []), returned

    programs = jhooks.capture(net.forward, net.model, at="*:softmax"), by_hand
    ours, theirs = (jax.jit(f).lower(net.params, X).compile() for f in programs)
    close(ours(net.params, X), theirs(net.params, X))
    assert ours.cost_analysis()["flops"] == theirs.cost_analysis()["flops"]


def test_a_forgotten_colon_is_pointed_out():
    net = Net("nnx", chain(attn=calling(jax.nn.softmax)))
    with pytest.raises(jhooks.HookError, match="write 'attn:softmax'"):
        net.on("forward", add_one, at="attn.softmax")


def straight_through(scale):
    fn = jax.custom_jvp(double)
    fn.defjvp(functools.partial(scale_tangent, scale))
    return fn


def scale_tangent(scale, primals, tangents):
    return 2 * primals[0], scale * tangents[0]


def test_wrappers_of_one_function_are_told_apart_and_a_deep_copy_is_not(library):
    first, second = straight_through(1.0), straight_through(3.0)
    again = copy.deepcopy(second)
    net = Net(library, calling(lambda x: again(second(first(x)))))
    forward = warm(net, 1.0)
    with net.on("forward", add_one, at=jhooks.calls(second)):
        assert forward() == 2 * (2 * 2 + 1) + 1


def test_a_hooked_function_uses_its_current_defaults(library):
    def affine(x, gain=2.0, *, shift=0.0):
        return gain * x + shift

    net = Net(library, calling(affine))
    with net.on("forward", add_one, at=jhooks.calls(affine)):
        affine.__defaults__ = (3.0,)
        affine.__kwdefaults__ = {"shift": 10.0}
        assert (net(1.0), affine(1.0)) == (14, 13)


def test_top_k_is_that_of_lax_on_every_jax(library):
    net = Net(library, calling(lambda x: jax.lax.top_k(x, 1)[0]))
    forward = warm(net, X)
    with net.on("forward_pre", lambda m, args: (-args[0], 1), at=":top_k"):
        assert plain(forward()) == [[1], [0.25]]


def test_a_call_that_a_batching_rule_would_replace_is_refused(library):
    squash = jax.custom_batching.sequential_vmap(lambda x: jnp.tanh(x))
    net = Net(library, calling(squash))
    with pytest.raises(jhooks.HookError, match="misses a call under vmap"):
        with net.on("forward", add_one, at=":tanh"):
            jax.vmap(net)(jnp.zeros(2))


def test_a_call_inside_one_of_jaxs_own_custom_derivatives_is_no_site(library):
    net = Net(library, Spec(lambda m, x: jnp.maximum(jax.nn.relu(x), 2.0)))
    step = warm(net, 1.0)
    with net.on("forward", add_one, at=":maximum"):
        assert step() == 3

"""Values that are no arrays, and arrays in places that are hard to find."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookError, HookWarning, capture, find_nonfinite
from tests.nets import Log, Net, Spec, chain, close, plain, warm


@dataclasses.dataclass
class Plain:
    y: object


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Hashable:
    y: object


class Callable(Plain):
    def __call__(self):
        return self.y


@pytest.fixture(params=[Plain, Hashable, Callable, types.SimpleNamespace])
def boxed(request, library):
    """A model whose child returns its result in an object that is no pytree."""
    child = Spec(lambda m, x: request.param(y=2 * x))
    return Net(library, Spec(lambda m, x: m.fc(x).y, fc=child))


def blind(who):
    return f"{who}.*'fc' cannot reach the arrays.* is not a pytree.*register_dataclass"


@pytest.mark.parametrize("kind", ["full_backward", "full_backward_pre"])
def test_a_backward_hook_refuses_an_output_that_is_no_pytree(boxed, kind):
    step = warm(jax.grad(boxed), 1.0)
    boxed.on(kind, lambda m, grads, *_: grads, at="fc")
    with pytest.raises(HookError, match=blind("Backward")):
        step()


def test_a_host_hook_and_a_capture_refuse_it_too(boxed):
    step, log = warm(boxed, 1.0), Log()
    with pytest.raises(HookError, match=blind("capture")):
        jax.jit(capture(boxed, at="fc"))(1.0)
    boxed.on("forward", log.hook(), at="fc", host=True)
    with pytest.raises(HookError, match=blind("Forward hook")):
        step()


@pytest.mark.needs("sweep")
def test_the_tools_say_so_too(boxed):
    with pytest.warns(HookWarning, match=blind("")):  # It looks over whatever it can reach.
        find_nonfinite(boxed)(jnp.ones(()))
    swept = jhooks.sweep(boxed, boxed.model, lambda out, _: type(out)(y=-out.y), at="fc")
    with pytest.raises(HookError, match=blind("The capture")):
        swept(jnp.ones(()))


@pytest.mark.all_cases
def test_so_do_tensor_hooks_arguments_and_a_captured_result(library):
    with pytest.raises(HookError, match="Plain is not a pytree"):
        jax.grad(lambda x: jhooks.hook_grad(Plain(x), abs).y)(1.0)
    net = Net(library, Spec(lambda m, box: box.y))
    with net.on("full_backward", lambda m, gi, go: gi):
        # As in PyTorch, such an argument gets None in `grad_input`.
        with pytest.warns(HookWarning, match="its arguments, because Plain"):
            jax.grad(lambda x: net(Plain(x)))(1.0)
    with pytest.raises(HookError, match="its result, because Plain"):
        capture(lambda x: Plain(net(Plain(2 * jnp.asarray(x)))))(1.0)


def test_a_config_that_holds_only_constants_passes_as_it_is(library):
    net, log, config = Net(library, Spec(lambda m, x, c: c.y * x)), Log(), Hashable(jnp.float32(2))
    net.on("forward_pre", lambda m, args: log.append(args[1]), host=True)
    net.on("full_backward", lambda m, gi, go: (-gi[0], None))
    grad, got = jax.jit(capture(jax.grad(lambda x: net(x, config)), values="input"))(1.0)
    assert (grad, got["input"][""][1], log.read()) == (-2, config, [config])


@pytest.mark.needs("sweep")
def test_a_python_number_is_swept_and_checked(library):
    def model(number):
        return Net(library, Spec(lambda m, x: jnp.tanh(m.k() * x), k=Spec(lambda m: number)))

    net = model(2.0)
    results = jhooks.sweep(net, net.model, jnp.add, at="k", over=[-2.0, -1.0])(jnp.ones(()))
    close(results["k"], jnp.tanh(jnp.arange(2.0)))
    assert find_nonfinite(model(float("inf")))(jnp.ones(())).path == "k"


def test_find_nonfinite_passes_over_keys(library):
    dropout = nn.Dropout(0.5, deterministic=False)
    net = Net(library, chain(log=Spec(lambda m, key: (jnp.log(-jax.random.uniform(key)), key))))
    find = find_nonfinite(lambda key: net(key)[0] + dropout.apply({}, jnp.ones(2), rng=key))
    assert find(jax.random.key(0)).path == "log"


def crowded(first, how):
    """A container that has `first` a long way from its end, or behind very many objects."""
    if how == "long":
        return {"first": first} | dict.fromkeys(range(100))
    if how == "bulk":
        return {"first": [[{"row": [first]}], *([] for _ in range(2000))]}
    return {"crowd": [[[i] for i in range(60)] for _ in range(60)], "first": [[[[first]]]]}


@pytest.mark.parametrize("how", ["long", "many", "bulk"])
def test_a_closed_over_module_is_updated_wherever_it_is_held(how):
    norm, x = nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0)), jnp.full((2, 1), 4.0)
    held = crowded(norm, how)
    capture(lambda x: jax.tree.leaves(held["first"], lambda m: isinstance(m, nnx.Module))[0](x))(x)
    assert plain(norm.mean[...]) == [2]


@pytest.mark.parametrize("how", ["long", "many", "bulk"])
def test_a_closed_over_tracer_is_found_wherever_it_is_held(how):
    @jax.jit
    def loss(x):
        held = crowded(5 * x, how)
        return jhooks.hook_grad(x, lambda g: g * jax.tree.leaves(held["first"])[0])

    assert jax.grad(loss)(2.0) == 10


def test_a_tracer_that_joins_a_data_set_during_a_trace_is_found():
    rows = [[] for _ in range(2000)]
    hook = lambda g: g * (rows[0] or [1.0])[0]  # noqa: E731

    @jax.jit
    def loss(x):
        y = jhooks.hook_grad(x, lambda g: g + 0 * len(rows))
        rows[0] = [5 * x]
        y = jhooks.hook_grad(y, hook)
        rows[0] = []
        return y

    assert jax.grad(loss)(2.0) == 10


def test_constants_in_a_plain_dataclass_are_no_obstacle_to_gradients_or_results(library):
    net, config = Net(library, Spec(lambda m, x, c, f: f(c.y * x))), Plain(jnp.int32(2))
    net.on("full_backward", lambda m, gi, go: (-gi[0], None, None))
    step = lambda x, k: (jax.grad(lambda x: net(x, config, lambda y: k * y))(x), config)  # noqa: E731
    assert jax.jit(lambda x, k: step(x, k)[0])(1.0, 3.0) == -6
    assert capture(step)(1.0, 3.0)[0] == (-6, config)


def test_a_module_that_returns_a_closure_is_refused(library):
    net = Net(library, Spec(lambda m, x: m.fc(x)(), fc=Spec(lambda m, x: lambda: 2 * x)))
    step = warm(jax.grad(net), 1.0)
    net.on("full_backward_pre", lambda m, go: go, at="fc")
    with pytest.raises(HookError, match=blind("Backward")):
        step()

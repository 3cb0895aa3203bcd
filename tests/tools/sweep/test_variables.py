"""A sweep reads its variables afresh at each call, and compiles only when it must."""

import collections
import dataclasses

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jhooks
from tests.nets import Net, Spec, chain, mesh, plain, scale
from tests.small_hooks import Steering


def test_a_sweep_compiles_nothing_when_its_arguments_stop_being_the_models_arrays(compiles):
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    graphdef, state = nnx.split(model)
    forward = lambda state, x: nnx.merge(graphdef, state)(x)  # noqa: E731
    swept = jhooks.sweep(forward, model, jnp.add, at="layers.0", over=[1.0, 2.0])
    doubled, x = jax.tree.map(lambda w: 2 * w, state), jnp.ones(2)
    swept(state, x)
    compiles.clear()
    swept(doubled, x)
    assert compiles == []


GAIN = 1.0


class Config:
    k = 1


def test_a_sweep_reads_its_variables_afresh(library, compiles):
    net = Net(library, chain(a=scale(2.0), b=scale(3.0)))
    params, cache, k = (
        jax.tree.map(jnp.copy, net.params),
        {"a": jnp.float32(1), "b": jnp.float32([2])},
        1,
    )
    forward = jax.jit(lambda x: net.forward(params, x))
    edit = lambda out, _: k * cache[jhooks.current_path()].sum()  # noqa: E731
    sweep, x = jhooks.sweep(forward, net.model, edit, at="*"), jnp.float32(1)
    forward(x)
    assert plain(dict(sweep(x))) == {"a": 3, "b": 2}
    params = jax.tree.map(lambda w: 2 * w, params)
    cache = {"a": jnp.float32(5), "b": jnp.float32([7])}
    compiles.clear()
    assert plain(dict(sweep(x))) == {"a": 30, "b": 7}
    cache["b"] = jax.device_put(np.float32([8]))
    assert (plain(sweep(x)["b"]), compiles) == (8, [])
    k = 10
    assert plain(dict(sweep(x))) == {"a": 300, "b": 80}
    assert cache["b"] == 8 and params["a"]["w"] == 4


@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_a_sweep_reads_afresh_the_values_that_it_needs_while_tracing(library, array):
    net, mask = Net(library, scale(1.0)), array([True, False])
    sweep = jhooks.sweep(net, net.model, lambda out, _: out * int(np.asarray(mask).sum()), at="")
    assert sweep(jnp.float32(1))[""] == 1
    mask = array([True, True])
    assert sweep(jnp.float32(1))[""] == 2


@dataclasses.dataclass(slots=True)
class Slotted:
    k: float


class Scaled(nnx.Module):
    def __call__(self, x):
        return GAIN * x


def test_a_sweep_follows_each_way_of_holding_a_value(library, monkeypatch):
    net, slotted, given = Net(library, scale(1.0)), Slotted(1), Steering()
    counter, queue, mask = collections.Counter(k=1), collections.deque([1]), np.array([1, 0])
    helper = nnx.Sequential(Scaled())
    edit = lambda out, _: out * Config.k * slotted.k * counter["k"] * queue[0] * int(mask.sum())  # noqa: E731
    sweep = jhooks.sweep(lambda x, given: helper(net(given.alpha * x)), net.model, edit, at="")
    monkeypatch.setattr(Config, "k", 1)
    monkeypatch.setitem(globals(), "GAIN", 1)
    changes = [
        lambda: None,
        lambda: monkeypatch.setattr(Config, "k", 2),
        lambda: monkeypatch.setitem(globals(), "GAIN", 2),
        lambda: setattr(slotted, "k", 2),
        lambda: setattr(given, "alpha", 2),
        lambda: counter.update(k=1),
        lambda: queue.appendleft(2),
        lambda: mask.fill(1),
    ]
    for i, change in enumerate(changes):
        change()
        assert sweep(jnp.float32(1), given)[""] == 2**i


def test_a_sweep_sees_a_variable_of_a_function_that_only_the_model_holds(library):
    factor = 2.0
    net = Net(library, chain(a=scale(1.0), b=Spec(lambda m, x: factor * x)))
    sweep = jhooks.sweep(net.jitted, net.model, lambda out, _: out + 1, at="a")
    assert sweep(net.params, jnp.float32(1))["a"] == 4
    factor = 3.0
    assert sweep(net.params, jnp.float32(1))["a"] == 6


def test_a_sweep_leaves_the_users_variables_alone(library):
    net, factor, seen = Net(library, scale()), jnp.float32(2), []

    def fn(x):
        seen.append(factor)
        return factor * net(x)

    jhooks.sweep(fn, net.model, lambda out, _: out + 1, at="")(jnp.float32(1))
    assert seen and all(x is factor for x in seen)


def test_a_sweep_compiles_once_for_each_type_of_the_arrays_in_a_nested_jit(library, compiles):
    net = Net(library, scale(1.0))
    shift = jax.jit(lambda x: x + offsets.sum())
    stack = lambda x: jax.lax.scan(lambda x, _: (shift(net(x)), None), x, length=2)[0]  # noqa: E731
    sweep = jhooks.sweep(stack, net.model, lambda out, _: 2 * out, at="")
    counts = []
    for size, value in [(2, 1), (3, 1), (2, 5), (3, 5)]:
        offsets = jax.device_put(np.full(size, value, np.float32))
        compiles.clear()
        total = size * value
        assert plain(sweep(np.float32(1))[""]) == [2 + 2 * total, 2 + 3 * total]
        counts.append(len(compiles))
    assert counts == [1, 1, 0, 0]


def test_a_jitted_sweep_is_not_traced_again(library):
    net, traces = Net(library, scale()), []
    fn = lambda params, x: traces.append(1) or net.forward(params, x)  # noqa: E731
    sweep = jax.jit(jhooks.sweep(fn, net.model, lambda out, _: out + 1, at=""))
    assert sweep(net.params, 1.0)[""] == 4
    traces.clear()
    assert (sweep({"w": jnp.float32(5)}, 2.0)[""], traces) == (11, [])


def test_a_sweep_may_close_over_an_array_on_other_devices_than_its_arguments(library):
    net = Net(library, scale())
    gain = jax.device_put(jnp.float32(2), jax.devices()[0])
    x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh(), jax.P("d")))
    fn = lambda x: (gain * net(x)).sum()  # noqa: E731
    sweep = jhooks.sweep(fn, net.model, lambda out, _: out + 1, at="")
    assert sweep(x)[""] == jax.jit(sweep)(x)[""] == 4 * 2 * 4
    with jax.set_mesh(mesh()):
        assert sweep(np.ones(4, np.float32))[""] == 4 * 2 * 4


def test_numpy_keeps_its_own_arithmetic_and_what_is_not_read_costs_nothing(library, compiles):
    net, times, steering = Net(library, scale(1.0)), np.array([1.7e9, 1.7e9 + 30]), Steering()
    edit = lambda out, _: out * steering.alpha + (times[1] - times[0])  # noqa: E731
    sweep, x = jhooks.sweep(net, net.model, edit, at=""), jnp.float32(1)
    assert plain(sweep(x)[""]) == 31
    steering.unread += 1
    compiles.clear()
    assert (plain(sweep(x)[""]), compiles) == (31, [])


def test_a_sweep_sees_each_change_to_an_nnx_model_between_calls():
    class Model(nnx.Module):
        def __init__(self):
            self.w, self.k, self.more = nnx.Param(jnp.float32(1), gain=1), 1, (1,)

        def __call__(self, x):
            return x * self.w[...] * self.k * self.more[0] * self.w.gain

    model = Model()
    sweep = jhooks.sweep(model, model, lambda out, _: 1 * out, at="")
    changes = [
        lambda: None,
        lambda: model.w.set_value(jnp.float32(2)),
        lambda: setattr(model, "k", 2),
        lambda: model.w.set_metadata(gain=2),
        lambda: setattr(model, "more", nnx.data([jnp.float32(2)])),
        lambda: model.more.__setitem__(0, jnp.float32(4)),
    ]
    for i, change in enumerate(changes):
        change()
        assert sweep(jnp.float32(1))[""] == sweep(jnp.float32(1))[""] == 2**i


def test_a_sweep_leaves_a_models_refs_as_they_were():
    class Counter(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.float32(2), ref=True)
            self.total = nnx.Variable(jnp.float32(10), ref=True)

        def __call__(self, x):
            self.total[...] += x
            return self.w[...] * self.total[...]

    model = nnx.Sequential(Counter())
    ref = model.layers[0].total.get_raw_value()
    swept = jhooks.sweep(model, model, jnp.add, at="layers.0", over=[1.0, 2.0], value="input")
    assert plain(swept(1.0)["layers.0"]) == [24, 26]
    assert model.layers[0].total.get_raw_value() is ref
    assert ref[...] == 10

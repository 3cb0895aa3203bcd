"""What a change to a hook costs, and that it is never stale in silence."""

import collections
import dataclasses
import functools
import gc
import sys
import types

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jhooks
from tests.nets import Net, Spec, chain, close, mesh, plain, scale, warm
from tests.oracles.nested import X, transformed
from tests.small_hooks import Steering, times

GAIN = 1.0


@pytest.mark.parametrize("kind", ["forward", "full_backward_pre", "full_backward"])
@pytest.mark.parametrize(
    "name", ["jit", "remat", "scan", "vmap", "cond", "custom_vjp", "grad", "hvp"]
)
def test_a_new_value_in_a_ref_needs_no_trace(library, kind, name):
    net, traces, ref = Net(library, chain(a=scale(0.5))), [], jax.new_ref(jnp.float32(1))

    def loss(x):
        traces.append(1)
        return jnp.sin(transformed(name, net.forward, net.params, x)).sum()

    step = warm(jax.value_and_grad(loss), X)
    with net.on(kind, times(lambda: 3, kind), at="a"):
        want = step()
    before = step()
    with net.on(kind, times(lambda: ref[...], kind), at="a"):
        close(step(), before)
        ref[...] = jnp.float32(3)
        traces.clear()
        close(step(), want)
    assert traces == []


def test_a_ref_in_a_while_loop_under_capture(library):
    net, ref = Net(library, scale(1.0)), jax.new_ref(jnp.float32(2))
    loop = lambda x: jax.lax.while_loop(lambda x: x < 8, net, x)  # noqa: E731
    run = jax.jit(jhooks.capture(loop, net.model))
    with net.on("forward", times(lambda: ref[...])):
        assert run(1.0)[1]["output"][""] == 8
        ref[...] = jnp.float32(3)
        assert run(1.0)[1]["output"][""] == 9


def test_a_ref_in_shard_map_is_named_before_jax_refuses_it(library):
    net, ref = Net(library, scale()), jax.new_ref(jnp.float32(2))
    with net.on("forward", times(lambda: ref[...])):
        with pytest.raises(jhooks.HookWarning, match="ref.*shard_map"):
            transformed("shard_map", net.forward, net.params, X)


def test_a_program_that_comes_out_the_same_is_not_compiled_again(library, compiles):
    net, hook = Net(library, chain(a=scale())), times(lambda: 2)
    step, unrelated = warm(jax.grad(net), 1.0), warm(jnp.sort, X)

    def attempt(hook):
        compiles.clear()
        with net.on("forward", hook, at="a"):
            result = float(step())
            unrelated(), jnp.arctan(X)
        return result, len(compiles)

    assert attempt(hook)[0] == 6
    assert attempt(hook) == (6, 0)
    assert attempt(times(lambda: 5)) == (15, 1)
    jax.clear_caches()
    gc.collect()
    assert attempt(hook) == (6, 3)


@pytest.mark.filterwarnings("ignore:.*has been registered 10 times")
def test_a_reused_program_is_never_a_stale_one(library):
    net, devices, seen = Net(library, scale(1.0)), mesh(), []
    x = np.zeros(100_000, np.float32)

    def attempt(hook, **options):
        with net.on("forward", hook):
            kept.append(jax.jit(lambda x: net(x), **options))
            return kept[-1](given := jnp.array(x)), given

    kept = []  # Their programs stay in JAX's caches.
    for value in (1, 2):
        table = x.copy()
        table[54_321] = value
        assert attempt(lambda m, args, out, table=table: out + table)[0].sum() == value
    for spec in (jax.P(), jax.P("d")):
        sharding = jax.NamedSharding(devices, spec)
        result, _ = attempt(
            lambda m, args, out, s=sharding: jax.lax.with_sharding_constraint(out, s)
        )
        assert result.sharding.is_equivalent_to(sharding, 1)
    for donated in ((), (0,), ()):
        assert attempt(times(lambda: 2), donate_argnums=donated)[1].is_deleted() == bool(donated)
    for device in jax.devices()[:2]:
        with jax.default_device(device):
            assert attempt(times(lambda: 2))[0].devices() == {device}
    for value in (1, 2):
        attempt(lambda m, args, out, value=value: jax.debug.callback(lambda: seen.append(value)))
        jax.effects_barrier()
        fill = lambda _, value=value: x + value  # noqa: E731
        assert attempt(lambda m, args, out, f=fill: jax.pure_callback(f, out, out))[0][0] == value
    assert seen == [1, 2]


def test_the_programs_of_removed_hooks_warn_once_when_they_are_large(library, monkeypatch):
    jax.clear_caches()
    gc.collect()
    monkeypatch.setattr(sys.modules["jhooks._core.diagnostics"], "_BYTES_BEFORE_WARNING", 15_000)
    net = Net(library, scale())

    def attempt(k):
        with net.on("forward", times(lambda: k)):
            step()

    step = warm(lambda x: functools.reduce(lambda x, i: net(x) + i, range(100), x), 1.0)
    for _ in range(2):
        attempt(-1)
        with pytest.warns(jhooks.HookWarning, match=r"arguments.*jax.clear_caches\(\)") as caught:
            for k in range(8):
                attempt(k)
        assert len(caught) == 1
        jhooks.remove_all_hooks()
        jax.clear_caches()
        gc.collect()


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
def test_so_does_a_hook_that_counts_its_calls(library, kind):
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
def test_also_those_whose_values_it_needs_while_tracing(library, array):
    net, mask = Net(library, scale(1.0)), array([True, False])
    sweep = jhooks.sweep(net, net.model, lambda out, _: out * int(np.asarray(mask).sum()), at="")
    assert sweep(jnp.float32(1))[""] == 1
    mask = array([True, True])
    assert sweep(jnp.float32(1))[""] == 2


def test_so_does_find_nonfinite(library, compiles):
    net, batch = Net(library, chain(a=scale())), types.SimpleNamespace(x=jnp.ones(2))
    find = jhooks.find_nonfinite(lambda: net(batch.x))
    assert find() is None
    batch = types.SimpleNamespace(x=jnp.full(2, 3e38, jnp.float32))
    compiles.clear()
    assert (find().path, compiles) == ("a", [])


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


@pytest.mark.parametrize("tool", ["sweep", "find_nonfinite"])
def test_a_tool_leaves_the_users_variables_alone(library, tool):
    net, factor, seen = Net(library, scale()), jnp.float32(2), []

    def fn(x):
        seen.append(factor)
        return factor * net(x)

    edit = [lambda out, _: out + 1] if tool == "sweep" else []
    getattr(jhooks, tool)(fn, net.model, *edit, **({"at": ""} if edit else {}))(jnp.float32(1))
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


def test_a_host_hooks_exception_stops_a_sweep_in_batches(library):
    net, errors = Net(library, scale()), [ValueError("the log is full")]

    def fail_once(module, args, out):
        if errors:
            raise errors.pop()

    sweep = jhooks.sweep(net, net.model, lambda out, k: out + k, at="", over=range(6), batch_size=2)
    with (
        pytest.raises(ValueError, match="the log is full"),
        net.on("forward", fail_once, host=True),
    ):
        sweep(jnp.float32(1))


def test_jaxs_cache_of_executables_can_be_cleared_while_a_hook_lives(library):
    net = Net(library, scale())
    forward = warm(lambda x: net(x), 1.0)
    with net.on("forward", times(lambda: 2)):
        jax.extend.backend.clear_in_memory_compilation_cache()
        assert forward() == 6


class Tracker:
    """Holds the forward pass's tracers, though its backward hook does not use them."""

    def __init__(self):
        self.outputs, self.grads, self.calls = [], [], 0

    def forward(self, module, args, out):
        self.outputs.append(out)

    def backward(self, module, grad_output):
        self.calls += 1
        self.grads.append(grad_output[0])


def test_a_backward_hook_that_holds_tracers_changes_its_variables_once(library):
    net, tracker, total = Net(library, scale()), Tracker(), 0

    def step(x):
        def add(module, grad_output):
            nonlocal total
            total += len(tracker.outputs) * grad_output[0]

        net.on("forward", tracker.forward, host=False)
        net.on("full_backward_pre", tracker.backward, host=False)
        net.on("full_backward_pre", add, host=False)
        return jax.grad(lambda x: net(x) ** 2)(x), tracker.grads, total

    assert plain(jax.jit(step)(1.0)) == (18, [6], 6)
    assert tracker.calls == 1


def test_a_backward_hook_that_uses_tracers_runs_once_on_the_users_own_objects(library):
    net = Net(library, chain(a=scale(2.0), b=scale(3.0)))
    saved, gains = collections.namedtuple("Saved", "outputs")([]), iter([10, 100, 7, 7])

    def step(x):
        net.on("forward", lambda m, args, out: saved.outputs.append(out), at="*", host=False)
        weigh = lambda m, go: (go[0] * saved.outputs.pop() * next(gains),)  # noqa: E731
        net.on("full_backward_pre", weigh, at="*")
        return jax.grad(net)(x)

    assert jax.jit(step)(1.0) == (2 * 2 * 10) * (3 * 6 * 100)


def test_a_tool_may_close_over_an_array_on_other_devices_than_its_arguments(library):
    net = Net(library, scale())
    gain = jax.device_put(jnp.float32(2), jax.devices()[0])
    x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh(), jax.P("d")))
    fn = lambda x: (gain * net(x)).sum()  # noqa: E731
    sweep = jhooks.sweep(fn, net.model, lambda out, _: out + 1, at="")
    assert sweep(x)[""] == jax.jit(sweep)(x)[""] == 4 * 2 * 4
    assert jhooks.find_nonfinite(fn, net.model)(x) is None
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

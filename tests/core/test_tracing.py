"""However a tool traces a function, the user's objects never hold a tracer."""

import concurrent.futures
import contextlib
import functools
import threading

import flax
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jhooks
from tests.nets import ONE, plain


class Counting(nnx.Module):
    """It changes itself in each way: a variable, an array, a list, and a new attribute."""

    def __init__(self):
        self.w = nnx.Param(jnp.float32(2))
        self.total = nnx.Variable(jnp.float32(0))
        self.last = jnp.float32(0)
        self.recent = nnx.data([jnp.float32(0)])

    def __call__(self, x, meanwhile=lambda: None):
        self.total[...] += x
        self.last = 3 * x
        self.recent[0] = 4 * x
        self.first = nnx.Variable(5 * x)
        meanwhile()
        return self.w[...] * x


UNTOUCHED = {"last": 0, "recent": {0: 0}, "total": 0, "w": 2}
CALLED = {"first": 5, "last": 3, "recent": {0: 4}, "total": 1, "w": 2}


def contents(model):
    state = nnx.to_pure_dict(nnx.state(model))
    assert not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(state))
    return plain(state)


def under_remat(fn, model):
    def run(*args):
        with jhooks.remat(model):
            return jhooks.capture(fn, model)(*args)

    return run


def tool(name, make, changes_model):
    marks = pytest.mark.needs(name) if name in ("eager", "sweep") else ()
    return pytest.param(make, CALLED if changes_model else UNTOUCHED, id=name, marks=marks)


EACH_TOOL = pytest.mark.parametrize(
    ("make", "afterwards"),
    [
        tool("capture", lambda fn, model: jhooks.capture(fn, model), True),
        tool("remat", under_remat, True),
        tool("eager", lambda fn, model: jhooks.eager(fn, model), True),
        tool("summary", lambda fn, model: jhooks.summary(fn, model), False),
        tool("find_nonfinite", lambda fn, model: jhooks.find_nonfinite(fn, model), False),
        tool("sweep", lambda fn, m: jhooks.sweep(fn, m, lambda out, _: -out, at=""), False),
    ],
)


def on_another_thread(fn):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result(timeout=60)


@pytest.mark.all_cases
@EACH_TOOL
@pytest.mark.parametrize("route", ["closure", "argument", "nnx.jit"])
def test_another_thread_sees_the_model_as_it_was(make, afterwards, route):
    model, seen = Counting(), []

    def look():
        seen.append(on_another_thread(lambda: contents(model)))

    def fn(given, x):
        if route == "nnx.jit":  # This refills the model with the attributes of its copy.
            y = nnx.jit(lambda model, x: model(x))(given, x)
            look()
            return y
        return (model if route == "closure" else given)(x, look)

    make(fn, model)(None if route == "closure" else model, jnp.float32(1))
    assert seen and all(state == UNTOUCHED for state in seen)
    assert contents(model) == afterwards
    assert model(ONE) == 2  # It belongs to no trace.


@pytest.mark.all_cases
@EACH_TOOL
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_the_model_whole(make, afterwards, error):
    model = Counting()

    def fail():
        del model.w
        raise error

    with pytest.raises(error):
        make(lambda x: model(x, fail), model)(jnp.float32(1))
    assert contents(model) == UNTOUCHED
    assert model(ONE) == 2


@pytest.mark.all_cases
@EACH_TOOL
def test_two_threads_trace_one_model_at_once(make, afterwards):
    model, barrier = Counting(), threading.Barrier(2)

    def run():
        waits = [barrier]  # A tool may trace several times.
        meet = lambda: waits and waits.pop().wait(60)  # noqa: E731
        make(lambda x: model(x, meet), model)(jnp.float32(1))

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(run), pool.submit(run)]:
            future.result(timeout=120)
    assert contents(model) == afterwards  # Each has started from the model as it was.


class Untyped(nnx.Module, pytree=False):
    def __init__(self, kept, log):
        self.kept, self.log = kept, log

    def __call__(self, x, meanwhile):
        self.kept["x"] = 2 * x
        self.log.append(3 * x)
        meanwhile()
        return x


@pytest.mark.all_cases
@EACH_TOOL
def test_a_container_that_others_hold_too_gets_no_tracer_and_loses_no_item(make, afterwards):
    kept, log = {}, []

    def meanwhile():
        assert not kept and set(log) <= {-1}
        log.append(-1)

    model = Untyped(kept, log)
    make(lambda x: model(x, meanwhile), model)(jnp.float32(1))
    assert model.kept is kept and model.log is log and log.pop() == -1
    own = plain((kept, [x for x in log if x != -1]))
    assert own == (({"x": 2}, [3]) if afterwards is CALLED else ({}, []))


def test_a_cached_property_keeps_its_value():
    class Cached(nnx.Module):
        @functools.cached_property
        def table(self):
            return jnp.arange(2.0) + 1

        def __call__(self, x):
            return self.table * x

    model = Cached()
    jhooks.capture(model)(ONE)
    assert plain(model(2.0)) == [2, 4]


def test_a_change_by_another_thread_outlasts_a_trace_that_only_reads():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))

    def fn(x):
        on_another_thread(lambda: model.bias.set_value(jnp.full(1, 7.0)))
        return model(x)

    assert jhooks.capture(fn, model)(jnp.zeros(1))[0] == 0
    assert model.bias[...] == 7


@pytest.mark.needs("eager")
def test_a_trace_that_adds_to_its_model_serves_the_next_model_too():
    traces = []
    run = jhooks.eager(lambda model, x: (traces.append(None), model(x), model.first)[2])
    first, second = Counting(), Counting()
    assert run(first, ONE) is first.first
    assert run(second, 2 * ONE) is second.first
    assert (first.first[...], second.first[...], len(traces)) == (5, 10, 1)
    second.first[...] += 1


def test_a_function_may_delete_an_attribute_and_keep_the_order_of_a_dict():
    model = Counting()
    model.parts = nnx.data({"z": jnp.float32(1), "a": jnp.float32(2)})

    def fn(x):
        del model.last
        assert not hasattr(model, "last")
        return nnx.Sequential()(x), list(model.parts)

    assert jhooks.capture(fn)(ONE)[0] == (1, ["z", "a"])
    assert not hasattr(model, "last")
    assert "last" not in nnx.state(model)


@pytest.mark.needs("sweep")
@pytest.mark.parametrize("option", ["ref", "hijax"])
def test_a_tool_that_only_looks_leaves_a_variable_that_the_program_writes(option):
    with nnx.var_defaults(**{option: True}):
        model = nnx.BatchNorm(1, momentum=0.0, use_running_average=True, rngs=nnx.Rngs(0))
    x = jnp.array([[1.0], [3.0]])

    def look(**options):
        assert jhooks.find_nonfinite(model, model)(x, **options) is None
        jhooks.sweep(model, model, lambda out, _: -out, at="")(x, **options)

    look()
    with contextlib.suppress(flax.errors.ImmutableVariableError):  # Newer Flax, with hijax.
        look(use_running_average=False)
    assert model.mean[...] == 0


@pytest.mark.parametrize(
    "make",
    [
        jhooks.capture,
        jhooks.summary,
        jhooks.profile,
        jhooks.find_nonfinite,
        jhooks.eager,
        functools.partial(jhooks.sweep, edit=lambda out, _: -out, at="a"),
    ],
    ids=["capture", "summary", "profile", "find_nonfinite", "eager", "sweep"],
)
def test_every_tool_refuses_what_cannot_be_traced(net, make):
    compiled = net.jitted.lower(net.params, ONE).compile()
    with pytest.raises(jhooks.HookError, match="Pass the jitted function"):
        make(compiled, net.model)
    with pytest.raises(jhooks.HookError, match="function to run first"):
        make(1, net.model)

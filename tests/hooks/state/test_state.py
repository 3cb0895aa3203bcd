"""Hooks with state: their signatures, their handles, and the mistakes that they refuse."""

import gc
import itertools
import sys
import threading
import typing

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jhooks
from tests.nets import ONE, Net, Spec, chain, close, plain, scale, warm
from tests.small_hooks import add_up, count


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize(
    ("kind", "each_step"),
    [
        ("forward_pre", {"": 1, "a": 1, "b": 2}),
        ("forward", {"": 6, "a": 2, "b": 6}),
        ("full_backward_pre", {"": 1, "a": 3, "b": 1}),
        ("full_backward", {"": 1, "a": 3, "b": 1}),
    ],
)
def test_each_path_has_its_own_state(net, kind, each_step, is_global):
    step = warm(jax.grad(net), ONE)
    if is_global:
        handle = getattr(jhooks, f"register_module_{kind}_hook")(add_up, state=0.0)
    else:
        handle = net.on(kind, add_up, at="**", state=0.0)
    assert handle.state == {}
    assert [step(), step(), jax.grad(net)(ONE)] == [6, 6, 6]
    assert plain(handle.state) == {path: 3 * value for path, value in each_step.items()}


@pytest.mark.parametrize("is_jitted", [True, False])
def test_a_result_uses_the_state_from_before_its_call(library, is_jitted):
    net = Net(library, Spec(lambda m, x: m.a(m.a(x)), a=scale(2.0)))
    run = warm(net, ONE) if is_jitted else lambda: net(ONE)
    handle = net.on("forward", lambda m, args, out, last: (out + last, out), at="a", state=0.0)
    assert run() == 2 * 2 + 2
    assert run() == 2 * (2 + 4) + 2
    assert handle.state == {"a": 12}


def test_the_state_comes_after_the_keywords(library):
    net = Net(library, Spec(lambda m, x, by: m.p("w") * x * by, w=2.0))
    step = warm(lambda x: net(x, by=5 * x), ONE)

    def before(module, args, kwargs, last):
        return (args, {"by": kwargs["by"] + last}), kwargs["by"]

    first = net.on("forward_pre", before, with_kwargs=True, state=0.0)
    second = net.on(
        "forward", lambda m, a, kw, out, _: (None, kw["by"]), with_kwargs=True, state=0.0
    )
    assert [step(), step()] == [10, 20]
    assert [first.state, second.state] == [{"": 5}, {"": 10}]


def test_points_have_state_for_values_and_gradients():
    step = warm(jax.grad(lambda x: jhooks.point(2 * x, "h") ** 2), ONE)
    values = jhooks.register_value_hook("h", add_up, state=0.0)
    grads = jhooks.register_hook("h", lambda g, total: (g + total, total + g), state=0.0)
    assert [step(), step()] == [8, 16]
    assert [values.state, grads.state] == [{"h": 4}, {"h": 8}]


def test_a_parameters_gradient_has_state(net):
    tx = jhooks.hooked_optimizer(optax.sgd(1.0))
    grads = jax.grad(net.forward)(net.params, ONE)
    step = warm(tx.update, grads, tx.init(net.params))

    def momentum(g, old):
        return g + old / 2, g + old / 2

    handle = jhooks.register_param_grad_hook(tx, momentum, state=jnp.zeros_like)
    step()
    assert plain(step()[0]) == {"a": {"w": -4.5}, "b": {"w": -3}}
    assert handle.state == {"a.w": 4.5, "b.w": 3}


def test_a_function_call_has_state(library):
    net = Net(library, chain(a=Spec(lambda m, x: jax.nn.relu(m.p("w") * x), w=2.0)))
    step = warm(net, ONE)
    handle = net.on("forward", add_up, at="a:relu", state=0.0)
    step(), step()
    assert handle.state == {"a:relu": 4}


def test_a_function_makes_the_state_from_shapes(library):
    net = Net(library, chain(a=scale(2.0), b=Spec(lambda m, x: x[:, :1])))
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    step = warm(net, x)

    def start(module, args, out):
        return {"sum": jnp.ones(out.shape[-1]), "calls": 0}

    def hook(module, args, out, state):
        state["sum"] += out.sum(0)
        state["calls"] += 1
        return None, state

    handle = net.on("forward", hook, at="*", state=start)
    step(), net(x[:1])
    assert plain(handle.state) == {
        "a": {"sum": [13, 19, 25], "calls": 2},
        "b": {"sum": [13], "calls": 2},
    }


def test_a_state_may_hold_a_random_key(net):
    step = warm(net, ONE)

    def noise(module, args, out, key):
        key, subkey = jax.random.split(key)
        return out + jax.random.normal(subkey), key

    handle = net.on("forward", noise, state=jax.random.key(0))
    key = jax.random.key(0)
    for run in (step, lambda: net(ONE), step):
        want, key = noise(None, (), 6.0, key)
        close(run(), want)
        handle.state = handle.state
    assert handle.state[""] == key


def test_a_state_may_be_any_pytree(net):
    step = warm(net, ONE)

    def hook(module, args, out, state):
        state["a.b"].update(values=out)
        return None, state

    handle = net.on("forward", hook, state={"a.b": nnx.metrics.Average(), "a": {"b": 2.0}})
    step()
    handle.state = handle.state
    net(2 * ONE)
    assert (handle.state[""]["a.b"].compute(), handle.state[""]["a"]) == (9, {"b": 2})


def test_no_gradient_flows_through_the_state(library):
    net = Net(library, Spec(lambda m, x: m.a(x) + m.a(x), a=scale(2.0)))
    step = warm(jax.grad(net), ONE)

    def hook(module, args, out, last):
        # JAX can differentiate neither a callback nor the square root of zero.
        copy = jax.pure_callback(lambda x: x, jax.typeof(out), out)
        return out * last, copy + jnp.sqrt(out - out)

    net.on("forward", hook, at="a", state=1.0)
    assert step() == 2 * 1 + 2 * 2


def test_the_hooks_python_and_its_effects_run_once(net):
    traces, printed = [], []

    def hook(module, args, out, total):
        traces.append(None)
        jax.experimental.io_callback(printed.append, None, jnp.int32(7))
        return None, total + out

    step = warm(net, ONE)
    handle = net.on("forward", hook, state=0.0)
    step(), step()
    assert handle.state == {"": 12}
    jax.effects_barrier()
    assert (len(traces), printed) == (1, [7, 7])


def test_a_backward_hook_may_use_what_a_forward_hook_has_kept(net):
    step = warm(jax.grad(net), ONE)
    inputs = {}

    def keep(module, args):
        inputs[jhooks.current_path()] = args[0]

    def weight_gradient(module, grad_output, total):
        return None, total + inputs[jhooks.current_path()] * grad_output[0]

    net.on("forward_pre", keep, at="*", host=False)
    handle = net.on("full_backward_pre", weight_gradient, at="*", state=0.0)
    step(), step()
    assert handle.state == {"a": 6, "b": 4}


# The handle


def test_assigning_and_resetting_trace_and_compile_nothing(net, compiles):
    traces = []
    step = warm(lambda x: traces.append(None) or net(x), ONE)
    handle = net.on("forward", add_up, at="*", state=1.0)
    step()
    counts = len(traces), len(compiles)
    handle.state = {"a": np.float32(10), "b": np.float32(20)}
    step()
    assert plain(handle.state) == {"a": 12, "b": 26}
    handle.reset()
    step()
    assert plain(handle.state) == {"a": 3, "b": 7}
    assert (len(traces), len(compiles)) == counts


def test_a_path_that_an_assignment_lacks_starts_afresh(net):
    step = warm(net, ONE)
    handle = net.on("forward", add_up, at="*", state=0.0)
    handle.state = {"a": 10}
    assert handle.state == {"a": 10}
    step()
    assert handle.state == {"a": 12, "b": 6}
    handle.state = {"b": 1.0}
    assert handle.state == {"a": 0, "b": 1}


def test_the_state_outlasts_disabling_and_removal(net):
    step = warm(net, ONE)
    with net.on("forward", count, state=0) as handle:
        step()
        handle.disable()
        step()
        handle.enable()
        step()
    step()
    assert handle.state == {"": 2}


def test_the_user_may_donate_what_was_given_read_or_seen(net):
    spend = jax.jit(lambda x: x + 1, donate_argnums=0)
    initial, assigned, x = jnp.zeros(()), jnp.ones(()), jnp.full((), 5.0)
    handle = net.on("forward_pre", lambda m, args, last: (None, args[0]), state=initial)
    spend(initial)
    net(x)
    spend(x)
    spend(handle.state[""])
    assert handle.state == {"": 5}
    handle.state = {"": assigned}
    spend(assigned)
    assert handle.state == {"": 1}
    handle.reset()
    assert handle.state == {"": 0}


def test_a_step_keeps_its_donation_and_its_own_refs(net):
    closed_over, given = jax.new_ref(0.0), jax.new_ref(0.0)

    def step(x, ref):
        closed_over[...] += 1
        ref[...] += net(x)
        return net(x)

    step = jax.jit(step, donate_argnums=0)
    step(jnp.ones(()), given)
    handle = net.on("forward", add_up, at="*", state=0.0)
    x = jnp.ones(())
    assert step(x, given) == 6
    assert x.is_deleted()
    assert [closed_over[...], given[...], handle.state] == [2, 12, {"a": 4, "b": 12}]


def test_a_step_compiled_ahead_of_time_updates_the_state(net):
    with net.on("forward", count, state=0) as handle:
        compiled = jax.jit(net).lower(ONE).compile()
        assert [compiled(ONE), compiled(ONE)] == [6, 6]
    with pytest.warns(jhooks.HookWarning, match="count .* is still part of this one"):
        compiled(ONE)
    assert handle.state == {"": 3}
    del handle
    gc.collect()
    with pytest.raises(jhooks.HookError, match="Keep the handle"):
        compiled(ONE)


def test_the_arrays_go_with_the_handle_of_a_removed_hook(net):
    def held():
        gc.collect()
        return sum(x.shape == (123, 7) for x in jax.live_arrays())

    step = warm(net, ONE)
    with net.on("forward", count, state=lambda *_: jnp.zeros((123, 7))) as handle:
        step()
    assert held()
    del handle
    assert not held()


def test_a_program_with_state_calls_no_host_and_is_not_exported(net):
    net.on("forward", count, state=0)
    assert "callback" not in jax.jit(net).lower(ONE).as_text()
    with pytest.raises(jhooks.HookError, match="exported function"):
        jax.export.export(jax.jit(net))(ONE)


def test_no_update_is_lost_between_threads(net):
    step = warm(net, ONE)
    handle = net.on("forward", count, state=0)
    step()
    threads = [threading.Thread(target=lambda: [step() for _ in range(200)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        assert handle.state[""] > 0
    assert handle.state == {"": 601}


@pytest.mark.parametrize("size", [1, 600])  # JAX runs a large step after its call has returned.
def test_a_step_that_fails_leaves_the_state_from_before(net, size):
    def check(x):
        if x < 0:
            raise ValueError("Negative.")
        return x

    @jax.jit
    def step(x):
        return net(x)

    @jax.jit
    def prepare(x):
        square = jnp.full((size, size), x)
        return jax.pure_callback(check, jax.typeof(x), (square @ jnp.eye(size))[0, 0])

    step(ONE)
    handle = net.on("forward", add_up, state=0.0)
    step(ONE)
    with pytest.raises(Exception, match="Negative"):
        jax.jit(lambda x: step(prepare(x)))(-ONE).block_until_ready()
    assert handle.state == {"": 6}
    with pytest.raises(Exception, match="Negative"):
        step(prepare(-ONE)).block_until_ready()
    assert step(ONE) == 6
    assert handle.state == {"": 12}
    # JAX would raise the error again from the tokens of the failed steps.
    sys.modules["jax._src.dispatch"].runtime_tokens.clear()


def test_an_interrupted_step_leaves_every_state_from_before_or_after(net):
    step = warm(net, ONE)
    handle = net.on("forward", count, at="**", state=0)
    step()
    for when in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, arg, when=when, lines=lines):
            if not frame.f_code.co_filename.endswith(("state_passing.py", "cells.py")):
                return None
            if event == "line" and next(lines) == when:
                raise KeyboardInterrupt
            return interrupt

        before = handle.state[""]
        sys.settrace(interrupt)
        try:
            step()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert {int(n - before) for n in handle.state.values()} in ({0}, {1})
    assert when > 20


class Moments(typing.NamedTuple):
    mean: jax.Array
    calls: jax.Array
    extremes: tuple


def test_a_run_resumed_from_orbax_gives_the_numbers_of_an_unbroken_one(net, optional, tmp_path):
    ocp = optional("orbax.checkpoint")

    def centre(module, args, out, old):
        extremes = jnp.minimum(old.extremes[0], out), jnp.maximum(old.extremes[1], out)
        return out - old.mean, Moments(0.5 * old.mean + 0.1 * out, old.calls + 1, extremes)

    @jax.jit
    def step(params, x):
        grads = jax.grad(lambda p: net.forward(p, x) ** 2)(params)
        return jax.tree.map(lambda w, g: w - g / 1000, params, grads)

    def train(params, data, saved=None):
        with net.on("forward", centre, at="**", state=Moments(0.0, 0, (9.0, 0.0))) as handle:
            if saved:
                handle.state = saved
            for x in data:
                params = step(params, x)
        return {"params": params, "hook": handle.state}

    data = np.float32([1, 2, -1, 0.5])
    step(net.params, ONE)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", train(net.params, data[:2]))
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "run")
    resumed = train(saved["params"], data[2:], saved["hook"])
    assert plain(resumed) == plain(train(net.params, data))
    assert resumed["hook"]["a"].calls == 4


# Mistakes


@pytest.mark.all_cases
@pytest.mark.parametrize("is_jitted", [True, False])
@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (lambda m, a, out, s: s + out, r"must return a pair.*float32\[\].*\(None, new_state\)"),
        (lambda m, a, out, s: None, "must return a pair"),
        (
            lambda m, a, out, s: (None, s + jnp.ones(2)),
            r"float32\[2\], but its state is float32\[\]",
        ),
        (lambda m, a, out, s: (None, out > s), r"bool\[\], but its state is float32\[\]"),
        (lambda m, a, out, s: (None, [s]), r"\[float32\[\]\], but"),
        (lambda m, a, out, s: (out, None), "new state None, but"),
    ],
)
def test_a_wrong_return_is_refused(net, hook, message, is_jitted):
    run = warm(net, ONE) if is_jitted else lambda: net(ONE)
    handle = net.on("forward", hook, at="a", state=0.0)
    with pytest.raises(jhooks.HookError, match=f"Forward hook <lambda> .* on 'a' .*{message}"):
        run()
    assert handle.state in ({}, {"a": 0})


def test_an_integer_state_is_not_given_a_fraction(net):
    net.on("forward", lambda m, args, out, s: (None, s + 0.5), state=0)
    with pytest.raises(jhooks.HookError, match=r"its state is int32\[\]"):
        net.jitted(net.params, ONE)


@pytest.mark.parametrize("is_jitted", [True, False])
@pytest.mark.parametrize(
    "start",
    [
        lambda m, args, out: out,
        lambda m, args, out: 0 * args[0],
        lambda m, args, out: float(out),
        lambda m, args, out: 1.0 if out > 0 else 0.0,
        lambda m, args, out: np.asarray(out),
        lambda m, args, out: jax.random.normal(jhooks.site_key(jax.random.key(0))),
    ],
)
def test_a_state_function_that_reads_values_is_refused(net, start, is_jitted):
    run = warm(net, ONE) if is_jitted else lambda: net(ONE)
    net.on("forward", add_up, at="a", state=start)
    with pytest.raises(jhooks.HookError, match="add_up .* on 'a' .*only shapes and dtypes"):
        run()


def test_a_state_whose_shape_follows_the_batch_is_refused(net):
    handle = net.on("forward", count, state=lambda m, args, out: jnp.zeros_like(out))
    net.jitted(net.params, np.ones(2))
    with pytest.raises(jhooks.HookError, match=r"float32\[2\], but .*float32\[3\].*batch axis"):
        net.jitted(net.params, np.ones(3))
    assert plain(handle.state) == {"": [1, 1]}


@pytest.mark.parametrize(
    ("hook", "options", "message"),
    [
        (count, {"state": 0, "host": True}, "both `state`.* and host=True"),
        (count, {"state": {"name": "a"}}, "holds a str"),
        (count, {"state": lambda: 0}, r"`state` function .*\(module, args, output\)"),
        (lambda m, args, out: None, {"state": 0}, r"\(module, args, output, state\)"),
        (lambda m, args, out, s: None, {}, "an initial `state`"),
    ],
)
def test_a_wrong_registration_is_refused(net, hook, options, message):
    with pytest.raises(jhooks.HookError, match=message):
        net.on("forward", hook, **options)
    assert not jhooks.list_hooks()


@pytest.mark.parametrize(
    ("assigned", "message"),
    [
        ({"a": 5.0, "b": np.ones(2)}, r"float32\[2\] for 'b', but has float32\[\]"),
        ({"a": 5.0, "b": np.int32(1)}, r"int32\[\] for 'b'"),
        ({"a": 5.0, "b": {"x": 1.0}}, "for 'b'"),
        ({"a": 5.0, "c": "text"}, "only arrays and numbers"),
        (5.0, "a dict from path to state"),
    ],
)
def test_a_wrong_assignment_is_refused_and_changes_nothing(net, assigned, message):
    step = warm(net, ONE)
    handle = net.on("forward", add_up, at="*", state=0.0)
    step()
    with pytest.raises(jhooks.HookError, match=f"add_up .*{message}"):
        handle.state = assigned
    assert handle.state == {"a": 2, "b": 6}


def test_a_wrong_shape_that_only_the_call_can_tell_is_refused_there(net):
    step = warm(net, ONE)
    handle = net.on("forward", add_up, at="a", state=0.0)
    handle.state = {"a": jnp.ones(3)}  # It would suit a scan over three layers.
    with pytest.raises(jhooks.HookError, match=r"float32\[3\] for 'a', but has float32\[\]"):
        step()
    assert plain(handle.state) == {"a": [1, 1, 1]}
    handle.state = {"a": 1.0}
    step()
    assert handle.state == {"a": 3}


def test_an_assigned_path_that_is_never_met_warns(net):
    handle = net.on("forward", add_up, at="*", state=0.0)
    handle.state = {"aa": 1.0}
    net.jitted(net.params, ONE)
    with pytest.warns(jhooks.HookWarning, match=r"never ran at \['aa'\].*closest paths are 'a'"):
        handle.remove()
    assert handle.state == {"a": 2, "b": 6, "aa": 1}


def test_state_is_for_use_between_steps(net):
    with pytest.raises(jhooks.HookError, match="Register it outside"):
        jax.jit(lambda: net.on("forward", count, state=0))()
    handle = net.on("forward", count, state=0)
    for use in (lambda: handle.state, handle.reset):
        with pytest.raises(jhooks.HookError, match="only between steps"):
            jax.jit(use)()


def test_a_hook_without_state_says_so(net):
    handle = net.on("forward", lambda m, args, out: out)
    assert not hasattr(handle, "state")
    with pytest.raises(jhooks.HookError, match="has no state"):
        handle.reset()


def test_an_effect_that_would_run_twice_is_refused(net):
    def hook(module, args, out, n):
        return None, jax.lax.cond(n > 0, lambda: jax.debug.print("") or n, lambda: n + 1)

    net.on("forward", hook, state=0)
    with pytest.raises(jhooks.HookError, match="Move the effect out"):
        net.jitted(net.params, ONE)

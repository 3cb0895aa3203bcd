"""State in a real run: with keys, checkpoints, several devices and a queue of steps."""

import io

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jhooks
from tests.nets import (
    ONE,
    WITH_AND_WITHOUT_JIT,
    Net,
    Spec,
    chain,
    close,
    for_tabulate,
    mesh,
    plain,
    scale,
    warm,
)
from tests.small_hooks import add_up, count

KEY = jax.random.key(0)


def add_noise(module, args, out, key):
    key, subkey = jax.random.split(key)
    return out + jax.random.normal(subkey), key


@pytest.mark.parametrize("checks_reuse", [False, True])
@WITH_AND_WITHOUT_JIT
def test_a_key_gives_new_noise_at_each_step(net, transform, checks_reuse):
    key, want = KEY, []
    for _ in range(6):
        key, subkey = jax.random.split(key)
        want.append(6 + jax.random.normal(subkey))
    with jax.debug_key_reuse(checks_reuse):
        step = transform(lambda x: net(x))
        step(ONE)
        handle = net.on("forward", add_noise, state=jax.random.key(0))
        close([step(ONE) for _ in range(6)], want)
        np.testing.assert_array_equal(*map(jax.random.key_data, [handle.state[""], key]))
        handle.reset()
        close(step(ONE), want[0])


def by_flax(state, template, folder):
    saved = flax.serialization.to_bytes({"hooks": state})
    return flax.serialization.from_bytes({"hooks": template()}, saved)["hooks"]


def by_orbax(state, template, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", {"hooks": state})
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "saved", {"hooks": template()})["hooks"]


@pytest.mark.parametrize("through", [by_flax, by_orbax])
def test_a_resume_into_the_template_works_once_the_step_is_lowered(net, through, tmp_path):
    step = jax.jit(lambda x: net(x))
    initial = jnp.zeros((), jnp.bfloat16), 0.0

    def hook(module, args, out, state):
        return None, (state[0] + 1, state[1] + out)

    with net.on("forward", hook, at=["a", "b"], state=initial) as first:
        step(ONE)
    with net.on("forward", hook, at=["a", "b"], state=initial) as resumed:
        with pytest.raises(
            jhooks.HookError, match="no step that reaches the hook has been lowered"
        ):
            through(first.state, lambda: resumed.state, tmp_path / "early")
        step.lower(ONE)
        resumed.state = through(first.state, lambda: resumed.state, tmp_path)
        step(ONE)
    assert plain(resumed.state) == {"a": (2, 4), "b": (2, 12)}


def test_the_bytes_that_numpy_makes_of_bfloat16_are_refused(net):
    handle, file = net.on("forward", count, state=jnp.zeros((), jnp.bfloat16)), io.BytesIO()
    net(ONE)
    np.savez(file, **handle.state)
    file.seek(0)
    with pytest.raises(jhooks.HookError, match="raw bytes.*view"):
        handle.state = np.load(file)
    assert handle.state == {"": 1}


@pytest.mark.parametrize("initial", [0.0, lambda *_: 0.0])
@WITH_AND_WITHOUT_JIT
def test_a_python_number_takes_a_narrower_value(net, transform, initial):
    step = transform(lambda x: net(x))
    step(ONE)
    latest = lambda m, args, out, _: (None, jnp.bfloat16(out))  # noqa: E731
    with net.on("forward", latest, state=initial) as handle:
        step(ONE), step(2 * ONE)
    assert handle.state == {"": 12} and handle.state[""].dtype == jnp.float32
    with pytest.raises(jhooks.HookError, match="returned the new state bfloat16"):
        with net.on("forward", latest, state=jnp.zeros(())):
            step(ONE)


def over_devices(form, fn):
    if form == "pmap":
        return jax.pmap(fn, "d", devices=list(mesh().devices))
    specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d"), "check_vma": form != "unchecked"}
    return jax.jit(jax.shard_map(fn, mesh=mesh(), **specs))


FORMS = pytest.mark.parametrize("form", ["shard_map", "unchecked", "pmap"])
AGREEING = {
    "before": lambda top, x: jnp.maximum(top, jax.lax.pmax(abs(x).max(), "d")),
    "after": lambda top, x: jax.lax.pmax(jnp.maximum(top, abs(x).max()), "d"),
}


@FORMS
@pytest.mark.parametrize("when", AGREEING)
def test_a_state_that_all_devices_agree_on_has_a_row_for_each_layer(library, form, when):
    net, weights = Net(library, scale()), jnp.array([2.0, 3.0])

    def loss(x):
        return jax.lax.scan(lambda x, w: (net.forward({"w": w}, x), None), x, weights)[0].sum()

    step = over_devices(form, jax.grad(lambda x: loss(x) ** 2))
    x = np.arange(mesh().size, dtype=np.float32)
    want = step(x)

    def hook(*values):
        *_, value, top = values
        return None, AGREEING[when](top, jax.tree.leaves(value)[0])

    forward = net.on("forward", hook, state=0.0)
    backward = net.on("full_backward_pre", hook, state=0.0)
    close(step(x), want)
    step(x / 2)
    close(forward.state[""], x[-1] * np.array([2, 6]))
    close(backward.state[""], x[-1] * np.array([36, 12]))


@FORMS
@pytest.mark.parametrize("how", ["value", "index", "branch", "loop"])
def test_a_state_that_may_differ_between_devices_is_refused(net, form, how):
    def by_index(module, args, out, total):
        return None, total + jax.lax.axis_index("d")

    fn, hook = {
        "value": (net, add_up),
        "index": (net, by_index),
        "branch": (lambda x: jax.lax.cond(x.sum() > 1, net, jnp.sin, x), count),
        "loop": (lambda x: jax.lax.while_loop(lambda x: x.sum() < 9, net, x + 1), count),
    }[how]
    step = over_devices(form, lambda x: fn(x))
    x = np.arange(mesh().size, dtype=np.float32)
    step(x)
    net.on("forward", hook, state=0.0)
    with pytest.raises(jhooks.HookError, match=r"may differ along \['d'\].*pmax"):
        step(x)


def delayed_scaling(w, history):
    """As in fp8 training, it scales by the largest of the earlier steps."""
    return w / history.max(), jnp.roll(history, 1).at[0].set(abs(w).max())


@WITH_AND_WITHOUT_JIT
def test_a_parametrization_keeps_a_history_for_each_weight(library, transform):
    twice = Spec(lambda m, x: m.p("w") * m.p("w") * x, w=2.0)
    net = Net(library, chain(a=twice, b=scale(3.0)))
    step = transform(jax.value_and_grad(net.forward))
    step(net.params, ONE)
    with jhooks.register_parametrization(net.model, delayed_scaling, state=jnp.ones(3)) as handle:
        assert step(net.params, ONE)[0] == 12
        doubled = jax.tree.map(lambda w: 2 * w, net.params)
        close(step(doubled, ONE), (8, {"a": {"w": 4}, "b": {"w": 4 / 3}}))
    assert plain(handle.state) == {"a.w": [4, 2, 1], "b.w": [6, 3, 1]}


def test_a_parametrization_has_a_state_for_each_layer_also_under_remat(library):
    net, weights = Net(library, scale()), jnp.array([2.0, 3.0])
    layer = jax.checkpoint(lambda x, w: (net.forward({"w": w}, x), None))
    step = warm(jax.grad(lambda w: jax.lax.scan(layer, ONE, w)[0]), weights)
    with jhooks.register_parametrization(net.model, delayed_scaling, state=jnp.ones(3)) as handle:
        close([step(), step()], [np.array([3, 2]), np.array([1 / 2, 1 / 3])])
    assert plain(handle.state) == {"w": [[2, 2, 1], [3, 3, 1]]}


def test_a_step_compiled_ahead_of_time_lists_its_own_arguments_and_results(net):
    total = jax.new_ref(ONE)

    def step(x, unused):
        total[...] += 1
        return net(x)

    x = jax.device_put(jnp.ones(4), jax.NamedSharding(mesh(), jax.P("d")))
    plain_step = jax.jit(lambda x, unused: net(x))
    want = plain_step.lower(x, ONE).compile()
    handle = net.on("forward", count, state=0)
    lowered = plain_step.lower(x, ONE)
    compiled = lowered.compile()
    for name in ["input_shardings", "output_shardings", "input_formats", "in_avals", "out_info"]:
        assert getattr(compiled, name) == getattr(want, name)
    assert lowered.out_info.shape == (4,)
    close(compiled(x, ONE), np.full(4, 6))
    assert jax.jit(step).lower(ONE, ONE).compile()(ONE, ONE) == 6
    assert (handle.state, total[...]) == ({"": 2}, 2)


def test_a_step_compiled_ahead_of_time_says_when_its_hooks_have_changed(net):
    before = jax.jit(net).lower(ONE).compile()
    handle = net.on("forward", count, state=0)
    compiled = jax.jit(net).lower(ONE).compile()
    with pytest.warns(jhooks.HookWarning, match="ahead of time.*count .* is not part of this one"):
        before(ONE)
    compiled(ONE)
    handle.disable()
    before(ONE)
    with pytest.warns(jhooks.HookWarning, match="count .* is still part of this one"):
        compiled(ONE)
    handle.enable()
    compiled(ONE)
    assert handle.state == {"": 2}


def test_a_pmap_compiled_ahead_of_time_says_so_only_when_its_hooks_have_changed(net):
    x = jnp.ones(mesh().size)
    before = jax.pmap(lambda x: net(x)).lower(x).compile()
    handle = net.on("forward", lambda m, args, out: out + 1)
    compiled = jax.pmap(lambda x: net(x)).lower(x).compile()
    close(compiled(x), 7 * x)
    with pytest.warns(jhooks.HookWarning, match="is not part of this one"):
        before(x)
    handle.remove()
    with pytest.warns(jhooks.HookWarning, match="is still part of this one"):
        compiled(x)


def slow(w):
    return jax.lax.fori_loop(0, 4, lambda _, w: w @ w, w).sum()


def test_queued_steps_keep_no_more_than_a_few_copies(net):
    step = warm(lambda w: net(slow(w)), jnp.eye(300))
    handle = net.on("forward", count, state=np.zeros((37, 11), np.float32))
    for _ in range(30):
        step()
        assert sum(x.shape == (37, 11) for x in jax.live_arrays()) <= 6
    assert (handle.state[""] == 30).all()


def test_tools_that_only_inspect_leave_the_state_alone(net):
    handle = net.on("forward", count, at="**", state=0)
    net(ONE)
    assert jhooks.find_nonfinite(net)(ONE) is None
    if net.library == "nnx":
        model = for_tabulate()
        own = jhooks.register_forward_hook(model, count, at="**", state=0)
        nnx.tabulate(model, jnp.ones(1))
        nnx.tabulate(model, jnp.ones(1), compute_flops=True)
        model(jnp.ones(1))
        assert own.state == {"": 1, "layers.0": 1}
    assert handle.state == {"": 1, "a": 1, "b": 1}

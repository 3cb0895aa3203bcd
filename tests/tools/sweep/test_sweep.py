"""`sweep` gives what a loop of hooks gives, with one compile."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jhooks
from jhooks import HookError, HookWarning, scan_index, sweep
from tests.nets import ONE, Net, Nnx, Spec, chain, close, dense, plain, scale
from tests.small_hooks import count
from tests.stacks import EACH_STACK


def zero_unit(out, unit):
    return out.at[unit].set(0)


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["", "jit"])
def test_a_sweep_equals_a_loop_of_hooks_with_one_compile(library, batch_size, outer, compiles):
    net, x = Net(library, chain(z=dense(0), a=dense(1), m=dense(2))), jnp.arange(3.0)
    fn = lambda params, x: {"y": net.forward(params, x)}  # noqa: E731
    swept = outer(sweep(fn, net.model, zero_unit, at="*", over=range(3), batch_size=batch_size))
    compiles.clear()
    swept(net.params, x)
    results = swept(net.params, x)
    assert len(compiles) == 1
    assert list(results) == ["z", "a", "m"]
    for path, unit in [(path, unit) for path in results for unit in range(3)]:
        with net.on("forward", lambda m, a, out, unit=unit: zero_unit(out, unit), at=path):
            close(results[path]["y"][unit], net(x))


@pytest.mark.parametrize("remat", [False, True])
@EACH_STACK
def test_a_sweep_over_a_scanned_stack_has_an_axis_for_layers(stack, remat, compiles):
    model, forward = stack(remat)
    swept = sweep(forward, model, lambda out, item: out + item, at="", over=np.float32([1, 2]))
    compiles.clear()
    results = swept(np.float32(1))
    assert len(compiles) == 1
    assert results[""].tolist() == [[45, 60], [35, 40], [31, 32]]
    tell = sweep(jax.grad(forward), model, lambda out, _: out * (1 + scan_index()), at="")
    assert tell(np.float32(1))[""].tolist() == [30, 60, 90]


def test_nested_scans_each_give_an_axis(library):
    net = Net(library, scale(2.0))
    inner = lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=3)[0]  # noqa: E731
    outer = lambda x: jax.lax.scan(lambda x, _: (inner(x), None), x, length=2)[0]  # noqa: E731
    results = sweep(outer, net.model, lambda out, _: out + 1, at="")(jnp.zeros(()))
    assert results[""].tolist() == [[32, 16, 8], [4, 2, 1]]


def test_a_module_called_twice_is_edited_at_both_calls(library):
    net = Net(library, chain(fc=scale()))
    results = sweep(lambda x: net(net(x)), None, lambda out, _: out + 1, at="fc")(jnp.ones(()))
    assert dict(results) == {"fc": 13}


@pytest.mark.parametrize("outer", [lambda f: f, nnx.jit], ids=["", "nnx.jit"])
def test_an_nnx_model_passed_as_an_argument_is_read_afresh(outer):
    model = Nnx(chain(a=scale(), b=scale()))
    swept = outer(sweep(nnx.jit(lambda m, x: m(x)), model, lambda out, _: out + 1, at="*"))
    assert dict(swept(model, jnp.ones(()))) == {"a": 12, "b": 10}
    model.b.w[...] = jnp.float32(10)
    assert dict(swept(model, jnp.ones(()))) == {"a": 40, "b": 31}


def test_batch_size_bounds_memory(library):
    net, x = Net(library, chain(a=dense(0, 64), b=dense(1, 64))), jnp.ones((256, 64))

    def memory(batch_size):
        options = {"at": "a", "over": range(128), "batch_size": batch_size}
        swept = sweep(lambda x: jnp.tanh(net(x)).max(), net.model, zero_unit, **options)
        return jax.jit(swept).lower(x).compile().memory_analysis().temp_size_in_bytes

    assert memory(4) < memory(None) / 8


@pytest.mark.parametrize(("seconds", "shown"), [(0, False), (5, True)])
def test_a_long_sweep_shows_progress(library, seconds, shown, capsys, monkeypatch):
    net, clock = Net(library, scale()), iter(range(10**6))
    swept = sweep(net, net.model, jnp.add, at="", over=[1.0, 2.0, 3.0], batch_size=1)
    monkeypatch.setattr(time, "monotonic", lambda: seconds * next(clock))
    assert swept(jnp.ones(()))[""].tolist() == [4, 5, 6]
    assert ("100%" in capsys.readouterr().err) == shown


def test_mistakes(library):
    net, x = Net(library, Spec(lambda m, x: m.fc(x), fc=scale())), jnp.ones(2)
    with pytest.raises(HookError, match="closest.*'fc'"):
        sweep(net, net.model, jnp.add, at="fx")(x)
    shrink = sweep(net, net.model, lambda out, _: out[:1], at="fc")
    with pytest.raises(HookError, match=r"on 'fc' returned \['float32\[1\]'\]"):
        shrink(x)
    for name, value in [("over", []), ("over", ["a"]), ("batch_size", 0)]:
        with pytest.raises(HookError, match=f"`{name}`"):
            sweep(net, net.model, jnp.add, at="fc", **{name: value})
    with pytest.raises(HookError, match="`edit`"):
        sweep(net, net.model, lambda out: out, at="fc")


@pytest.mark.parametrize("batch_size", [None, 1])
def test_an_edit_made_in_place_reaches_only_its_own_run(library, batch_size):
    def zero(out, _):
        out["h"] *= 0
        return out

    layers = {f"k{k}": Spec(lambda m, x, k=k: {"h": k * x}) for k in (1, 2, 4, 8)}
    net = Net(library, Spec(lambda m, x: sum(getattr(m, k)(x)["h"] for k in layers), **layers))
    results = sweep(net, net.model, zero, at="*", batch_size=batch_size)(jnp.ones(()))
    assert list(results.values()) == [14, 13, 11, 7]


def test_a_branch_with_a_custom_derivative_may_pass_the_sites(library):
    def gated(m, x):
        hidden, gate = m.a(x), jax.nn.relu(x)
        return gate * m.b(hidden)

    net = Net(library, Spec(gated, a=scale(2.0), b=scale(5.0)))
    results = sweep(net, net.model, jnp.add, at="*", over=[1.0])(3.0)
    assert plain(dict(results)) == {"a": [3 * 5 * (6 + 1)], "b": [3 * (30 + 1)]}


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_site_inside_a_custom_derivative(library, kind, batch_size):
    net = Net(library, scale())
    if kind == "jvp":
        fn = jax.custom_jvp(lambda x: net(x))
        fn.defjvp(lambda xs, ts: (net(*xs), ts[0]))
    else:
        fn = jax.custom_vjp(lambda x: net(x))
        fn.defvjp(lambda x: (net(x), None), lambda _, g: (g,))
    swept = sweep(fn, net.model, jnp.add, at="", over=[1.0, 2.0], batch_size=batch_size)
    assert plain(swept(1.0)[""]) == plain(jax.jit(swept)(1.0)[""]) == [4, 5]


def test_a_sweep_whose_edit_returns_nothing_warns(library):
    net = Net(library, chain(a=scale(), b=scale()))
    with pytest.warns(HookWarning, match=r"returned None at each of \['a', 'b'\]"):
        jhooks.sweep(net, net.model, lambda out, _: None, at="*")(jnp.ones(()))
    only_b = lambda out, _: -out if jhooks.current_path() == "b" else None  # noqa: E731
    assert dict(jhooks.sweep(net, net.model, only_b, at="*")(jnp.ones(()))) == {"a": 9, "b": -9}


def test_a_sweep_shows_the_structure_that_differs(library):
    net = Net(library, Spec(lambda m, x: (x,)))
    with pytest.raises(HookError, match=r"returned PyTreeDef\(\*\), but .* PyTreeDef\(\(\*,\)\)"):
        jhooks.sweep(net, net.model, lambda out, _: out[0], at="")(jnp.ones(4))


def test_a_sweep_over_a_hook_with_state_is_refused(library):
    net = Net(library, chain(a=scale(2.0), b=scale(3.0)))
    sweep = jhooks.sweep(net, net.model, lambda out, _: out + 1, at="a")
    sweep(ONE)
    handle = net.on("forward", count, at="b", state=0)
    with pytest.raises(jhooks.HookError, match="count .* on 'b' has state.*Disable it"):
        sweep(ONE)
    handle.disable()
    assert (sweep(ONE)["a"], handle.state) == (9, {})


@pytest.mark.parametrize("batch_size", [None, 1])
def test_an_edit_inside_a_custom_derivative_is_never_lost_to_a_gradient(library, batch_size):
    net = Net(library, scale(2.0))
    fn = jax.custom_jvp(lambda x: net(x))
    fn.defjvp(lambda xs, ts: (net(*xs), 2 * ts[0]))

    def swept(fn, factors, x):
        options = {"at": "", "over": factors, "batch_size": batch_size}
        return jhooks.sweep(fn, net.model, lambda out, k: k * out, **options)(x)[""].sum()

    factors = jnp.array([3.0, 5.0])
    assert jax.jit(swept, static_argnums=0)(fn, factors, 1.0) == 16
    for argument in (1, 2):
        with pytest.raises(jhooks.HookError, match="The edit .* would be lost from this gradient"):
            jax.grad(swept, argument)(fn, factors, jnp.float32(1))

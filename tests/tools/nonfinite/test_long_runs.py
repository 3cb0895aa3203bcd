"""Exceptions that stop a compiled loop, `detect_anomaly`, and `reduce` on host hooks."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jhooks
from tests.nets import (
    WITH_AND_WITHOUT_JIT,
    Log,
    Net,
    Spec,
    chain,
    mesh,
    plain,
    scale,
    stopped_at,
    warm,
)
from tests.oracles.nested import in_linen, in_nnx


@pytest.mark.parametrize("inside", [False, True], ids=["registered outside", "inside the step"])
@pytest.mark.parametrize("kind", ["forward", "full_backward"])
def test_an_exception_in_a_host_hook_stops_the_loop_once(library, kind, inside, compiles):
    net, limit = Net(library, chain(a=Spec(lambda m, x: x * x / 2))), [3]

    def guard(module, first, second):
        if first[0] >= limit[0]:
            raise ZeroDivisionError(f"at {first[0]}")

    def loss(x):
        if inside:
            net.on(kind, guard, at="a", host=True)
        return net(x)

    step = jax.jit(jax.grad(loss))
    step(np.float32(0))
    if not inside:
        net.on(kind, guard, at="a", host=True)
    assert 3 < stopped_at(step, ZeroDivisionError, "at 3") < 8
    limit[0] = 1000
    compiles.clear()
    assert float(step(np.float32(7))) == 7
    jhooks.flush()
    assert compiles == []


def root(m, x):
    return jnp.sqrt(m.p("w") * x)


@pytest.mark.parametrize("lifted", ["jit", "scan", "remat", "vmap", "sharded", "shard_map"])
def test_a_nan_stops_a_compiled_loop_and_is_named(library, lifted):
    lift, devices = in_linen if library == "linen" else in_nnx, mesh()
    is_spread = lifted.startswith("shard")
    inner = Spec(lambda m, x: m.b(x * x - 1), b=Spec(root, w=1.0))
    model = Spec(lambda m, x: m.c(lift("jit" if is_spread else lifted, m, x)), a=inner, c=scale())
    net = Net(library, model)
    forward, specs = net.forward, {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    if lifted == "shard_map":
        forward = jax.shard_map(forward, mesh=devices, **specs)

    @jax.jit
    def step(i):
        # 1.5 goes wrong only in the second iteration or example.
        x = jnp.full(4, 9.0).at[3].set(jnp.where(i == 5, 1.5 * (lifted in ("scan", "vmap")), 9))
        if is_spread:
            x = jax.lax.with_sharding_constraint(x, jax.NamedSharding(devices, jax.P("d")))
        return jax.grad(lambda params: forward(params, x).sum())(net.params)

    step(np.float32(0))
    where = r"'a.b' \(scan iteration 1\)" if lifted == "scan" else "'a.b'"
    with jhooks.detect_anomaly(net.model):
        assert 5 < stopped_at(step, jhooks.HookError, f"{where} produced .* forward") <= 10
        step(np.float32(0))


CASES = {
    "backward": (lambda m, x: m.b(m.a(x - 1)), "'a' produced NaN or Inf in the backward"),
    "between": (lambda m, x: m.b(m.a(x) / 0), "reached 'b' in the forward"),
    "going back": (lambda m, x: m.a(x) + jnp.sqrt(m.b(x) - 3), "reached 'b' in the backward"),
    "a point": (lambda m, x: m.b(jhooks.point(m.a(x) / 0, "p")), "reached 'p' in the forward"),
}


@pytest.mark.parametrize("case", [*CASES, "input"])
@WITH_AND_WITHOUT_JIT
def test_it_names_what_find_nonfinite_does(library, case, transform):
    fn, message = CASES.get(case, (lambda m, x: m.b(m.a(x)), "reached the root module"))
    net, x = (
        Net(library, Spec(fn, a=Spec(root, w=1.0), b=scale())),
        np.nan if case == "input" else 1,
    )
    step = transform(jax.grad(net))
    step(jnp.float32(x))
    found = jhooks.find_nonfinite(step)(jnp.float32(x))
    with pytest.raises(jhooks.HookError, match=message) as error, jhooks.detect_anomaly():
        step(jnp.float32(x))
    assert (repr(found.path) if found.path else "root") in str(error.value)
    assert found.phase in str(error.value)


def test_a_mask_is_no_anomaly_and_results_are_unchanged(library):
    masked = Spec(lambda m, x, *, mask: jax.nn.softmax(x + mask)[0])
    huge = Spec(lambda m, x: jnp.full(3, 3e38) * x[::-1].cumsum())  # Its sum overflows.
    net = Net(
        library,
        Spec(
            lambda m, x: m.a(x, mask=m.b(jnp.array([0, 0, 1])) - jnp.array([0, 0, jnp.inf])),
            a=masked,
            b=huge,
        ),
    )
    step = warm(jax.value_and_grad(net), jnp.ones(3))
    want = plain(step())
    with jhooks.detect_anomaly(net.cls):
        assert plain(step()) == plain(step()) == want


def test_only_flags_cross_to_the_host(library):
    net = Net(library, chain(a=scale()))
    with jhooks.detect_anomaly():
        text = jax.jit(jax.grad(lambda x: net(x).sum())).lower(jnp.ones(77)).as_text()
    callbacks = [line for line in text.splitlines() if "callback" in line and "custom_call" in line]
    assert callbacks and not any("f32" in line for line in callbacks)


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_reduce_runs_on_the_device(library, kind):
    net, log, paths = Net(library, chain(a=scale())), Log(), set()
    step = jax.jit(jax.vmap(jax.grad(lambda x: net(x).sum())))
    step(x := jnp.ones((2, 77)))

    def total(x):
        paths.add(jhooks.current_path())
        return {"sum": x.sum()}

    with net.on(kind, log.hook(), at="a", host=True, reduce=total):
        step(x)
        lines = step.lower(x).as_text().splitlines()
    one, three = {"sum": [77, 77]}, {"sum": [231, 231]}
    want = {"forward": ((one,), three), "full_backward": ((three,), (one,))}
    assert (log.read(), paths) == ([want.get(kind, ((one,),))], {"a"})
    assert not any("77x" in line for line in lines if "custom_call" in line)


def test_reduce_on_points_and_optimizers():
    tx, seen = jhooks.hooked_optimizer(optax.sgd(1.0)), []
    options = {"host": True, "reduce": jnp.size}

    @jax.jit
    def step(params):
        grads = jax.grad(lambda p: jhooks.point(p["w"], "p").sum())(params)
        return tx.update(grads, tx.init(params))

    jhooks.register_value_hook("p", seen.append, **options)
    jhooks.register_hook("p", seen.append, **options)
    jhooks.register_param_grad_hook(tx, seen.append, **options)
    jhooks.register_step_post_hook(tx, lambda updates, *_: seen.append(updates["w"]), **options)
    step({"w": jnp.ones(5)})
    jhooks.flush()
    assert seen == [5] * 4
    with pytest.raises(jhooks.HookError, match="Pass host=True"):
        jhooks.register_hook("p", seen.append, reduce=jnp.sum)
    with pytest.raises(jhooks.HookError, match="function of one array"):
        jhooks.register_hook("p", seen.append, host=True, reduce="sum")

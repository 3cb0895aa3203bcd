"""An eager function is never stale, shares no array, and gives a capture what `jit` gives it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jhooks
from jhooks import HookError, point
from tests.nets import ONE, Nnx, chain, plain, scale


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_it_sees_each_change_to_a_plain_object_and_is_not_traced_without_one(net):
    holder, traces = Holder(inner=Holder(params=dict(net.params)), factor=1.0), []

    def forward(holder, x):
        traces.append(None)
        return holder.factor * net.forward(holder.inner.params, x)

    run = jhooks.eager(forward)
    assert (run(holder, ONE), run(holder, ONE), len(traces)) == (6, 6, 1)
    holder.inner.params["a"] = {"w": jnp.float32(5)}
    assert run(holder, ONE) == 15
    holder.factor = 2.0
    assert run(holder, ONE) == 30


def test_also_through_a_slot_and_a_bound_method():
    class Scaler:
        __slots__ = ("factor",)

        def apply(self, x):
            return self.factor * x

    scaler, run = Scaler(), jhooks.eager(lambda apply, x: apply(x))
    for factor in (jnp.float32(2), jnp.float32(3), 4.0):
        scaler.factor = factor
        assert run(scaler.apply, ONE) == factor


def test_also_to_a_numpy_array_or_a_model_in_it():
    holder = Holder(shift=np.zeros(()), model=Nnx(scale(2.0)))
    run = jhooks.eager(lambda holder, x: holder.model(x) + holder.shift)
    assert run(holder, ONE) == 2
    holder.shift += 10
    assert run(holder, ONE) == 12

    holder.shift = 0.0
    assert run(holder, ONE) == 2
    holder.model.w[...] = 3.0
    assert run(holder, ONE) == 3


def test_an_equal_config_and_an_unchanged_table_cost_no_trace():
    @dataclasses.dataclass(frozen=True)
    class Config:
        rates: tuple
        size: int

    traces, holder = [], Holder(table=np.ones(2))
    run = jhooks.eager(lambda config, holder: traces.append(None) or config.rates[0] + holder.table)
    for _ in range(3):
        assert plain(run(Config((float("0.5"),), int("1000")), holder)) == [1.5, 1.5]
    assert len(traces) == 1


def test_a_hook_may_change_what_the_call_does_not_use_and_read_the_rest():
    trainer = Holder(model=Nnx(chain(a=scale(2.0), b=scale(3.0))), mean=nnx.metrics.Average())
    run = jhooks.eager(lambda x: trainer.model(x))

    def lens(module, args, out):
        trainer.mean.update(values=nnx.jit(lambda head, x: head(x))(trainer.model.b, out))

    with jhooks.register_forward_hook(trainer.model, lens, at="a"):
        assert (run(ONE), run(2 * ONE), trainer.mean.compute()) == (6, 12, 9)


@pytest.mark.parametrize("name", ["w", "note"])
def test_it_may_not_replace_a_part_of_the_running_model(name):
    model = Nnx(chain(a=scale(2.0), b=scale(3.0)))
    change = lambda *_: setattr(model.b, name, nnx.Param(jnp.zeros(())))  # noqa: E731
    with jhooks.register_forward_hook(model, change, at="a"):
        with pytest.raises(HookError, match="Change the object between calls"):
            jhooks.eager(model)(ONE)


def test_no_result_shares_its_buffer_with_an_argument_or_a_model():
    model, x = Nnx(scale(2.0)), jnp.ones(())
    results = jhooks.eager(lambda x: (x, model.w[...], model(x)))(x)
    jax.jit(lambda xs: [-x for x in xs], donate_argnums=0)(results)
    assert all(result.is_deleted() for result in results)
    assert (x, model.w[...]) == (1, 2)


def test_a_variable_of_an_experimental_type_is_refused():
    with nnx.var_defaults(hijax=True):
        model = Nnx(scale(2.0))
    with pytest.raises(HookError, match="hijax=True"):
        jhooks.eager(model)(ONE)


@pytest.mark.parametrize("at", ["*", "codes"])
@pytest.mark.parametrize(
    "splice",
    [
        lambda m, args, out: jhooks.point(out + 1, "codes"),
        lambda m, a, out: point(out + 1, "codes"),
    ],
)
def test_a_capture_sees_a_point_inside_a_hook(net, at, splice):
    read, seen = jhooks.capture(jax.grad(net), at=at, values=["output", "grad_output"]), []
    run = jhooks.eager(read)
    net.on("forward", lambda m, args, out: seen.append(float(out)), at="a")
    if at == "*":
        run(ONE)
    with net.on("forward", splice, at="a"), net.on("forward", lambda m, a, out: 10 * out, at="a"):
        seen.clear()
        gradient, got = run(ONE)
    assert seen == [2]
    assert plain((gradient, got["output"]["codes"], got["grad_output"]["codes"])) == (60, 3, 30)


def test_any_other_site_of_a_capture_inside_a_hook_is_refused(net):
    spliced = nnx.Sequential(nnx.Sequential(jnp.negative))
    net.on("forward", lambda m, args, out: spliced(out), at="a")
    with pytest.raises(HookError, match="which a capture inside the eager function selects"):
        jhooks.eager(jhooks.capture(net))(ONE)
    _, got = jhooks.eager(jhooks.capture(net, net.model, at="*"))(ONE)
    assert plain(dict(got["output"])) == {"a": -2, "b": -6}

"""The exception of a host hook reaches the thread that caused it, or else the log."""

import concurrent.futures
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import Net, Spec, chain, mesh, run_python, scale, stopped_at


def fail_on_negatives(module, args, out):
    if out.min() < 0:
        raise ValueError(f"got {out.min():.0f}")


@pytest.fixture(params=["one device", "sharded"])
def place(request):
    """With several devices, XLA runs the callback on a thread of its own."""
    sharding = jax.NamedSharding(mesh(), jax.P("d")) if request.param == "sharded" else None
    return lambda value: jax.device_put(jnp.full(4, value), sharding)


def finished(step, x):
    step(x)
    jax.effects_barrier()


def test_each_thread_gets_its_own_exception_and_no_other(library, place):
    net = Net(library, scale())
    step = jax.jit(lambda x: net(x))
    with net.on("forward", fail_on_negatives, host=True):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(finished, step, place(-1.0)).result()
            finished(step, place(1.0))
            jhooks.flush()
            finished(step, place(-2.0))
            with pytest.raises(ValueError, match="got -3"):
                pool.submit(step, place(1.0)).result()
            pool.submit(jhooks.flush).result()
            with pytest.raises(ValueError, match="got -6"):
                jhooks.flush()


def test_the_exception_of_a_thread_that_has_ended_is_logged(library, place, caplog):
    net = Net(library, scale())
    with net.on("forward", fail_on_negatives, host=True):
        thread = threading.Thread(target=finished, args=(jax.jit(lambda x: net(x)), place(-1.0)))
        thread.start()
        thread.join()
        assert net(1.0) == 3
        (record,) = caplog.records
    assert (record.name, str(record.exc_info[1])) == ("jhooks", "got -3")


def test_removal_by_another_thread_logs_the_exception(library, caplog):
    net = Net(library, scale())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with net.on("forward", fail_on_negatives, host=True):
            pool.submit(finished, jax.jit(lambda x: net(x)), -1.0).result()
        assert [str(record.exc_info[1]) for record in caplog.records] == ["got -3"]
        pool.submit(jhooks.flush).result()


def test_a_step_compiled_ahead_of_time_raises_it(library):
    net = Net(library, scale())
    with net.on("forward", fail_on_negatives, host=True):
        step = jax.jit(lambda x: net(x)).lower(1.0).compile()
        finished(step, -1.0)
        with pytest.raises(ValueError, match="got -3"):
            step(1.0)


@pytest.mark.needs("sweep")
def test_a_sweep_stops_at_it(library):
    net = Net(library, scale())
    swept = jhooks.sweep(net, net.model, jnp.add, at="", over=range(4), batch_size=2, value="input")
    with pytest.raises(ValueError, match="got -3"), net.on("forward", fail_on_negatives, host=True):
        swept(-1.0)


@pytest.mark.full
@pytest.mark.parametrize("last_call", ["step(x)", "step(slow(x))"])
def test_it_is_logged_at_exit(last_call):
    script = f"""
        import jax, jax.numpy as jnp, jhooks

        def fail(value):
            if value.max() < 2:
                raise ValueError("the disk is full")

        step = jax.jit(lambda x: jhooks.point(x, "x"))
        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ x), x))
        jhooks.register_value_hook("x", fail, host=True)
        x = jnp.ones((400, 400))
        step(2 * slow(x)).block_until_ready()
        {last_call}
    """
    done = run_python(script)
    assert done.stderr.count("ValueError: the disk is full") == 1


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

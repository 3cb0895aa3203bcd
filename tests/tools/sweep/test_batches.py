"""What hooks see of the batches in which a sweep runs."""

import jax
import jax.extend.backend
import jax.numpy as jnp
import pytest

import jhooks
from tests.nets import WITH_AND_WITHOUT_JIT, Log, Net, chain, close, plain, scale
from tests.small_hooks import draw


@WITH_AND_WITHOUT_JIT
@pytest.mark.parametrize("batch_size", [1, 2, 3])
@pytest.mark.parametrize("at", ["a", "hidden"])
def test_site_key_is_the_same_in_a_sweep_of_any_batch_size(library, transform, batch_size, at):
    net = Net(library, chain(a=scale()))

    def fn(x):
        return jhooks.point(net(x), "hidden")

    with net.on("forward", draw, at="a") if at == "a" else jhooks.register_value_hook(at, draw):
        want = jax.jit(fn)(1.0) + jnp.arange(5)
        swept = jhooks.sweep(fn, net.model, jnp.add, at=at, over=range(5), batch_size=batch_size)
        close(transform(swept)(1.0)[at], want)


@WITH_AND_WITHOUT_JIT
@pytest.mark.parametrize("host", [False, True])
def test_the_batches_of_a_sweep_are_no_scan(library, transform, host):
    net = Net(library, chain(a=scale()))
    swept = jhooks.sweep(net, net.model, jnp.add, at="a", over=range(4), batch_size=2)

    def ask(module, args, out):
        index = jhooks.scan_index()
        return None if host else out + index

    with pytest.raises(jhooks.HookError, match="no scan to count"):
        with net.on("forward", ask, host=host):
            transform(swept)(1.0)


def test_a_scan_around_a_sweep_is_the_innermost(library):
    net, log = Net(library, chain(a=scale())), Log()
    swept = jhooks.sweep(net, net.model, jnp.add, at="a", over=range(4), batch_size=2)
    net.on("forward", lambda m, args, out: out + 100 * jhooks.scan_index())
    net.on("forward", lambda *_: log.append(jhooks.scan_index()), host=True)
    results = jax.lax.map(lambda x: swept(x)["a"], jnp.ones(2))
    assert plain(results) == [[3, 4, 5, 6], [103, 104, 105, 106]]
    assert log.read() == [0, 0, 1, 1]


@WITH_AND_WITHOUT_JIT
def test_a_host_hook_sees_each_run_of_a_sweep_once(library, transform):
    net, log = Net(library, chain(a=scale())), Log()
    swept = jhooks.sweep(net, net.model, jnp.add, at="a", over=range(5), batch_size=2)
    net.on("forward", lambda m, args, out: log.append(plain(out)), host=True)
    transform(swept)(1.0)
    assert log.read() == [[3, 4], [5, 6], [7]]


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

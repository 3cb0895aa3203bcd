import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from jhooks import point
from tests.nets import Log, Net, Spec, close, plain, scale, warm


def tutorial(a, b, d, combine):
    c = point(point(a, "a") * point(b, "b"), "c")
    return point(combine(c, point(d, "d")), "e")


@contextlib.contextmanager
def retained():
    with contextlib.ExitStack() as stack:
        handles = [stack.enter_context(jhooks.retain_grad(name)) for name in "abcde"]
        yield lambda: [handle.grad for handle in handles]


@pytest.fixture(params=["eager", "jit"])
def script(request, library):
    """Runs the tutorial's graph inside a model. Returns the pullback, so hooks can change first."""

    def build(combine=jnp.multiply):
        net = Net(library, Spec(lambda m, *xs: tutorial(*xs, combine)))
        forward = jax.jit(lambda *xs: net(*xs)) if request.param == "jit" else net
        jax.vjp(forward, 2.0, 3.0, 4.0)[1](1.0)
        return lambda: jax.vjp(forward, 2.0, 3.0, 4.0)[1]

    return build


@pytest.mark.parametrize(
    ("combine", "want"), [(jnp.multiply, [12, 8, 4, 6, 1]), (jnp.add, [3, 2, 1, 1, 1])]
)
def test_tutorial_without_hooks(script, combine, want):
    forward = script(combine)
    with retained() as grads:
        forward()(1.0)
    assert grads() == want


@pytest.mark.parametrize(
    ("remove", "sightings", "want"),
    [(False, [8, 10], [30, 20, 10, 112, 2]), (True, [8, 8], [24, 16, 8, 112, 2])],
)
def test_tutorial_with_hooks_one_of_which_may_go_before_the_backward_pass(
    script, remove, sightings, want
):
    forward, seen = script(), Log()
    with retained() as grads:
        jhooks.register_hook("c", seen.append, host=True)
        add_two = jhooks.register_hook("c", lambda g: g + 2)
        jhooks.register_hook("c", seen.append, host=True)
        jhooks.register_hook("d", lambda g: g + 100)
        jhooks.register_hook("e", lambda g: g * 2)
        pullback = forward()
        if remove:
            add_two.remove()
        pullback(1.0)
    assert (seen.read(), grads()) == (sightings, want)


@pytest.mark.parametrize(("returns", "d"), [(False, 1), (True, 100)])
def test_tutorial_scaling_in_place_touches_no_other_gradient(script, returns, d):
    def hook(g):
        g *= 100
        return g if returns else None

    forward = script(jnp.add)
    with retained() as grads, jhooks.register_hook("d", hook, host=False):
        forward()(1.0)
    assert grads() == [3, 2, 1, d, 1]


def test_tutorial_hooks_fire_from_the_output_back():
    def product(a, b):
        b, a = point(b, "b"), point(a, "a")
        return point(point(a * b, "c") * 4, "out")

    step, seen = warm(jax.grad(product, (0, 1)), 2.0, 3.0), Log()
    jhooks.register_hook("*", lambda g: seen.append((jhooks.current_path(), g)), host=True)
    step()
    assert seen.read() == [("out", 1), ("c", 4), ("a", 12), ("b", 8)]


def test_a_hook_runs_once_on_the_sum_over_uses():
    def loss(x):
        x = point(x, "x")
        return 3 * x + 4 * x

    step = warm(jax.grad(loss), 1.0)
    jhooks.register_hook("x", lambda g: g**2)
    jhooks.register_hook("x", lambda g: g + 1, prepend=True)
    assert step() == 64


def test_retain_grad_comes_after_all_hooks_and_accumulates():
    step = warm(jax.grad(lambda x: 3 * point(x, "x")), 1.0)
    kept = jhooks.retain_grad("x")
    jhooks.register_hook("x", lambda g: 5 * g)
    totals = [kept.grad]
    for _ in range(2):
        step()
        totals.append(kept.grad)
    kept.grad = None
    step()
    assert [*totals, kept.grad] == [None, 15, 30, 15]
    assert isinstance(kept.grad, jax.Array)


def test_tensor_hooks_interleave_with_module_hooks(library):
    net, log = Net(library, scale()), Log()
    step = warm(jax.grad(lambda x: point(net(point(x, "input")), "returned")), 1.0)
    net.on("forward", lambda m, args, out: point(out, "seen"))
    net.on("full_backward_pre", lambda m, go: (2 * go[0],))
    net.on("full_backward_pre", log.hook("pre"), host=True)
    net.on("full_backward", log.hook("full"), host=True)
    jhooks.register_hook("*", lambda g: log.append((jhooks.current_path(), g)), host=True)
    step()
    assert log.read() == [("returned", 1), "pre", ("seen", 2), "full", ("input", 6)]


def test_a_tensor_hook_fires_in_both_passes_of_a_second_derivative():
    first = jax.grad(lambda x: point(x, "x") ** 3)
    both = warm(lambda x: (first(x), jax.grad(first)(x)), 2.0)
    jhooks.register_hook("x", lambda g: 2 * g)
    assert plain(both()) == (24, 48)


def test_a_point_is_the_identity_when_nothing_names_it():
    x = {"a": jnp.ones(2)}
    jhooks.register_hook("other", lambda g: -g)
    assert point(x, "x") is x
    assert not jax.make_jaxpr(lambda x: point(x, "x"))(x).eqns


def test_a_hook_on_a_constant_or_an_unused_value_does_not_fire():
    def loss(x, c):
        point(2 * x, "unused")
        return x * point(c, "constant") * point(3, "integer")

    step, seen = warm(jax.grad(loss), 1.0, 2.0), Log()
    jhooks.register_hook("*", seen.append, host=True)
    assert (step(), seen.read()) == (6, [])


def test_hook_grad_takes_any_pytree():
    def hook(g):
        assert g["count"] is None
        return {"xs": [g["xs"][1], g["xs"][0]], "count": None}

    def loss(a, b):
        tree = jhooks.hook_grad({"xs": [a, b], "count": jnp.int32(2)}, hook)
        return tree["xs"][0] * tree["count"]

    assert plain(jax.jit(jax.grad(loss, (0, 1)))(1.0, 1.0)) == (0, 2)


@pytest.mark.parametrize("by_name", [False, True])
def test_tensor_hooks_may_close_over_tracers(by_name):
    def layer(x, s):
        if not by_name:
            return jhooks.hook_grad(x, lambda g: g * s + x), None
        with jhooks.register_hook("x", lambda g: g * s + x):
            return point(x, "x"), None

    loss = jax.jit(lambda x: jax.lax.scan(layer, x, jnp.array([2.0, 3.0]))[0])
    with jax.checking_leaks():
        assert jax.grad(loss)(10.0) == (1 * 3 + 10) * 2 + 10


def test_removal_before_the_pullback_is_honoured_inside_a_trace():
    @jax.jit
    def both(x):
        handle = jhooks.register_hook("x", lambda g: 2 * g)
        _, pullback = jax.vjp(lambda x: point(x, "x"), x)
        hooked = pullback(1.0)
        handle.remove()
        return hooked + pullback(1.0)

    assert plain(both(1.0)) == (2, 1)


MULTI = {
    "eager": lambda f: jax.grad(f, (0, 1, 2)),
    "jit": lambda f: jax.jit(jax.grad(f, (0, 1, 2))),
    "inner jit": lambda f: jax.grad(jax.jit(f), (0, 1, 2)),
    "remat": lambda f: jax.jit(jax.grad(jax.checkpoint(f), (0, 1, 2))),
}


@pytest.mark.parametrize("transform", MULTI.values(), ids=MULTI)
@pytest.mark.parametrize(("mode", "want"), [("all", [30, 2, None, None]), ("any", 2)])
def test_a_multi_grad_hook_fires_once_per_pass(transform, mode, want):
    def loss(a, b, unused):
        point(unused, "unused")
        return point(a, "a") * point(b, "b")

    step, seen = transform(loss), []
    step(2.0, 3.0, 4.0)
    jhooks.register_hook("a", lambda g: 10 * g)
    jhooks.register_multi_grad_hook(["a", "b", "unused", "absent"], seen.append, mode=mode)
    for count in (1, 2):
        step(2.0, 3.0, 4.0)
        jax.effects_barrier()
        assert plain(seen) == [want] * count


def test_a_multi_grad_hook_sums_a_point_in_a_scan():
    def loss(x):
        return jax.lax.scan(lambda h, _: (2 * point(h, "h"), None), point(x, "x"), length=3)[0]

    step, seen = warm(jax.grad(loss), 1.0), Log()
    jhooks.register_multi_grad_hook(["x", "h"], seen.append)
    step()
    close(seen.read(), [np.float32(8), np.float32(2 + 4 + 8)])

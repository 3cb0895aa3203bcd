"""A state has a row for each iteration of a loop that slices the parameters, and of no other."""

import jax
import jax.numpy as jnp
import pytest

import jhooks
from tests.nets import EAGER, ONE, Net, mesh, plain, scale
from tests.small_hooks import add_up
from tests.stacks import WEIGHTS

ROWS = [2, 6, 30]
# The first value of a counter, the next, and the layer that it stands for.
COUNTERS = {
    "1 + i": (0, lambda i: 1 + i, lambda i: i),
    "i - 1": (2, lambda i: i - 1, lambda i: 2 - i),
    "by an array": (0, lambda i: i + jnp.ones((), int), lambda i: i),
    "in a jit": (0, jax.jit(lambda i: jnp.add(i, 1)), lambda i: i),
    "modulo": (0, lambda i: (i + 1) % 3, lambda i: i),
    "in a cond": (0, lambda i: jax.lax.cond(i < 2, lambda: i + 1, lambda: i), lambda i: i),
    "float": (0.0, lambda i: i + 1, lambda i: i.astype(int)),
    "in a vector": (jnp.zeros(2, int), lambda i: i.at[1].add(1), lambda i: i[1]),
    "by another": ((0, 1), lambda i: (i[0] + i[1], i[1] * 1), lambda i: i[0]),
}
SLICES = {
    "index": lambda stack, i: stack[i],
    "take": jnp.take,
    "switch": lambda stack, i: jax.lax.switch(i, [lambda n=n: stack[n] for n in range(3)]),
    "where": lambda stack, i: jnp.where(i == 0, stack[0], jnp.where(i == 1, stack[1], stack[2])),
    "one_hot": lambda stack, i: jax.nn.one_hot(i, 3) @ stack,
}


@pytest.fixture
def net(library):
    return Net(library, scale())


def state_after(net, fn, run=jax.jit):
    step = run(fn)
    step(ONE, WEIGHTS)
    with net.on("forward", add_up, state=0.0) as handle:
        step(ONE, WEIGHTS)
    return plain(handle.state[""])


def layers(net, counter=COUNTERS["1 + i"], take=SLICES["index"]):
    first, advance, layer_of = counter

    def run(x, stack):
        def body(carry, _):
            x, i = carry
            return (net.forward({"w": take(stack, layer_of(i))}, x), advance(i)), None

        return jax.lax.scan(body, (x, first), length=3)[0][0]

    return run


@pytest.mark.all_cases
@pytest.mark.parametrize("counter", COUNTERS.values(), ids=COUNTERS.keys())
def test_however_the_counter_is_spelt(net, counter):
    assert state_after(net, layers(net, counter)) == ROWS


@pytest.mark.parametrize("take", SLICES.values(), ids=SLICES.keys())
@pytest.mark.parametrize("run", [jax.jit, lambda fn: fn, EAGER])
def test_however_the_stack_is_sliced(net, take, run):
    assert state_after(net, layers(net, take=take), run) == ROWS


@pytest.mark.parametrize(
    "pass_on",
    [
        lambda stack: jax.lax.scan(lambda stack, _: (stack, None), stack, length=2)[0],
        lambda stack: jax.lax.cond(stack[0] > 0, lambda: stack, lambda: stack),
        jax.lax.optimization_barrier,
        lambda stack: jax.lax.with_sharding_constraint(stack, jax.NamedSharding(mesh(), jax.P())),
    ],
)
def test_the_stack_may_be_carried_if_it_stays_the_same(net, pass_on):
    def run(x, stack):
        def body(i, carry):
            x, stack = carry
            return net.forward({"w": stack[i]}, x), pass_on(stack)

        return jax.lax.fori_loop(0, 3, body, (x, stack))[0]

    assert state_after(net, run) == ROWS


def test_the_counter_may_advance_in_a_cond_on_the_data(net):
    def run(x, stack):
        def body(carry, _):
            x, i = carry
            x = net.forward({"w": stack[i]}, x)
            return (x, jax.lax.cond(x > 3, lambda: i + 1, lambda: 1 + i)), None

        return jax.lax.scan(body, (x, 0), length=3)[0][0]

    assert state_after(net, run) == ROWS


def test_the_next_layer_may_be_fetched_ahead(net):
    def run(x, stack):
        def body(carry, following):
            x, w = carry
            return (net.forward({"w": w}, x), following), None

        return jax.lax.scan(body, (x, stack[0]), jnp.roll(stack, -1))[0][0]

    assert state_after(net, run) == ROWS


@pytest.mark.parametrize(
    ("vary", "total"),
    [
        (lambda w, i: w * (1 + i), 2 + 4 + 6),
        (lambda w, i: w + 0 * jax.random.normal(jax.random.fold_in(jax.random.key(0), i)), 6),
    ],
    ids=["schedule", "noise"],
)
@pytest.mark.parametrize("has_fixed_bounds", [True, False])
def test_a_counter_that_slices_nothing_makes_no_layers(net, vary, total, has_fixed_bounds):
    def run(x, stack):
        def body(i, _):
            return net.forward({"w": vary(stack[0], i)}, x)

        return jax.lax.fori_loop(0, 3 if has_fixed_bounds else 3 * x.astype(int), body, x)

    assert state_after(net, run) == total


def test_a_loop_that_updates_the_parameters_has_no_rows_whatever_else_it_counts(net):
    def run(x, stack):
        def body(carry, shift):
            w, i = carry
            return (w + shift / (1 + i), 1 + i), net.forward({"w": w}, x)

        return jax.lax.scan(body, (ONE, 0), stack)[1]

    assert state_after(net, run) == 1 + 3 + 4.5


def test_an_integer_that_the_model_computes_is_no_counter(net):
    def run(x, experts):
        def body(token, _):
            return (net.forward({"w": experts[token]}, x) < 4).astype(int), None

        return jax.lax.scan(body, 0, length=3)[0]

    assert state_after(net, run) == 2 + 3 + 3


def test_a_while_loop_over_layers_is_refused(net):
    def run(x, stack):
        def body(carry):
            x, i = carry
            return net.forward({"w": stack[i]}, x), i + 1

        return jax.lax.while_loop(lambda carry: carry[1] < 3, body, (x, 0))[0]

    with pytest.raises(jhooks.HookError, match="a while_loop over layers.*Use scan"):
        state_after(net, run)

"""A multi-grad hook is called once for each backward pass, whatever runs in between."""

import jax
import jax.numpy as jnp
import pytest

import jhooks
from tests.nets import WITH_AND_WITHOUT_JIT, Log, plain


def product(a, b):
    return jhooks.point(a, "a") * jhooks.point(b, "b")


@pytest.fixture
def log():
    log = Log()
    with jhooks.register_multi_grad_hook(["a", "b"], lambda grads: log.append(plain(grads))):
        yield log


@pytest.mark.all_cases
@WITH_AND_WITHOUT_JIT
@pytest.mark.parametrize("inner", [jax.jit, jax.checkpoint, lambda fn: fn])
def test_pullbacks_that_are_taken_after_all_the_forward_passes(log, transform, inner):
    fn = inner(lambda a, b: product(a, b))

    @transform
    def step():
        _, first = jax.vjp(fn, 2.0, 3.0)
        _, second = jax.vjp(fn, 20.0, 30.0)
        jax.vjp(fn, 0.0, 0.0)  # This one is dropped.
        return first(1.0), second(1.0), first(-1.0)

    for _ in range(2):
        step()
        assert log.read() == [[3, 2], [30, 20], [-3, -2]]


@WITH_AND_WITHOUT_JIT
def test_one_pass_through_two_forward_passes(log, transform):
    transform(jax.grad(lambda a: product(a, a) + product(10 * a, a)))(2.0)
    assert log.read() == [[4, 22]]


def test_each_step_of_a_scan_and_no_gradient_of_another_function(log):
    def steps(xs):
        jax.grad(jnp.sin)(1.0)
        return jax.lax.map(lambda x: jax.grad(product, (0, 1))(x, 2 * x), xs)

    jax.jit(steps)(jnp.array([1.0, 2.0]))
    assert log.read() == [[2, 1], [4, 2]]


@pytest.mark.parametrize(
    "gradient", [jax.grad, lambda fn: jax.jit(jax.grad(fn)), lambda fn: jax.grad(jax.jit(fn))]
)
def test_a_pass_inside_a_custom_rule_is_one_of_its_own(log, gradient):
    def inner(b):
        return jhooks.point(5 * b, "b")

    recomputed = jax.custom_vjp(inner)
    recomputed.defvjp(lambda b: (inner(b), b), lambda b, g: jax.vjp(inner, b)[1](g))
    alone = gradient(lambda x: recomputed(x) ** 2)
    after_a = gradient(lambda x: jhooks.point(recomputed(x), "a") ** 2)
    for _ in range(2):
        alone(1.0)
        assert log.read() == [[None, 10]]
        after_a(1.0)
        assert log.read() == [[None, 10], [10, None]]

"""The examples of Elliot Waite's tutorial "PyTorch Hooks Explained", with jhooks.

Every value is PyTorch's, except where a comment says why not.
"""

import contextlib
import math
import operator
import warnings
from collections.abc import Callable, Iterator

import jax
from flax import nnx

import jhooks
from jhooks import point


def forward_pass(combine: Callable) -> Callable:
    """Computes c = a * b and e = combine(c, d) at 2, 3 and 4. Returns the backward pass."""

    def graph(a: jax.Array, b: jax.Array, d: jax.Array) -> jax.Array:
        b, a = point(b, "b"), point(a, "a")
        return point(combine(point(a * b, "c"), point(d, "d")), "e")

    _, pullback = jax.vjp(graph, 2.0, 3.0, 4.0)
    return lambda: pullback(1.0)


@contextlib.contextmanager
def script(title: str) -> Iterator[None]:
    """Prints the gradients of a, b, c, d and e at the end of the block, and removes its hooks."""
    kept = [jhooks.retain_grad(name) for name in "abcde"]
    yield
    print(f"{title}:", *(f"{handle.grad:g}" for handle in kept))
    jhooks.remove_all_hooks()


def tensor_hooks() -> None:
    with script("Tensor 1, no hooks"):
        forward_pass(operator.mul)()

    for title, remove in ("Tensor 2, hooks", False), ("Tensor 3, one removed in between", True):
        with script(title):
            add_two = jhooks.register_hook("c", lambda g: g + 2)
            jhooks.register_hook("c", lambda g: print(f"  c's second hook sees {g:g}"))
            jhooks.register_hook("d", lambda g: g + 100)
            jhooks.register_hook("e", lambda g: g * 2)
            backward_pass = forward_pass(operator.mul)
            if remove:
                add_two.remove()
            backward_pass()

    with script("Tensor 4, a sum"):
        forward_pass(operator.add)()

    def scale_in_place(grad: jax.Array) -> None:
        grad *= 100  # In PyTorch this corrupts a, b and c too. JAX arrays never change.

    with script("Tensor 5, scaling in place"):
        jhooks.register_hook("d", scale_in_place)
        forward_pass(operator.add)()


class Sum(nnx.Module):
    def __call__(self, a: float, b: float, c: float) -> float:
        return a + b + c


def forward_hooks() -> None:
    def before(module: Sum, args: tuple) -> tuple:
        print(f"  the pre-hook sees {args}")
        return args[0] + 10, args[1]

    def after(module: Sum, args: tuple, output: float) -> float:
        print(f"  the hook sees {args} and {output}")
        return output + 100

    model = Sum()
    print("Forward 1, no hooks:", model(1, 2, c=3))
    with (
        jhooks.register_forward_pre_hook(model, before),
        jhooks.register_forward_hook(model, after),
    ):
        print("Forward 2 and 3, hooks:", model(1, 2, c=3))
    print("Forward 4, removed:", model(1, 2, c=3))


class Product(nnx.Module):
    def __call__(self, *factors: jax.Array) -> jax.Array:
        return math.prod(factors)


def backward_hooks() -> None:
    def show(module: Product, grad_input: tuple, grad_output: tuple) -> None:
        print("grad_input", *grad_input, "grad_output", *grad_output)

    model = Product()
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        handle = jhooks.register_backward_hook(model, show)
    # With three factors PyTorch's deprecated hook sees only the last product, (4, 6).
    for number, factors in enumerate([(2.0, 3.0), (2.0, 3.0, 4.0)], 1):
        print(f"Backward {number}:", end=" ")
        jax.grad(model, range(len(factors)))(*factors)
    handle.remove()

    # Unlike PyTorch's, tensor hooks are registered before the forward pass.
    seen = []
    with jhooks.register_hook(
        "*", lambda g: seen.append(f"{jhooks.current_path()}={g:g}"), host=True
    ):
        forward_pass(operator.mul)()
    print("Backward 3, the order of tensor hooks:", *seen)


if __name__ == "__main__":
    tensor_hooks()
    forward_hooks()
    backward_hooks()

"""The public function that lists the sites of a model, with their costs."""

from collections.abc import Callable
from typing import Any

from jhooks._core import At
from jhooks._core.modules.module_types import ModuleOrClass
from jhooks._tools.summary.inventory import Inventory, Request
from jhooks._tools.summary.table import Row, Summary


def summary(
    fn: Callable[..., Any],
    target: ModuleOrClass | None = None,
    *,
    at: At = None,
    depth: int | None = None,
    operators: bool = False,
) -> Callable[..., Summary[Row]]:
    """Returns a function that lists the sites that `fn` reaches, and computes nothing.

    They are the calls of its modules' methods, its points, and its calls of `jax.nn`'s functions,
    `einsum` and `dot_general`. Each row has a `.path`, which as `at` selects that call alone,
    and `.kind`, `.output`, `.type`, `.source`, `.depth`, `.params`, `.bytes` and `.flops`. If `fn`
    takes a gradient, `.backward_flops` and `.saved` are the call's arithmetic in the backward pass,
    and the bytes that it keeps for that. Arrays may be given as `jax.ShapeDtypeStruct`s, so the
    model need not fit into memory.

    Args:
        fn: The function to trace.
        target: The model, as for `capture`.
        at: Keeps only the rows that this selects, as for `capture`. The totals stay the same.
        depth: Keeps only the rows inside at most this many modules. 1 gives the model's children.
        operators: Also list the calls of `jax.numpy` and `jax.lax`, and operators such as `+`.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.relu)
        >>> [(row.path, row.params, row.flops) for row in jhooks.summary(model)(jnp.ones(2))]
        [('layers.0:dot_general', 0, 12), ('layers.0', 9, 15), (':relu', 0, 3), ('', 9, 18)]
    """
    request = Request(fn, target, at, depth, operators)

    def summarise(*args: Any, **kwargs: Any) -> Summary[Row]:
        inventory = Inventory(request, args, kwargs)
        return inventory.table(Summary, inventory.rows)

    return summarise

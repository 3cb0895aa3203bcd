"""Lists the modules of a model."""

from typing import Any

from jhooks._core.modules.module_types import Module
from jhooks._core.registration import targets


def named_modules(target: Module, /, *args: Any, **kwargs: Any) -> list[tuple[str, Any]]:
    """Lists `(path, module)` for a model and each module in it, starting with `("", model)`.

    These are the paths that `at` takes. A tied module is listed once.

    Args:
        target: A Linen or NNX model.
        *args: For Linen, example arguments. The model is run on them abstractly, through `init`.
        **kwargs: Likewise; `method=` chooses what is run.

    Example:
        >>> model = nn.Sequential([nn.Dense(4), nn.Dense(2)])
        >>> [path for path, _ in jhooks.named_modules(model, jnp.ones(3))]
        ['', 'layers_0', 'layers_1']
    """
    return targets.library_of_model(target).named_modules(target, args, kwargs)

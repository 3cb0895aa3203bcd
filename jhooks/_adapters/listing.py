"""Lists the modules of a model."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn, nnx

from jhooks._adapters import linen_modules, nnx_graph
from jhooks._adapters.linen import LinenCall, calls
from jhooks._adapters.linen_places import Model, Surroundings
from jhooks._adapters.targets import Module, not_a_module
from jhooks._core import Hook, Kind, Site, Target, registry, stack
from jhooks._jax import HookError, trees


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
    if isinstance(target, nnx.Module):
        return nnx_graph.named_modules(target)
    if not isinstance(target, nn.Module):
        raise not_a_module(target)
    try:
        return _in_linen(target, args, kwargs)
    except TypeError as error:
        if args or kwargs:
            raise
        raise HookError(
            "A Linen model builds its submodules as it runs. Pass example arguments, as in "
            "named_modules(model, x)."
        ) from error


def _in_linen(model: nn.Module, args: Any, kwargs: Any) -> list[tuple[str, nn.Module]]:
    """Runs `init` abstractly, and lists the modules that took part."""
    found, seen = {"": model}, Model()

    def note(site: Site | None) -> None:
        if site and site.path not in found and not isinstance(site, Surroundings):
            note(site.parent)
            found[site.path] = linen_modules.stand_in(site.subject, seen.stand_ins)

    def intercept(body: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "setup":  # Until it has run, `nn.share_scope` may move it.
            result = body(*args, **kwargs)
            note(seen.site(context.module))
            return result
        note(seen.site(context.module))
        return stack.within(LinenCall.of(context, seen), lambda: body(*args, **kwargs))

    def init(arrays: list[Any]) -> None:
        args, kwargs = skeleton.fill(arrays)
        with nn.intercept_methods(intercept):
            model.init(jax.random.key(0), *args, **kwargs)

    arrays, skeleton = trees.split((args, kwargs), trees.is_shaped)
    # This hook reaches nothing. It brings a fresh key, so that no cached trace hides a module.
    idle = Hook(Kind.CAPTURE, note, Target("", None, None, (calls,)))
    registry.using([idle], lambda: jax.eval_shape(init, arrays))
    return list(found.items())

"""Lists the modules of a Linen model, which exist only while it runs."""

from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from jhooks._core import Hook, Kind, Site, Target, registry, stack
from jhooks._jax import HookError, trees
from jhooks._jax.types import Args, Kwargs
from jhooks._linen import calls, modules
from jhooks._linen.calls import LinenCall
from jhooks._linen.places import Model, Surroundings


def named_modules(model: nn.Module, args: Args, kwargs: Kwargs) -> list[tuple[str, nn.Module]]:
    try:
        return _run_init(model, args, kwargs)
    except TypeError as error:
        if args or kwargs:
            raise
        raise HookError(
            "A Linen model builds its submodules as it runs. Pass example arguments, as in "
            "named_modules(model, x)."
        ) from error


def _run_init(model: nn.Module, args: Any, kwargs: Any) -> list[tuple[str, nn.Module]]:
    """Runs `init` abstractly, and lists the modules that took part."""
    found, seen = {"": model}, Model()

    def note(site: Site | None) -> None:
        if site and site.path not in found and not isinstance(site, Surroundings):
            note(site.parent)
            found[site.path] = modules.stand_in(site.subject, seen.stand_ins)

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
    idle = Hook(Kind.CAPTURE, note, Target("", None, None, (calls.patches,)))
    registry.using([idle], lambda: jax.eval_shape(init, arrays))
    return list(found.items())

"""Lists the modules of a Linen model, which exist only while it runs."""

from typing import TYPE_CHECKING, Any

import jax
from flax import linen as nn

from jhooks._core import Hook, Kind, Site, Target
from jhooks._core.registration import registry
from jhooks._core.sites import stack
from jhooks._jax import HookError, trees
from jhooks._jax.types import Args, Kwargs, Run
from jhooks._linen import calls, modules
from jhooks._linen.calls import LinenCall
from jhooks._linen.places import CloneAncestors, LinenModel

if TYPE_CHECKING:  # `flax.linen` does not export it.
    from flax.linen.module import InterceptorContext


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


def _run_init(model: nn.Module, args: Args, kwargs: Kwargs) -> list[tuple[str, nn.Module]]:
    """Runs `init` under `jax.eval_shape`, and lists the modules that took part."""
    found = {"": model}
    this_run = LinenModel()

    def add(site: Site | None) -> None:
        """Lists the module of `site`, after those of its ancestors that are still missing."""
        if site is None or site.path in found or isinstance(site, CloneAncestors):
            return
        add(site.parent)
        found[site.path] = modules.stand_in(site.subject, this_run.stand_ins)

    def intercept(body: Run, args: Args, kwargs: Kwargs, context: "InterceptorContext") -> Any:
        if context.method_name == "setup":
            # `nn.share_scope` in `setup` changes the module's path, so it is listed afterwards.
            result = body(*args, **kwargs)
            add(this_run.site_of_call(context.module))
            return result
        call = LinenCall.of(context, this_run)
        add(call)
        return stack.within(call, lambda: body(*args, **kwargs))

    def init(arrays: list[Any]) -> None:
        args, kwargs = skeleton.fill(arrays)
        with nn.intercept_methods(intercept):
            model.init(jax.random.key(0), *args, **kwargs)

    arrays, skeleton = trees.split((args, kwargs), trees.is_shaped)
    # A cached trace, as of `nn.jit`, would skip the Python of the modules inside it. A hook that
    # matches nothing gives JAX a fresh cache key, and installs the patches that place clones.
    nothing = Target("", why_unmatched=None, accepts=None, patches=(calls.patches,))
    idle_hook = Hook(Kind("listing of modules", is_internal=True), add, nothing)
    registry.using([idle_hook], lambda: jax.eval_shape(init, arrays))
    return list(found.items())

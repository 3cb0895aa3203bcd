"""Makes a site of each member that a module gets. Each library finds those moments itself."""

from typing import Any

from jhooks._core import Kind, Match, Site, dispatch, run_plainly
from jhooks._core.registration import registry
from jhooks._jax import HookError

PARAMETER = Kind("parameter registration hook", ("module", "name", "param"))
BUFFER = Kind("buffer registration hook", ("module", "name", "buffer"))
SUBMODULE = Kind("module registration hook", ("module", "name", "submodule"))


def hooks_for(kind: Kind, path: str) -> list[Match]:
    registry.consult()
    return dispatch(Site(path), kind)


def replacement(match: Match, module: object, name: str, member: Any, base: type = object) -> Any:
    """What a hook returns for `member`: None, or an instance of `base`."""
    result = run_plainly(match, module, name, member)
    if result is not None and not isinstance(result, base):
        raise HookError(
            f"{match} returned {type(result).__name__}, but expected a module of the same "
            "library. Return one, or None to keep the submodule."
        )
    return result

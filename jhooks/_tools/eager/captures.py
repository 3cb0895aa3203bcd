"""Keeps a capture inside an eager function from missing the sites that lie inside hooks.

The capture is part of the trace, and an eager hook is not. So if a hook can be seen to name a
point, it is traced there, as under `jit`. Any other site of the capture's that an eager hook
reaches is refused.
"""

import dataclasses
import sys
import types
import weakref
from collections.abc import Iterable
from typing import NoReturn

from jhooks._core import Hook, Kind, Match, Need, Site, new_id
from jhooks._core.api.tensor_hooks import point
from jhooks._core.sites import points, stack
from jhooks._jax import HookError, closures, trees

_FORWARD_KINDS = (Kind.FORWARD_PRE, Kind.FORWARD, points.VALUE)
_has_point = weakref.WeakKeyDictionary[Hook, bool]()


def among(hooks: Iterable[Hook]) -> list[Hook]:
    """The hooks of captures."""
    return [hook for hook in hooks if Need.SCOPES in hook.needs]


def traced_with_captures(hooks: Iterable[Hook]) -> frozenset[int]:
    """The ids of the first hook that names a point and, to keep their order, of the later ones."""
    forward = [hook for hook in hooks if hook.kind in _FORWARD_KINDS]
    first = min((hook.order for hook in forward if _names_point(hook)), default=None)
    return frozenset(hook.id for hook in forward if first is not None and hook.order >= first)


def _names_point(hook: Hook) -> bool:
    if hook not in _has_point:
        held = closures.reachable(hook.fn, stop=trees.is_opaque)
        functions = [x for x in held if isinstance(x, types.FunctionType) and closures.is_users(x)]
        has_name = any(point.__name__ in closures.names_in(fn.__code__) for fn in functions)
        has_package = any(x is sys.modules["jhooks"] for x in held)
        _has_point[hook] = any(x is point for x in held) or (has_name and has_package)
    return _has_point[hook]


def _refuse(site: Site, matches: list[Match]) -> NoReturn:
    running = stack.running("eager").match
    raise HookError(
        f"{running} reaches {str(matches[0].own_key)!r}, which a capture inside the eager function "
        "selects. That capture is compiled, and cannot see into an eager hook. Narrow its `at`, or "
        "call it without `eager`."
    )


_TRIPWIRE = Kind("capture", attach=_refuse, attaches_to_points=True, is_internal=True)


def tripwire(capture: Hook) -> Hook:
    """A hook that raises at each site that `capture` selects."""
    selector = dataclasses.replace(capture.selector, is_lenient=True)
    return dataclasses.replace(capture, kind=_TRIPWIRE, selector=selector, id=new_id())

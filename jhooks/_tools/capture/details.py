"""What a summary tells of a site besides its output. It can be seen only while the site runs."""

import math
from typing import Any, NamedTuple

from jhooks._core import Call, Match, Site
from jhooks._core.functions import function_names
from jhooks._core.functions.function_sites import FunctionCall
from jhooks._core.registration import targets
from jhooks._core.selectors.parts import Calls
from jhooks._core.selectors.paths import is_under, join, relative
from jhooks._core.sites import stack
from jhooks._jax import frames, trees


class Details(NamedTuple):
    """See a summary's `Row`. `aliases` are other modules whose paths select a function's call."""

    cls: type | None
    source: str
    params: int
    aliases: tuple[str, ...] = ()


def is_worth_listing(match: Match, site: Site) -> bool:
    """False for an operator that is a step of another function, such as the `exp` in `softmax`."""
    if not isinstance(site, FunctionCall) or not site.scope.log.running:
        return True
    part, _ = site.naming(match)
    return part.name in function_names.usual() or isinstance(part.given, Calls)


def details_of(match: Match, site: Site) -> Details:
    source = frames.users_line()
    if not isinstance(site, Call):
        return Details(None, source, params=0)
    cls = targets.declared_class(type(site.subject))
    if isinstance(site, FunctionCall):
        aliases = [name for alias in site.owner.aliases() for name, _ in alias.names(match.hook)]
        return Details(cls, source, params=0, aliases=tuple(aliases))
    arrays, _ = trees.split(_stored_parameters(site), trees.is_shaped)
    return Details(cls, source, sum(math.prod(x.shape) for x in arrays))


def _stored_parameters(call: Call) -> list[Any]:
    """In a scan a module has one layer's parameters, so they are looked up from further out."""
    for outer, path in reversed(_ways_in(call)):
        if stored := outer.stored_parameters(path):
            return stored
    return []


def _ways_in(call: Call) -> list[tuple[Call, str]]:
    """`call` and those of the modules that hold it, innermost first, each with its path there."""
    ways = [(call, "")]
    path = call.parameter_path()
    inner = call
    for outer in stack.thread.entries:
        if outer is call or not isinstance(outer, Call) or isinstance(outer, FunctionCall):
            continue
        is_whole_model = not inner.parameter_path() and not inner.bridge
        outer_path = outer.parameter_path()
        if is_whole_model or path is None or outer_path is None:
            break
        if inner.bridge and outer.is_bridge and type(outer) is not type(inner):
            path = join(outer_path, path)
        if is_under(path, outer_path):
            ways.append((outer, relative(path, outer_path)))
        inner = outer
    return ways

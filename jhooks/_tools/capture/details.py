"""What a summary tells of a site besides its output. It can be seen only while the site runs."""

from typing import Any, NamedTuple

import jax

from jhooks._core import Call, Match, Site
from jhooks._core.functions import function_names
from jhooks._core.functions.function_sites import FunctionCall
from jhooks._core.registration import targets
from jhooks._core.selectors.parts import Calls
from jhooks._jax import frames, trees


class Details(NamedTuple):
    """See a summary's `Row`.

    Attributes:
        scope: The number of the named scope around it.
        constants: The module's parameters that are not traced. Its `START` emit has the others.
        aliases: Other modules whose paths select a function's call.
    """

    scope: int
    cls: type | None
    source: str
    constants: tuple[Any, ...] = ()
    aliases: tuple[str, ...] = ()


def is_worth_listing(match: Match, site: Site) -> bool:
    """False for an operator that is a step of another function, such as the `exp` in `softmax`."""
    if not isinstance(site, FunctionCall) or not site.scope.log.running:
        return True
    part, _ = site.naming(match)
    return part.name in function_names.usual() or isinstance(part.given, Calls)


def details_of(match: Match, site: Site, scope: int) -> Details:
    source = frames.users_line()
    if not isinstance(site, Call):
        return Details(scope, None, source)
    cls = targets.declared_class(type(site.subject))
    if isinstance(site, FunctionCall):
        aliases = [name for alias in site.owner.aliases() for name, _ in alias.names(match.hook)]
        return Details(scope, cls, source, aliases=tuple(aliases))
    return Details(
        scope, cls, source, tuple(x for x in site.stored_parameters() if not _is_traced(x))
    )


def traced_parameters(site: Site) -> list[Any]:
    if not isinstance(site, Call) or isinstance(site, FunctionCall):
        return []
    return [x for x in site.stored_parameters() if _is_traced(x)]


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and trees.is_array(x)

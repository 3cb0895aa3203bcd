"""The `at` argument: which paths under a target a hook applies to."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Self

from jhooks._core.functions.functions import Function
from jhooks._core.selectors.parts import ANY_METHOD, AsClass, At, Part, Syntax, parse, show
from jhooks._jax import HookError

# Stands in for the module of a site that has none, such as a point. Classes and predicates need a
# module, so only a path or a glob can select such a site.
NAME_ONLY = object()


def names_of_parameter(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The paths by which `at` can select a parameter: its own, and each enclosing module's."""
    yield path, value
    while path:
        path, _, _ = path.rpartition(".")
        yield path, NAME_ONLY


@dataclasses.dataclass(frozen=True, eq=False)
class Selector:
    """A parsed `at`.

    Other code refers to its parts by index, since a part would keep the user's predicate alive.

    Attributes:
        is_default: Whether `at` was left out.
        is_lenient: Whether it is normal for parts to select nothing.
        listed_methods: The methods that were given as a list, for which the parts are repeated.
    """

    parts: tuple[Part, ...]
    is_default: bool
    is_lenient: bool = False
    listed_methods: tuple[str, ...] = ()

    @classmethod
    def parse(cls, at: At = None, as_class: AsClass = None, syntax: Syntax = Syntax.PATHS) -> Self:
        """Parses `at`, where None selects the target itself."""
        parts = tuple(parse("" if at is None else at, as_class, syntax))
        if not parts:
            raise HookError("`at` is empty, so it selects nothing. Name a path, or leave it out.")
        return cls(parts, is_default=at is None)

    def on_methods(self, methods: Sequence[str]) -> Self:
        """This selector for each of `methods`, in a hook whose own method is `__call__`."""
        parts = []
        for part in self.parts:
            # A hook on `__call__` sees the function calls of every method.
            if part.method or (part.function and "__call__" in methods):
                parts.append(part)
                continue
            for method in methods:
                own = None if method == "__call__" else method
                parts.append(dataclasses.replace(part, method=own))
        return dataclasses.replace(self, parts=tuple(parts), listed_methods=tuple(methods))

    def hits(self, path: str, module: Any, among: Iterable[int] | None = None) -> set[int]:
        """The indices of the parts that select `module` at `path`, or the calls that it makes."""
        has_module = module is not NAME_ONLY
        parts = self.parts
        return {
            i
            for i in (range(len(parts)) if among is None else among)
            if (has_module or parts[i].is_path) and parts[i].test(path, module)
        }

    def hits_behind_bridge(self, path: str, module: Any, among: Iterable[int]) -> set[int]:
        """`hits`, for a module of another library than the one that a predicate was written for."""
        found = set()
        for i in among:
            try:
                found |= self.hits(path, module, [i])
            except Exception as error:
                raise HookError(
                    f"at={self.parts[i]} raised {type(error).__name__} for a module behind a "
                    f"bridge, of class {type(module).__name__}. Have the predicate test the "
                    "module's class first."
                ) from error
        return found

    def misses(self, hits: Set[int]) -> list[Part]:
        """The parts to report as selecting nothing, given the indices of those that did select."""
        if not hits:
            return list(self.parts)
        # An entry with two meanings is found if either of them is.
        found = {id(self.parts[i].given) for i in hits}
        missed = [part for part in self.parts if id(part.given) not in found]
        # Once anything is selected, a class or predicate that adds nothing is no mistake.
        missed = [part for part in missed if part.spellings or part.function]
        unmet = set(self.listed_methods) - {ANY_METHOD, *(self.parts[i].method for i in hits)}
        return missed or [part for part in self.parts if part.method in unmet]

    def behind_bridge(self, path: str, method: str) -> set[int]:
        """The indices of the parts that could select something behind a bridge at `path`."""

        def is_only_the_bridge(part: Part) -> bool:
            is_on_call = not part.function and (part.method or method) == "__call__"
            return is_on_call and path in (part.plain_paths or ())

        return {
            i
            for i, part in enumerate(self.parts)
            if part.may_select_inside(path) and not is_only_the_bridge(part)
        }

    @functools.cached_property
    def parts_by_function(self) -> Mapping[Function | None, list[int]]:
        """The indices of the parts that name each function. Under None are those that name none."""
        indices = collections.defaultdict(list)
        for i, part in enumerate(self.parts):
            indices[part.function].append(i)
        return dict(indices)

    @functools.cached_property
    def functions(self) -> frozenset[Function]:
        return frozenset(part.function for part in self.parts if part.function)

    @functools.cached_property
    def has_methods(self) -> bool:
        return any(part.method for part in self.parts)

    @functools.cached_property
    def has_call_numbers(self) -> bool:
        return any(part.call is not None for part in self.parts)

    @functools.cached_property
    def plain_paths(self) -> frozenset[str] | None:
        """All the paths that it can select, or None if it has a glob, a class or a predicate."""
        if any(part.plain_paths is None for part in self.parts):
            return None
        return frozenset(path for part in self.parts for path in part.plain_paths or ())

    @functools.cached_property
    def classes(self) -> list[type]:
        return [part.given for part in self.parts if isinstance(part.given, type)]

    def __str__(self) -> str:
        return show(self.parts)

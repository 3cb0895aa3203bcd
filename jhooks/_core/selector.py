"""The `at` argument: which paths under a target a hook applies to."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence, Set
from typing import Any, Self

from jhooks._core import function_names
from jhooks._core.paths import normalise
from jhooks._jax import HookError, accepts, describe
from jhooks._jax.functions import Function


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calls:
    """What `jhooks.calls` returns."""

    function: Function
    name: str
    at: "At"

    def __repr__(self) -> str:
        return f"calls({self.name}, at={Selector.parse(self.at, lambda cls: cls)})"


Predicate = Callable[[str, Any], object]
At = str | type | Predicate | Calls | Sequence["At"] | None
AsClass = Callable[[type], type] | None
# Stands in for the module of a site that has none, such as a point. Classes and predicates need a
# module, so only a path or a glob can select such a site.
NAME_ONLY = object()


def _glob(pattern: str) -> Predicate:
    """A test of paths, in which `*` stays within one name and `**` crosses dots."""
    if "*" not in pattern:
        return lambda path, _: path == pattern
    if pattern == "**":
        return lambda path, _: True

    def segment(text: str) -> str:
        if text == "**":
            return r"(?:\.[^.]+)*"
        return r"\." + re.escape(text).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")

    # `**` may match no name at all, which must not leave a dot over. So each name carries the dot
    # before it, in the regex and in the path alike.
    regex = re.compile("".join(map(segment, pattern.split("."))))
    return lambda path, _: regex.fullmatch("." + path if path else "")


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One meaning of an entry of `at`.

    A string with a colon may have two: the calls of a function, and a module or point of that name.

    Attributes:
        given: The entry as the user wrote it. Its meanings share this object.
        test: Tells whether a module at a path is selected.
        spellings: For a path or glob, its normalised form and the form that was given. Both are
            tried, because a module's own name may have a slash in it.
        plain_paths: If `test` accepts only certain paths, those.
        function: If given, the part selects that function's calls by the modules that pass `test`.
        name: The name of that function in paths.
        number: If given, only the call with this number is selected.
        problem: Why a string with a colon names no function.
        is_typo: Whether that string was clearly meant to name a function.
    """

    given: Any
    test: Predicate
    spellings: tuple[str, ...] = ()
    plain_paths: tuple[str, ...] | None = None
    function: Function | None = None
    name: str = ""
    number: int | None = None
    problem: str = ""
    is_typo: bool = False

    @property
    def is_path(self) -> bool:
        return bool(self.spellings)

    @property
    def advice(self) -> str:
        """What may be wrong with this part, for the message when it selects nothing."""
        if self.problem:
            return self.problem
        if not isinstance(self.given, str):
            return ""
        numbered_module = r"#\d+:" if self.function else r"#\d+$"
        if re.search(numbered_module, self.given):
            return "Only a function's calls can be selected by number."
        if self.function:
            return function_names.other_spellings(self.name)
        modules, _, name = self.given.rpartition(".")
        if name in function_names.usual():
            return f"For a function's calls, write '{modules or '**'}:{name}'."
        return ""

    def __str__(self) -> str:
        if isinstance(self.given, str | Calls):
            return repr(self.given)
        return describe(self.given)


def _path_part(at: str) -> Part:
    spellings = tuple(dict.fromkeys([normalise(at), at]))
    globs = [_glob(spelling) for spelling in spellings]
    return Part(
        given=at,
        test=lambda path, module: any(glob(path, module) for glob in globs),
        spellings=spellings,
        plain_paths=None if "*" in at else spellings,
    )


def _colon_parts(at: str) -> Iterator[Part]:
    """Parses "modules:function#number", which may also be the real name of a module or point."""
    modules, _, call = at.rpartition(":")
    name, hash_sign, number = call.partition("#")
    try:
        if hash_sign and not number.isdecimal():
            raise HookError("Calls are numbered from 0, as in ':einsum#1'.")
        function = function_names.find(name)
    except HookError as error:
        # Something may yet have this name, so the error is kept for when nothing is selected.
        fix = _fix_for_function(modules, name, suffix=hash_sign + number)
        is_typo = modules in ("", "**") or function_names.is_misspelt(name)
        yield dataclasses.replace(_path_part(at), problem=f"{error} {fix}", is_typo=is_typo)
    else:
        of_modules = _path_part(modules)
        yield Part(
            given=at,
            test=of_modules.test,
            plain_paths=of_modules.plain_paths,
            function=function,
            name=name,
            number=int(number) if number else None,
        )
        yield _path_part(at)


def _fix_for_function(modules: str, name: str, suffix: str) -> str:
    near = None if function_names.is_known(name) else function_names.closest(name)
    if not near:
        return "For another function use jhooks.calls(fn), and for a module's method `method=`."
    corrected = f"{modules}:{near}{suffix}"
    return f"Write {corrected!r}, or for another function use jhooks.calls(fn)."


def _parts(at: Any, as_class: AsClass, with_functions: bool) -> Iterator[Part]:
    if isinstance(at, str):
        if with_functions and ":" in at:
            yield from _colon_parts(at)
        else:
            yield _path_part(at)
    elif isinstance(at, list | tuple | set | frozenset):
        for entry in at:
            yield from _parts(entry, as_class, with_functions)
    elif isinstance(at, Calls) and with_functions:
        for part in Selector.parse(at.at, as_class).parts:
            yield Part(
                given=at,
                test=part.test,
                plain_paths=part.plain_paths,
                function=at.function,
                name=at.name,
            )
    elif isinstance(at, type) and as_class:
        cls = as_class(at)
        yield Part(given=cls, test=lambda _, module: isinstance(module, cls))
    elif _is_predicate(at):
        yield Part(given=at, test=at)
    else:
        raise _refusal(at, as_class, with_functions)


def _is_function(at: object) -> bool:
    return callable(at) and not isinstance(at, type)


def _is_predicate(at: Any) -> bool:
    # A function of JAX's, such as `jnp.dot`, may take two arguments too, but is never meant as one.
    return _is_function(at) and accepts(at, 2) and not function_names.name_of(at)


def _refusal(at: object, as_class: AsClass, with_functions: bool) -> HookError:
    classes = "a module class, " if as_class else ""
    fix = f"Use a dotted path, a glob, {classes}a predicate (path, module), or a list of these."
    if not (_is_function(at) and with_functions):
        return HookError(f"Cannot select by {at!r}. {fix}")
    name = function_names.name_of(at)
    spelling = repr(f"**:{name}") if name else f"jhooks.calls({getattr(at, '__name__', 'fn')})"
    return HookError(
        f"Cannot select by the bare function {describe(at)}. {fix} For the calls of that function, "
        f"write at={spelling}."
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Selector:
    """A parsed `at`.

    Other code refers to its parts by index, since a part would keep the user's predicate alive.
    """

    parts: tuple[Part, ...]
    is_default: bool
    is_lenient: bool = False  # Whether it is normal for parts to select nothing.

    @classmethod
    def parse(cls, at: At = None, as_class: AsClass = None, with_functions: bool = False) -> Self:
        """Parses `at`, where None selects the target itself.

        `as_class` checks and normalises a class. Without it, classes are refused. Without
        `with_functions`, so are function calls, and a colon is just part of a name.
        """
        parts = tuple(_parts("" if at is None else at, as_class, with_functions))
        if not parts:
            raise HookError("`at` is empty, so it selects nothing. Name a path, or leave it out.")
        return cls(parts, is_default=at is None)

    def hits(self, path: str, module: Any) -> set[int]:
        """The indices of the parts that select `module` at `path`, or the calls that it makes."""
        has_module = module is not NAME_ONLY
        return {
            i
            for i, part in enumerate(self.parts)
            if (has_module or part.is_path) and part.test(path, module)
        }

    def misses(self, hits: Set[int]) -> list[Part]:
        """The parts to report as selecting nothing, given the indices of those that did select."""
        if not hits:
            return list(self.parts)
        # An entry with two meanings is found if either of them is.
        found = {id(self.parts[i].given) for i in hits}
        missed = [part for part in self.parts if id(part.given) not in found]
        # Once anything is selected, a class or predicate that adds nothing is no mistake.
        return [part for part in missed if part.is_path or part.function]

    @functools.cached_property
    def functions(self) -> frozenset[Function]:
        return frozenset(part.function for part in self.parts if part.function)

    @functools.cached_property
    def plain_paths(self) -> frozenset[str] | None:
        """All the paths that it can select, or None if it has a glob, a class or a predicate."""
        if any(part.plain_paths is None for part in self.parts):
            return None
        return frozenset(path for part in self.parts for path in part.plain_paths or ())

    @property
    def classes(self) -> list[type]:
        return [part.given for part in self.parts if isinstance(part.given, type)]

    def __str__(self) -> str:
        # An entry with two meanings is shown once.
        entries = {id(part.given): str(part) for part in self.parts}
        text = ", ".join(entries.values())
        return text if len(entries) == 1 else f"[{text}]"

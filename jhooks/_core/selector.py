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
NAME_ONLY = object()  # In place of a module: only a path or glob can select this.


def _glob(pattern: str) -> Predicate:
    if "*" not in pattern:
        return lambda path, _: path == pattern
    if pattern == "**":
        return lambda path, _: True

    def segment(text: str) -> str:
        if text == "**":
            return r"(?:\.[^.]+)*"
        return r"\." + re.escape(text).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")

    regex = re.compile("".join(map(segment, pattern.split("."))))
    return lambda path, _: regex.fullmatch(path and "." + path)


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One meaning of an entry of `at`. A string with a colon may have two.

    Attributes:
        spellings: Of a path. A module's own name may have a slash in it.
        function: If given, it selects the calls of that by the modules that pass `test`.
        name: What paths call that function.
        number: If given, only that call of it.
        problem: Why a string with a colon names no function.
        is_typo: Whether it is beyond doubt that it was meant to.
    """

    given: Any
    test: Predicate
    spellings: tuple[str, ...] = ()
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
        """What may be wrong with it, if it selects nothing."""
        if self.problem or not isinstance(self.given, str):
            return self.problem
        if re.search(r"#\d+:" if self.function else r"#\d+$", self.given):
            return "Only a function's calls can be selected by number."
        modules, _, name = self.given.rpartition(".")
        is_function = name in function_names.usual()
        return f"For a function's calls, write '{modules or '**'}:{name}'." if is_function else ""

    def __str__(self) -> str:
        return repr(self.given) if isinstance(self.given, str | Calls) else describe(self.given)


def _path(at: str) -> Part:
    spellings = tuple(dict.fromkeys([normalise(at), at]))
    globs = list(map(_glob, spellings))
    return Part(at, lambda path, _: any(glob(path, _) for glob in globs), spellings)


def _with_colon(at: str) -> Iterator[Part]:
    """The calls of a function, and any module or point that really has this name."""
    modules, _, call = at.rpartition(":")
    name, is_numbered, number = call.partition("#")
    try:
        if is_numbered and not number.isdecimal():
            raise HookError("Calls are numbered from 0, as in ':einsum#1'.")
        function = function_names.find(name)
    except HookError as error:
        near = not function_names.is_known(name) and function_names.closest(name)
        fix = f" Write {f'{modules}:{near}{is_numbered}{number}'!r}, or" if near else ""
        problem = f"{error}{fix} {'for' if fix else 'For'} another function use jhooks.calls(fn)."
        is_typo = modules in ("", "**") or function_names.is_misspelt(name)
        yield dataclasses.replace(_path(at), problem=problem, is_typo=is_typo)
    else:
        yield Part(at, _path(modules).test, (), function, name, int(number) if number else None)
        yield _path(at)


def _parts(at: Any, as_class: AsClass, with_functions: bool) -> Iterator[Part]:
    if isinstance(at, str):
        yield from _with_colon(at) if with_functions and ":" in at else [_path(at)]
    elif isinstance(at, list | tuple | set | frozenset):
        for entry in at:
            yield from _parts(entry, as_class, with_functions)
    elif isinstance(at, Calls) and with_functions:
        for part in Selector.parse(at.at, as_class).parts:
            yield Part(at, part.test, (), at.function, at.name)
    elif isinstance(at, type) and as_class:
        cls = as_class(at)
        yield Part(cls, lambda _, module: isinstance(module, cls))
    elif _is_function(at) and accepts(at, 2) and not function_names.name_of(at):
        yield Part(at, at)
    else:
        raise _refusal(at, as_class, with_functions)


def _is_function(at: Any) -> bool:
    return callable(at) and not isinstance(at, type)


def _refusal(at: Any, as_class: AsClass, with_functions: bool) -> HookError:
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
    """A parsed `at`. Its parts go by their positions, which hold no reference to a predicate."""

    parts: tuple[Part, ...]
    is_default: bool
    is_lenient: bool = False  # Whether it is normal for parts to select nothing.

    @classmethod
    def parse(cls, at: At = None, as_class: AsClass = None, with_functions: bool = False) -> Self:
        """`as_class` checks and normalises a class; without it, classes are refused."""
        parts = tuple(_parts("" if at is None else at, as_class, with_functions))
        if not parts:
            raise HookError("`at` is empty, so it selects nothing. Name a path, or leave it out.")
        return cls(parts, at is None)

    def hits(self, path: str, module: Any) -> set[int]:
        """The parts that select `module` at `path`, or the calls that it makes."""
        return {
            i
            for i, part in enumerate(self.parts)
            if (part.is_path or module is not NAME_ONLY) and part.test(path, module)
        }

    def misses(self, hits: Set[int]) -> list[Part]:
        """Every part if there are no `hits`, and otherwise the paths and functions without one."""
        found = {id(self.parts[i].given) for i in hits}
        missed = [part for part in self.parts if id(part.given) not in found]
        return [part for part in missed if not hits or part.is_path or part.function]

    @functools.cached_property
    def functions(self) -> frozenset[Function]:
        return frozenset(part.function for part in self.parts if part.function)

    @property
    def classes(self) -> list[type]:
        return [part.given for part in self.parts if isinstance(part.given, type)]

    def __str__(self) -> str:
        entries = {id(part.given): str(part) for part in self.parts}.values()
        return ", ".join(entries) if len(entries) == 1 else f"[{', '.join(entries)}]"

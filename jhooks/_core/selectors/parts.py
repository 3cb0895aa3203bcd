"""Parses each entry of `at` into its meanings. A string is a `Key`, whose path may be a glob."""

import dataclasses
import enum
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jhooks._core.functions import function_names
from jhooks._core.functions.functions import Function
from jhooks._core.selectors.keys import Key
from jhooks._core.selectors.paths import normalise
from jhooks._jax import HookError, accepts, describe

ANY_METHOD = "*"  # As a part's method, it selects the calls of them all.


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Calls:
    """What `jhooks.calls` returns."""

    function: Function
    name: str
    at: "At"

    def __repr__(self) -> str:
        return f"calls({self.name}, at={show(list(parse(self.at, lambda cls: cls)))})"


Predicate = Callable[[str, Any], object]
At = str | type | Predicate | Calls | Sequence["At"] | None
AsClass = Callable[[type], type] | None


class Syntax(enum.Enum):
    """What a string may name. A sign that has no meaning is just part of a name."""

    PATHS = enum.auto()  # Of parameters, for example.
    POINTS = enum.auto()  # A path and a number.
    CALLS = enum.auto()  # Methods and functions too.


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

    A string such as "a:relu" or "a#1" has two, since a module or point may have that very name.

    Attributes:
        given: The entry as the user wrote it. Its meanings share this object.
        test: Tells whether a module at a path is selected.
        spellings: For a path or glob, its normalised form and the form that was given. Both are
            tried, because a module's own name may have a slash in it.
        is_path: Whether it can select a site that has only a name, such as a point.
        method: If given, the part selects that method in place of the hook's own.
        call: If given, only the call of the module with this number is selected.
        function: If given, the part selects that function's calls by the modules that pass `test`.
        name: The name of that function in paths.
        number: If given, only the call of the function with this number is selected.
        problem: Why the string is no more than a name, though it has a colon or a hash sign.
        is_typo: Whether that string was clearly meant to name a function.
    """

    given: Any
    test: Predicate
    spellings: tuple[str, ...] = ()
    is_path: bool = False
    method: str | None = None
    call: int | None = None
    function: Function | None = None
    name: str = ""
    number: int | None = None
    problem: str = ""
    is_typo: bool = False

    @property
    def plain_paths(self) -> tuple[str, ...] | None:
        """If `test` accepts only certain paths, those."""
        is_plain = self.spellings and "*" not in self.spellings[0]
        return self.spellings if is_plain else None

    def may_select_inside(self, path: str) -> bool:
        """Whether it could select the module at `path` or one inside, whatever those are."""
        names = path.split(".") if path else []
        return not self.spellings or any(_may_continue(names, glob) for glob in self.spellings)

    @property
    def advice(self) -> str:
        """What may be wrong with this part, for the message when it selects nothing."""
        if self.problem:
            return self.problem
        if not isinstance(self.given, str):
            return ""
        if self.function:
            return function_names.other_spellings(self.name)
        modules, _, name = self.given.rpartition(".")
        if name in function_names.usual():
            return f"For a function's calls, write '{Key(modules or '**', function=name)}'."
        return ""

    def __str__(self) -> str:
        if isinstance(self.given, str | Calls):
            return repr(self.given)
        return describe(self.given)


def _may_continue(names: list[str], glob: str) -> bool:
    """Whether `glob` matches some path that begins with `names`."""
    patterns = glob.split(".") if glob else []
    for name, pattern in zip(names, patterns, strict=False):
        if "**" in pattern:
            return True
        if not _glob(pattern)(name, None):
            return False
    return len(patterns) >= len(names)


def show(parts: Sequence[Part]) -> str:
    """The entries that `parts` were parsed from. One with two meanings is shown once."""
    entries = {id(part.given): str(part) for part in parts}
    text = ", ".join(entries.values())
    return text if len(entries) == 1 else f"[{text}]"


def parse(at: Any, as_class: AsClass, syntax: Syntax = Syntax.PATHS) -> Iterator[Part]:
    """`as_class` checks and normalises a class. Without it, classes are refused."""
    if isinstance(at, str):
        if syntax is Syntax.CALLS and ":" in at:
            yield from _function_parts(at)
        else:
            yield from _module_parts(at, syntax)
    elif isinstance(at, list | tuple | set | frozenset):
        for entry in at:
            yield from parse(entry, as_class, syntax)
    elif isinstance(at, Calls) and syntax is Syntax.CALLS:
        for part in parse("" if at.at is None else at.at, as_class, syntax):
            yield _calls_of(part, at, at.function, at.name)
    elif isinstance(at, type) and as_class:
        cls = as_class(at)
        yield Part(given=cls, test=lambda _, module: isinstance(module, cls))
    elif _is_predicate(at):
        yield Part(given=at, test=at)
    else:
        raise _refusal(at, as_class, syntax)


def _path_part(at: str) -> Part:
    spellings = tuple(dict.fromkeys([normalise(at), at]))
    globs = [_glob(spelling) for spelling in spellings]
    return Part(
        given=at,
        test=lambda path, module: any(glob(path, module) for glob in globs),
        spellings=spellings,
        is_path=True,
    )


def _module_parts(at: str, syntax: Syntax) -> Iterator[Part]:
    """Parses "path.method()#number", which may also be the real name of a module or point."""
    key = Key.parse(at, has_function=False)
    has_syntax = key.path != at and not key.backward_pass
    if has_syntax and syntax is Syntax.POINTS:  # A point has no methods.
        key = Key(str(key.unnumbered), call=key.call)
    if has_syntax and key.path != at and syntax is not Syntax.PATHS:
        part = _path_part(key.path)
        yield dataclasses.replace(
            part, given=at, is_path=not key.method, method=key.method, call=key.call
        )
        yield _path_part(at)
    elif "#" in at and syntax is not Syntax.PATHS:
        problem = "Calls are numbered from 0, after the whole path, as in 'block.fc#1'."
        yield dataclasses.replace(_path_part(at), problem=problem)
    else:
        yield _path_part(at)


def _calls_of(modules: Part, given: Any, function: Function, name: str) -> Part:
    return dataclasses.replace(modules, given=given, is_path=False, function=function, name=name)


def _function_parts(at: str) -> Iterator[Part]:
    """Parses "modules:function#number", which may also be the real name of a module or point."""
    key = Key.parse(at)
    modules = str(Key(key.path, key.method, key.call))
    name = key.function or ""
    try:
        if "#" in name or key.backward_pass:
            raise HookError("Calls are numbered from 0, as in ':einsum#1'.")
        function = function_names.find(name)
    except HookError as error:
        # Something may yet have this name, so the error is kept for when nothing is selected.
        fix = _fix_for_function(key)
        is_typo = modules in ("", "**") or function_names.is_misspelt(name)
        for part in _module_parts(at, Syntax.CALLS):
            yield dataclasses.replace(part, problem=f"{error} {fix}", is_typo=is_typo)
    else:
        for of_modules in _module_parts(modules, Syntax.CALLS):
            part = _calls_of(of_modules, at, function, name)
            yield dataclasses.replace(part, number=key.function_call)
        yield _path_part(at)


def _fix_for_function(key: Key) -> str:
    name = key.function or ""
    near = None if function_names.is_known(name) else function_names.closest(name)
    if not near:
        return (
            "For another function use jhooks.calls(fn), and for a module's method `method=`, or a "
            "path such as 'embedder.encode()'."
        )
    corrected = str(dataclasses.replace(key, function=near))
    return f"Write {corrected!r}, or for another function use jhooks.calls(fn)."


def _is_function(at: object) -> bool:
    return callable(at) and not isinstance(at, type)


def _is_predicate(at: Any) -> bool:
    # A function of JAX's, such as `jnp.dot`, may take two arguments too, but is never meant as one.
    return _is_function(at) and accepts(at, 2) and not function_names.name_of(at)


def _refusal(at: object, as_class: AsClass, syntax: Syntax) -> HookError:
    classes = "a module class, " if as_class else ""
    fix = f"Use a dotted path, a glob, {classes}a predicate (path, module), or a list of these."
    if not (_is_function(at) and syntax is Syntax.CALLS):
        return HookError(f"Cannot select by {at!r}. {fix}")
    name = function_names.name_of(at)
    spelling = repr(f"**:{name}") if name else f"jhooks.calls({getattr(at, '__name__', 'fn')})"
    return HookError(
        f"Cannot select by the bare function {describe(at)}. {fix} For the calls of that function, "
        f"write at={spelling}."
    )

"""The functions that a selector can name after its colon."""

import difflib
import functools
from collections.abc import Iterable
from types import ModuleType

import jax

from jhooks._core.functions.functions import Function
from jhooks._jax import HookError
from jhooks._jax.types import Run

_NAMESPACES = {"nn": jax.nn, "numpy": jax.numpy, "lax": jax.lax}


def _functions(*namespaces: ModuleType) -> dict[str, Run]:
    """The public functions by name. If two share a name, the earlier namespace wins."""
    functions = {}
    for namespace in reversed(namespaces):
        for name, member in vars(namespace).items():
            is_function = callable(member) and not isinstance(member, type)
            if is_function and not name.startswith("_"):
                functions[name] = member
    return functions


_BARE = _functions(*_NAMESPACES.values())
# Newer JAX has a `jax.numpy.top_k` too. A name must mean the same on every supported version.
_BARE["top_k"] = jax.lax.top_k
_QUALIFIED = {
    f"{prefix}.{name}": function
    for prefix, namespace in _NAMESPACES.items()
    for name, function in _functions(namespace).items()
}
_ALL = _BARE | _QUALIFIED
# An operator such as `/` calls one function of `jax.numpy`, which may have other names.
_OPERATORS = {
    "divide": ("/", "true_divide"),
    "pow": ("**", "power"),
    "bitwise_not": ("~", "invert"),
    "bitwise_invert": ("~", "invert"),
    "bitwise_left_shift": ("<<", "left_shift"),
    "bitwise_right_shift": (">>", "right_shift"),
    "div": ("/", "true_divide"),
}
_USUAL = [*_functions(jax.nn), "einsum", "dot_general"]
_OF_ARRAYS = {id(fn) for fn in _ALL.values()} - {id(_ALL[name]) for name in _USUAL}
# These run the model's own code, whose calls are to be listed in their place.
_CONTROL_FLOW = {
    *("scan", "while_loop", "fori_loop", "map", "associative_scan", "cond", "switch"),
    *("platform_dependent", "composite", "custom_root", "custom_linear_solve"),
    *("vectorize", "apply_along_axis", "apply_over_axes", "piecewise", "fromfunction"),
}


@functools.cache
def usual() -> list[str]:
    """The functions that a summary lists, each by one name."""
    return [name for name in _USUAL if name_of(_ALL[name]) == name]


@functools.cache
def operators() -> list[str]:
    """The other functions that a summary lists on request, each by one name."""
    names = [name for name, fn in _ALL.items() if name_of(fn) == name and name not in _USUAL]
    names = [name for name in names if name.removeprefix("lax.") not in _CONTROL_FLOW]
    return [name for name in names if Function.can_reach(_ALL[name])]


def has_operators(functions: Iterable[Function]) -> bool:
    """Whether a model could call one of `functions` by an operator or a method of an array."""
    return any(id(function.fn) in _OF_ARRAYS for function in functions)


def find(name: str) -> Function:
    if name not in _ALL:
        raise HookError(f"There is no function {name!r} in jax.nn, jax.numpy or jax.lax.")
    return Function.of(_ALL[name])


def closest(name: str) -> str | None:
    """The function that `name` may be a misspelling of. The usual ones are preferred."""
    near = difflib.get_close_matches(name, _USUAL, cutoff=0.7)
    near += difflib.get_close_matches(name, _ALL, cutoff=0.7)
    return next((other for other in near if other != name), None)


def is_misspelt(name: str) -> bool:
    """Whether `name` is very close to that of one of the usual functions."""
    return bool(difflib.get_close_matches(name, _USUAL, cutoff=0.8))


def name_of(fn: object, is_bare: bool = False) -> str | None:
    """The name by which a selector finds `fn`, with a namespace only if it needs one."""
    names = [name for name, function in _BARE.items() if function is fn]
    if not names and not is_bare:
        names = [name for name, function in _QUALIFIED.items() if function is fn]
    if not names:
        return None
    # A function may have aliases, as `silu` has `swish`. Its own name is preferred.
    own_name = getattr(fn, "__name__", None)
    return next((name for name in names if name.rpartition(".")[2] == own_name), names[0])


def other_spellings(name: str) -> str:
    """For a function that is never called, a sentence on those that the user may have meant."""
    if name in _OPERATORS:
        operator, called = _OPERATORS[name]
        return f"The operator {operator} calls {called}: write ':{called}'."
    _, _, bare = name.rpartition(".")
    spellings = [f"{prefix}.{bare}" for prefix in _NAMESPACES]
    namesakes = [other for other in spellings if _ALL.get(other, _ALL[name]) is not _ALL[name]]
    if not namesakes:
        return ""
    return (
        f"jax.{namesakes[0]} is another function: for that, write ':{namesakes[0]}'. "
        "summary(..., operators=True) lists the calls that each module makes."
    )


def is_known(name: str) -> bool:
    return name in _ALL

"""A shallow look at the variables that a hook reads, for warnings alone."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

from jhooks._jax import closures, trees
from jhooks._jax.errors import is_library

UNBOUND = object()


class Variable(NamedTuple):
    """A closure variable or a global, or an item or attribute of one.

    Attributes:
        value: What it was when it was found.
        lookup: Gives what it is now.
        is_member: Whether it is an item or an attribute.
    """

    name: str
    value: Any
    lookup: Callable[[], Any]
    is_member: bool

    def current(self) -> Any:
        with contextlib.suppress(AttributeError, LookupError, ValueError):
            return self.lookup()
        return UNBOUND


def _function_behind(x: object) -> types.FunctionType | None:
    """The user's function that runs when `x` is called."""
    if isinstance(x, functools.partial):
        return _function_behind(x.func)
    if isinstance(x, types.MethodType):
        return _function_behind(x.__func__)
    if isinstance(x, types.FunctionType):
        return x if closures.is_users(x) else _function_behind(getattr(x, "__wrapped__", None))
    if callable(x) and not isinstance(x, type) and not trees.is_opaque(x):
        call = type(x).__call__
        is_python = isinstance(call, types.FunctionType) and closures.is_users(call)
        return _function_behind(call if is_python else getattr(x, "__wrapped__", None))
    return None


def _bound_arguments(hook: Any) -> Iterator[Variable]:
    """What a hook that is not a plain function passes to its function. These cannot be rebound."""
    if isinstance(hook, functools.partial):
        yield from _bound_arguments(hook.func)
        given = [("its argument", x) for x in (*hook.args, *hook.keywords.values())]
    elif isinstance(hook, types.FunctionType):
        given = [("its argument", x) for x in hook.__defaults__ or ()]
    else:
        given = [("self", getattr(hook, "__self__", hook))]
    for name, value in given:
        yield Variable(name, value, functools.partial(lambda x: x, value), is_member=False)


def _named_by(fn: types.FunctionType) -> Iterator[Variable]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        for value in closures.cell_contents(cell):
            yield Variable(name, value, functools.partial(getattr, cell, "cell_contents"), False)
    for name, value in closures.named_globals(fn).items():
        yield Variable(name, value, functools.partial(fn.__globals__.__getitem__, name), False)


def _members(variable: Variable, names: Set[str]) -> Iterator[Variable]:
    """One level of a variable's items or attributes: those with one of `names`, if any has one."""
    holder = variable.value
    if isinstance(holder, dict | list) and len(holder) <= closures.BULK:
        keys = list(holder) if isinstance(holder, dict) else list(range(len(holder)))
        for key in [key for key in keys if key in names] or keys:
            lookup = functools.partial(_item, holder, key)
            yield Variable(f"{variable.name}[{key!r}]", lookup(), lookup, is_member=True)
    elif not is_library(type(holder).__module__):
        for key, value in list(getattr(holder, "__dict__", {}).items()):
            # NNX's transforms put new arrays into a module at each call, with the same numbers.
            is_comparable = not trees.is_opaque(holder) or isinstance(value, int | float)
            if key in names and is_comparable:
                lookup = functools.partial(vars(holder).__getitem__, key)
                yield Variable(f"{variable.name}.{key}", value, lookup, is_member=True)


def _item(container: Any, key: Any) -> Any:
    """`container[key]`, but a `defaultdict` does not get back a key that has gone."""
    if isinstance(container, dict) and key not in container:
        return UNBOUND
    return container[key]


def of(hook: object) -> list[Variable]:
    """The variables that `hook` names, and one level of their items and attributes.

    A function or method that it names counts as part of it, since hooks are often made by others.
    """
    variables = list(_bound_arguments(hook))
    functions = list(filter(None, [_function_behind(hook)]))
    names: set[str] = set()
    for fn in functions:  # The list grows as it is read.
        own_names = set(closures.names_in(fn.__code__))
        names |= own_names
        variables += _named_by(fn)
        called = [variable.value for variable in variables]
        called += [vars(type(x)).get(name) for x in called for name in own_names]
        for helper in map(_function_behind, called):
            # Helpers in other files are likely to be a library's, and to lead to ever more.
            if helper and helper not in functions and helper.__globals__ is fn.__globals__:
                functions.append(helper)
    members = [member for variable in variables for member in _members(variable, names)]
    return variables + members

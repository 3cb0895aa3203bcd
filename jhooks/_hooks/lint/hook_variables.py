"""A shallow look at the variables that a hook reads, for warnings alone."""

import contextlib
import dis
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Set
from typing import Any, NamedTuple

from jhooks._core.modules import libraries
from jhooks._jax import closures, trees
from jhooks._jax.errors import is_library

UNBOUND = object()
_TYPE_ATTRIBUTES = ("shape", "ndim", "size", "dtype", "sharding")


class Variable(NamedTuple):
    """A closure variable or a global, or an item or attribute of one.

    Attributes:
        value: What it was when it was found.
        lookup: Gives what it is now.
        is_member: Whether it is an item or an attribute.
        is_in_module: Whether it is an attribute of a module.
    """

    name: str
    value: Any
    lookup: Callable[[], Any]
    is_member: bool
    is_in_module: bool = False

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
    elif not (trees.is_opaque(holder) or is_library(type(holder).__module__)):
        for key, value in list(getattr(holder, "__dict__", {}).items()):
            if key in names:
                lookup = functools.partial(vars(holder).__getitem__, key)
                yield Variable(f"{variable.name}.{key}", value, lookup, is_member=True)


def _attribute_reads(code: types.CodeType) -> Iterator[tuple[str, str]]:
    """The pair `("a", "b")` for each `a.b` or `a[0].b` in `code`, but not for `a.b.shape`."""
    with_names = {*dis.hasname, *dis.hasfree, *dis.haslocal}
    named = [x for x in dis.get_instructions(code) if x.opcode in with_names]
    for i, (owner, load) in enumerate(itertools.pairwise(named)):
        asks_for_type = any(x.argval in _TYPE_ATTRIBUTES for x in named[i + 2 : i + 3])
        if load.opname in ("LOAD_ATTR", "LOAD_METHOD") and not asks_for_type:
            # One instruction may load two locals, of which the attribute is of the second.
            yield owner.argval[-1] if isinstance(owner.argval, tuple) else owner.argval, load.argval
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from _attribute_reads(const)


def _read_in_module(
    module: Variable, name: str, reads: Set[tuple[str, str]], seen: set[int]
) -> Iterator[Variable]:
    """The attributes that the code `reads` from a module which it calls `name`, at any depth.

    A module's attributes change all the time in training, so a name alone is not enough here.
    """
    seen.add(id(module.value))
    for key, value in list(getattr(module.value, "__dict__", {}).items()):
        is_item = str(key).isdecimal()
        if not is_item and (name, key) not in reads:
            continue
        lookup = functools.partial(getattr, module.value, str(key))
        member = Variable(f"{module.name}.{key}", value, lookup, is_member=True, is_in_module=True)
        if not libraries.is_module(value):
            yield member
        elif id(value) not in seen:
            yield from _read_in_module(member, name if is_item else key, reads, seen)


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
    modules = [variable for variable in variables if libraries.is_module(variable.value)]
    if modules:
        reads = {pair for fn in functions for pair in _attribute_reads(fn.__code__)}
        for module in modules:
            members += _read_in_module(module, module.name, reads, seen=set())
    return variables + members

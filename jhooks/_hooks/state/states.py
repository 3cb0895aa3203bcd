"""The states of one hook, by path: making, reading and assigning them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jhooks._core import Key
from jhooks._hooks.state import checkpoints, positions
from jhooks._hooks.state.addresses import Address, StateSlot, StateSlots
from jhooks._hooks.state.cells import Cell
from jhooks._jax import HookError, completely, meshes, trees
from jhooks._jax.types import PyTree


class Template(NamedTuple):
    """One state, without the axes of layers.

    Attributes:
        like: The state, with a `jax.ShapeDtypeStruct` for each array.
        make: Gives the arrays of the initial state.
        is_weak: Which of those were given as Python numbers.
    """

    like: PyTree
    make: Callable[[], Sequence[Any]]
    is_weak: Sequence[bool]

    @classmethod
    def of(cls, state: PyTree, who: str) -> "Template":
        """The template of a state that is given as it is. It keeps a copy."""
        with meshes.no_mesh():
            arrays = jax.tree.map(lambda x: meshes.copy(as_array(x, who)), state)
        return cls(types_of(arrays), lambda: jax.tree.leaves(arrays), weak_leaves(state))


class _TypedCell(NamedTuple):
    like: PyTree  # With the axes of layers.
    cell: Cell


def types_of(state: PyTree, leading: tuple[int, ...] = ()) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*leading, *x.shape), x.dtype), state)


def show(state: PyTree) -> str:
    """The types of a state, as in `{'mean': float32[3]}`."""

    class Text(str):
        __repr__ = str.__str__

    def describe(x: Any) -> Text:
        if trees.is_shaped(x):
            return Text(f"{x.dtype}[{','.join(map(str, x.shape))}]")
        return Text(type(x).__name__)

    return repr(jax.tree.map(describe, state))


def as_array(x: Any, who: str) -> jax.Array:
    """A leaf of an initial state. A Python number gets a fixed dtype, which the state keeps."""
    if not trees.is_number(x):
        raise HookError(
            f"{who} needs a `state` of arrays and numbers, but it holds a {type(x).__name__}. Use "
            "dicts, tuples or other pytrees of arrays."
        )
    if isinstance(x, jax.Array) and trees.is_key(x):
        return x
    return jnp.asarray(x, jax.typeof(x).dtype)


def weak_leaves(state: PyTree) -> list[bool]:
    return [jax.typeof(x).weak_type for x in jax.tree.leaves(state)]


def is_narrower(x: Any, dtype: Any) -> bool:
    """Whether `x` is a float or an integer, as `dtype` is, with fewer bits."""
    if not trees.is_array(x):
        return False
    kinds = jnp.floating, jnp.integer
    is_same_kind = any(jnp.issubdtype(x.dtype, k) and jnp.issubdtype(dtype, k) for k in kinds)
    return is_same_kind and x.dtype.itemsize < dtype.itemsize


def is_of_dtype(x: Any, dtype: Any) -> bool:
    """Whether `x` has that dtype, or is a Python number that takes it on."""
    if not trees.is_number(x):
        return False
    aval = jax.typeof(x)
    if aval.weak_type and not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jnp.result_type(x, dtype) == dtype
    return aval.dtype == dtype


def _by_name(state: PyTree) -> dict[tuple[str, ...], Any]:
    """A checkpoint may give a dict for a named tuple and a list for a tuple, but the same names."""
    leaves = jax.tree.leaves_with_path(state)
    return {tuple(trees.dotted([key]) for key in keys): leaf for keys, leaf in leaves}


class States:
    """What a hook that was given `state=` remembers.

    A path gets its cell when a program that uses it is compiled, or at an eager call. What is
    assigned before then waits, since only the program tells whether it has the right shape.

    Attributes:
        initial: The function that makes the initial state, or else the template of that.
        is_paused: Tells whether the hook is disabled.
        with_parameters: The sites that have been traced inside a module that has parameters.
    """

    def __init__(self, state: PyTree, who: str) -> None:
        self.initial = state if callable(state) else Template.of(state, who)
        self.is_paused: Callable[[], bool] = lambda: False
        self.with_parameters: set[Key] = set()
        self._who = who
        self._lock = threading.RLock()
        self._slots = StateSlots()
        self._entries: dict[StateSlot, _TypedCell] = {}
        self._assigned: set[str] = set()  # The names in the latest assignment.
        self._waiting: dict[str, PyTree] = {}
        self._holders = {"hook", "handle"}

    def open(
        self, who: str, address: Address, template: Template, leading: tuple[int, ...]
    ) -> Cell:
        """The cell of a site, for a call at which its state has those `leading` axes."""
        like = types_of(template.like, leading)
        with self._lock:
            slot = self._slots.find(who, address)
            if slot not in self._entries:
                self._add(who, slot, template, leading)
            entry = self._entries[slot]
        if entry.cell.leading != leading:
            how = f"with the leading axes {entry.cell.leading} and also {leading}"
            raise positions.two_layouts(who, how)
        if jax.tree.flatten(entry.like) != jax.tree.flatten(like):
            raise HookError(
                f"{who} has the state {show(entry.like)}, but for this call `state` makes "
                f"{show(like)}. Give it a type that suits every call, such as one without the "
                "batch axis."
            )
        return entry.cell

    def _add(self, who: str, slot: StateSlot, template: Template, leading: tuple[int, ...]) -> None:
        def make_initial() -> list[Any]:
            with jax.core.eval_context(), meshes.no_mesh():
                arrays = map(meshes.copy, template.make())  # A step may use a key up.
                return [jnp.broadcast_to(x, (*leading, *x.shape)) for x in arrays]

        like = types_of(template.like, leading)
        cell = Cell(who, leading, jax.tree.leaves(like), make_initial, self._lock, self.is_paused)
        path = self._slots.name_among(self._who, slot, self._assigned)
        if path is not None and path in self._waiting:
            cell.set(self._arrays(path, self._waiting[path], like))
        if not self._holders:
            cell.close()

        def add() -> None:
            self._entries[slot] = _TypedCell(like, cell)
            slot.assigned_as = path
            if path is not None:
                self._waiting.pop(path, None)

        completely(add)

    def _arrays(
        self, path: str, state: PyTree, like: PyTree, may_have_layers: bool = False
    ) -> list[Any]:
        """The arrays of an assigned state, which must have the types `like`."""
        given = _by_name(state)
        wanted = _by_name(like)

        def fits(x: Any, want: Any) -> bool:
            shape = np.shape(x)
            if may_have_layers:
                shape = shape[max(len(shape) - want.ndim, 0) :]
            return shape == want.shape and is_of_dtype(x, want.dtype)

        if given.keys() != wanted.keys() or not all(fits(given[k], wanted[k]) for k in wanted):
            raise HookError(
                f"{self._who} was assigned the state {show(state)} for {path!r}, but has "
                f"{show(like)} there. Assign arrays like those that `handle.state` gives."
            )
        arrays = [(given[name], want.dtype) for name, want in wanted.items()]
        with jax.core.eval_context(), meshes.no_mesh():
            return [jnp.asarray(x, dtype) if jax.typeof(x).weak_type else x for x, dtype in arrays]

    def read(self) -> dict[str, PyTree]:
        with self._lock:
            found = {}
            for slot, (like, cell) in self._entries.items():
                arrays = meshes.for_processes_of(cell.latest(wait=True), cell.mesh)
                found[self._slots.name(slot)] = jax.tree.unflatten(jax.tree.structure(like), arrays)
            for name, state in self._waiting.items():
                found[name] = checkpoints.over_all_devices(state)
        if not found and "hook" in self._holders:
            return checkpoints.not_lowered()
        with meshes.no_mesh():
            return {key: jax.tree.map(meshes.copy, x) for key, x in found.items()}

    def assign(self, states: Mapping[str, PyTree]) -> None:
        """Replaces every state. If one is refused, none is changed."""
        if not (isinstance(states, Mapping) and all(isinstance(path, str) for path in states)):
            raise HookError(
                f"{self._who} has a state for each path, so assign a dict from path to state, as "
                f"`handle.state` gives. Got {show(states)}."
            )
        for path, state in states.items():
            if not all(map(trees.is_number, jax.tree.leaves(state))):
                problem = f"was assigned the state {show(state)} for {path!r}"
                raise HookError(f"{self._who} {problem}. It must hold only arrays and numbers.")
            if any(getattr(x, "dtype", None) == np.dtype("V2") for x in jax.tree.leaves(state)):
                raise HookError(
                    f"{self._who} was assigned raw bytes for {path!r}, as np.savez makes of "
                    "bfloat16. Take `.view(jnp.bfloat16)` of them, or save with Orbax."
                )
        with meshes.no_mesh():
            copies = {path: jax.tree.map(meshes.copy, state) for path, state in states.items()}

        with self._lock:
            arrays = {}
            names = {}
            waiting = dict(copies)
            for slot, entry in self._entries.items():
                own = self._slots.name_among(self._who, slot, copies)
                if own is not None and own in waiting:
                    names[slot] = own
                    arrays[slot] = self._arrays(own, waiting.pop(own), entry.like)
            if isinstance(self.initial, Template):
                for name, state in waiting.items():
                    self._arrays(name, state, self.initial.like, may_have_layers=True)

            def replace() -> None:
                self._assigned = set(copies)
                self._waiting = waiting
                self._slots.forget_models()
                for slot, entry in self._entries.items():
                    entry.cell.set(arrays.get(slot))
                    slot.assigned_as = names.get(slot)

            completely(replace)

    def paths(self) -> tuple[list[str], list[str]]:
        """Those that the hook has run at, and those that have only been assigned."""
        with self._lock:
            return list(map(self._slots.name, self._entries)), list(self._waiting)

    def release(self, holder: str) -> None:
        """Once the "hook" is removed and the "handle" is gone, no one can read the states."""
        self._holders.discard(holder)
        if not self._holders:
            for entry in list(self._entries.values()):
                entry.cell.close()

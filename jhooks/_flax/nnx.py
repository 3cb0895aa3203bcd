"""NNX: wraps the methods of every module class, and finds the hooks of each call."""

import dataclasses
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from jhooks._core import registry
from jhooks._core.call import call
from jhooks._core.hook import Hook, Match, Target
from jhooks._core.selector import Selector
from jhooks._core.view import View
from jhooks._flax import compat, nnx_graph, nnx_marks
from jhooks._flax.nnx_marks import Place
from jhooks._jax import trees
from jhooks._jax.patches import Patches

_NNX_ITSELF = frozenset(nnx.List.__mro__ + nnx.Dict.__mro__)


def _is_method(name: str, value: Any) -> bool:
    """Whether a class attribute is a model's method, rather than part of NNX or Python."""
    if compat.is_internal(name) or (name.startswith("__") and name != "__call__"):
        return False
    is_unbound = isinstance(value, staticmethod | functools.partial)
    return callable(value) and hasattr(type(value), "__get__") and not is_unbound


def has_method(cls: type, name: str | None) -> bool:
    if name is None:
        return True
    for base in cls.__mro__:
        if name in vars(base):
            return base not in _NNX_ITSELF and _is_method(name, vars(base)[name])
    return False


class NnxTarget(Target):
    """One NNX object, and the copies made of it while it is marked."""

    cls = None
    is_global = False
    why_unmatched = (
        "An NNX target reaches that object and the copies made of it after registration. It "
        "misses a graphdef split earlier and nnx.cached_partial (register on the class, or split "
        "again), and a bound method taken earlier (call the module itself)."
    )

    def __init__(self, model: nnx.Module, selector: Selector, method: str | None) -> None:
        self.label = type(model).__name__
        self._marked = False
        found: dict[int, tuple[weakref.ref[nnx.Module], str]] = {}
        paths = []
        for *_, (path, module) in [[("", model)]] if selector.is_default else nnx_graph.walk(model):
            if has_method(type(module), method):
                paths.append(path)
                if selector(path, module):
                    found.setdefault(id(module), (weakref.ref(module), path))
        self._selected = list(found.values())
        if selector.misses():
            selector.seen = paths

    def attach(self, hook: Hook) -> None:
        if not self._marked:
            self._marked = True
            for ref, path in self._selected:
                if (module := ref()) is not None:
                    nnx_marks.add(module, hook.id, path)

    def detach(self, hook: Hook) -> None:
        # Unmarked, the model finds its unhooked programs again. But a hook disabled before its
        # first use stays marked: a step that returns a new model would otherwise lose it for good.
        if self._marked and (hook.matched or hook.status.removed):
            self._marked = False
            for ref, _ in self._selected:
                if (module := ref()) is not None:
                    nnx_marks.discard(module, hook.id)


@dataclasses.dataclass
class _Outermost:
    """The outermost call on this thread, since the last class-target hook was added."""

    model: nnx.Module
    considered: frozenset[int]
    places: dict[int, Place]
    is_whole: bool  # False if a hook was added during a call, so that `model` is only a part.

    @functools.cached_property
    def paths(self) -> dict[tuple[int, str], str]:
        """The full path of each module that an instance-target hook has marked."""
        return {
            mark: path
            for path, module in nnx_graph.named_modules(self.model)
            for mark in nnx_marks.own_hooks(module).items()
        }

    def place_of(self, module: nnx.Module) -> Place | None:
        return self.places.get(id(module)) or nnx_marks.inherited_place(module)


class _Thread(threading.local):
    outermost: _Outermost | None = None


_thread = _Thread()


def _covers(old: Place | _Outermost | None, considered: frozenset[int]) -> bool:
    return old is not None and (old.considered is considered or old.considered >= considered)


def _can_hook(cls: type, hook: Hook) -> bool:
    return hook.method is not None and has_method(cls, hook.method)


def _survey(
    module: nnx.Module, method: str, view: View, outermost: _Outermost
) -> list[tuple[nnx.Module, Place]]:
    """Decides which class-target hooks reach `module` and each module in it.

    Returns the places that copies need to know too.
    """
    considered = outermost.considered
    if module is outermost.model:
        lineages = list(nnx_graph.walk(module))
    else:  # No part of the model: an argument, or made during the call.
        above = (("", outermost.model),)
        lineages = list(nnx_graph.walk(module, f"<{type(module).__name__}>", above))
    modules = [lineage[-1] for lineage in lineages]
    if not any(view.candidates(type(m)) for _, m in (*lineages[0], *modules)):
        nowhere = Place("", (), considered)
        outermost.places = outermost.places | {id(m): nowhere for _, m in modules}
        return []
    found: dict[int, tuple[nnx.Module, str, dict[int, tuple[int, str, str]]]] = {}
    for lineage, (path, m) in zip(lineages, modules, strict=True):
        old = outermost.place_of(m) or Place(path, (), frozenset())
        _, _, hooks = found.setdefault(id(m), (m, path, {entry[0]: entry for entry in old.hooks}))
        for hook, *paths in view.select(lineage, functools.partial(_can_hook, type(m))):
            if hook.id not in old.considered:
                hooks.setdefault(hook.id, (hook.id, paths[0], paths[1]))
    if module is outermost.model and outermost.is_whole:
        view.report_misses(
            [(path, m) for path, m in modules if type(m) not in _NNX_ITSELF],
            lambda hook: hook.is_due_in(method),
        )
    places = [(m, Place(path, tuple(h.values()), considered)) for m, path, h in found.values()]
    outermost.places = outermost.places | {id(m): place for m, place in places}
    return places


@dataclasses.dataclass
class _Site:
    module: Any
    method: str
    outermost: _Outermost

    def matches(self, view: View) -> list[Match]:
        place = self.outermost.place_of(self.module) or Place("", (), frozenset())
        entries = list(place.hooks)
        for hook_id, relative in nnx_marks.own_hooks(self.module).items():
            full = self.outermost.paths.get((hook_id, relative), "")
            entries.append((hook_id, max(full, relative, key=len), relative))
        found = [
            Match(hook, path, relative)
            for hook_id, path, relative in entries
            if (hook := view.by_id.get(hook_id)) and hook.method == self.method
        ]
        if not _covers(place, view.class_hooks(nnx.Module)):  # A pre-hook has added some.
            found += view.select(
                [(place.path, self.module)],
                lambda hook: hook.method == self.method and hook.id not in place.considered,
            )
        return found

    def arrays(self) -> list[Any]:
        return [x for x in jax.tree.leaves(nnx.state(self.module, graph=True)) if trees.is_array(x)]

    def pack(self) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
        graphdef, state = nnx.split(self.module, graph=True)
        arrays, skeleton = trees.split(state, is_leaf=None)
        is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        original = (lambda: None) if is_traced else weakref.ref(self.module)

        def rebuild(arrays: Sequence[Any]) -> Any:
            module = original()
            return nnx.merge(graphdef, skeleton.fill(arrays)) if module is None else module

        return arrays, rebuild

    def stand_in(self) -> Any:
        graphdef, state = nnx.split(self.module, graph=True)
        arrays, skeleton = trees.split(state, is_leaf=None)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
        return nnx.merge(graphdef, skeleton.fill(shapes))


def _intercept(
    module: nnx.Module, method: str, body: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    view = registry.consult(counts=method == "__call__" or method in registry.view().methods)
    if not view.methods:
        return body(*args, **kwargs)
    considered = view.class_hooks(nnx.Module)
    enclosing = outermost = _thread.outermost
    if outermost is None or not _covers(outermost, considered):
        outermost = _Outermost(
            module, considered, enclosing.places if enclosing else {}, is_whole=not enclosing
        )
    known = outermost.places
    try:
        _thread.outermost = outermost
        site = _Site(module, method, outermost)
        is_lost = considered and not _covers(outermost.place_of(module), considered)
        if is_lost and (places := _survey(module, method, view, outermost)):
            with nnx_marks.placed(places):
                output = call(site, view, body, args, kwargs)
            if enclosing is None:
                nnx_marks.unplace_copies(output)
            return output
        return call(site, view, body, args, kwargs)
    finally:
        _thread.outermost, outermost.places = enclosing, known


def _wrapper(cls: Any, name: str, original: Any, is_inherited: bool) -> Callable[..., Any]:
    def method(*given: Any, **kwargs: Any) -> Any:
        if not (given and isinstance(given[0], cls)):  # A plain function, reached by the class.
            return original(*given, **kwargs)
        self, args = given[0], given[1:]
        if is_inherited:
            body = getattr(super(cls, self), name)
        else:
            body = original.__get__(self, type(self))
        # Only the version that the class resolves to fires hooks, so `super()` does not. The token
        # recognises it also beneath someone else's `functools.wraps`, such as `nnx.capture`'s.
        if getattr(getattr(type(self), name, None), "_jhooks_token", None) is not token:
            return body(*args, **kwargs)
        return _intercept(self, name, body, args, kwargs)

    functools.update_wrapper(method, original)
    token = method._jhooks_token = object()  # type: ignore[attr-defined]
    return method


def _patch_class(patches: Patches, cls: type) -> None:
    methods: dict[str, tuple[type, Any]] = {}
    for base in reversed(cls.__mro__):
        if base not in _NNX_ITSELF:
            methods |= {name: (base, value) for name, value in vars(base).items()}
    for name, (base, value) in methods.items():
        is_ours = base is cls or not issubclass(base, nnx.Module)  # Or from a plain mixin.
        # An annotated function is the default of a dataclass field.
        if is_ours and _is_method(name, value) and name not in inspect.get_annotations(base):
            patches.set(cls, name, _wrapper(cls, name, value, is_inherited=base is not cls))


def subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from subclasses(subclass)


def install(patches: Patches) -> None:
    def init_subclass(cls: Any, **kwargs: Any) -> None:
        super(nnx.Module, cls).__init_subclass__(**kwargs)
        _patch_class(patches, cls)

    # Every method of every class: any of them may be the call from which paths are counted.
    for cls in dict.fromkeys(subclasses(nnx.Module)):
        _patch_class(patches, cls)
    patches.set(nnx.Module, "__init_subclass__", classmethod(init_subclass))
    nnx_marks.install(patches)

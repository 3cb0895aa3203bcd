"""The signature of each kind of hook, for editors and type checkers."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

S = TypeVar("S")  # A hook's state. The hook must return one of the type that it takes.
InitialState = object  # A pytree of arrays, or a function that makes one.
Reduce = Callable[[Any], Any] | None


class ForwardPreHook(Protocol):
    def __call__(self, module: Any, args: Any, /) -> object: ...


class ForwardPreHookWithKwargs(Protocol):
    def __call__(self, module: Any, args: Any, kwargs: Any, /) -> object: ...


class ForwardHook(Protocol):
    def __call__(self, module: Any, args: Any, output: Any, /) -> object: ...


class ForwardHookWithKwargs(Protocol):
    def __call__(self, module: Any, args: Any, kwargs: Any, output: Any, /) -> object: ...


class BackwardPreHook(Protocol):
    def __call__(self, module: Any, grad_output: Any, /) -> object: ...


class BackwardHook(Protocol):
    def __call__(self, module: Any, grad_input: Any, grad_output: Any, /) -> object: ...


class ValueHook(Protocol):
    def __call__(self, value: Any, /) -> object: ...


class GradHook(Protocol):
    def __call__(self, grad: Any, /) -> object: ...


class StatefulForwardPreHook(Protocol[S]):
    def __call__(self, module: Any, args: Any, state: S, /) -> tuple[object, S]: ...


class StatefulForwardPreHookWithKwargs(Protocol[S]):
    def __call__(self, module: Any, args: Any, kwargs: Any, state: S, /) -> tuple[object, S]: ...


class StatefulForwardHook(Protocol[S]):
    def __call__(self, module: Any, args: Any, output: Any, state: S, /) -> tuple[object, S]: ...


class StatefulForwardHookWithKwargs(Protocol[S]):
    def __call__(
        self, module: Any, args: Any, kwargs: Any, output: Any, state: S, /
    ) -> tuple[object, S]: ...


class StatefulBackwardPreHook(Protocol[S]):
    def __call__(self, module: Any, grad_output: Any, state: S, /) -> tuple[object, S]: ...


class StatefulBackwardHook(Protocol[S]):
    def __call__(
        self, module: Any, grad_input: Any, grad_output: Any, state: S, /
    ) -> tuple[object, S]: ...


class StatefulValueHook(Protocol[S]):
    def __call__(self, value: Any, state: S, /) -> tuple[object, S]: ...


class StatefulGradHook(Protocol[S]):
    def __call__(self, grad: Any, state: S, /) -> tuple[object, S]: ...

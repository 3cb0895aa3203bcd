"""The `module` that a hook is given under `eager`."""

from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from jhooks._jax import HookError, trees
from jhooks._tools.eager.pausing import PausedModule

_WHY = (
    "Under `eager`, this parameter or variable of `module` is not at hand: it is sliced by a scan "
    "or vmap, computed in the function, or parametrized. Use your own arrays, as in "
    "`stacked[jhooks.scan_index()]`, or call the function without `eager`."
)


class _Absent:
    """Stands for an array that exists only inside the compiled program. Any use of it raises.

    To slice each parameter out of a stack, for a hook that may not read it, would take longer than
    to run the layer.
    """

    def __init__(self, like: jax.ShapeDtypeStruct) -> None:
        self.shape = like.shape
        self.dtype = like.dtype
        self.ndim = like.ndim
        self.size = like.size

    def __repr__(self) -> str:
        return f"<{_WHY}>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(jax.Array, name):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise HookError(_WHY)

    __array__ = __getitem__ = __iter__ = __bool__ = __float__ = __int__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = __neg__ = __abs__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


# When JAX refuses an argument, it quotes the name of its class.
_Absent.__qualname__ = f"<{_WHY}>"


class ModuleCopy:
    """A site's module, built from `arrays`. None stands for an array that is not at hand."""

    def __init__(self, paused: PausedModule, arrays: Sequence[Any]) -> None:
        pairs = zip(arrays, paused.types, strict=True)
        self.module = paused.make([_Absent(like) if x is None else x for x, like in pairs])
        self._contents = paused.contents
        self._leaves, self._structure = jax.tree.flatten(self._contents(self.module))

    def check_unchanged(self, who: str) -> None:
        structure: object
        leaves, structure = jax.tree.flatten(self._contents(self.module))
        if structure != self._structure or not trees.same(leaves, self._leaves):
            raise HookError(
                f"{who} changed its module, but under `eager` that is a copy, so the model does "
                "not see it. Keep the value in a list or dict of your own."
            )

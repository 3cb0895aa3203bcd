"""A Linen module as a target. Linen clones its modules, so the target stands for all equal ones."""

import weakref

from flax import linen as nn

from jhooks._core import Target
from jhooks._linen import calls, modules, scan_trial

_WHY_UNMATCHED = (
    "A Linen target stands for modules of the same class and equal fields, in apply and not in "
    "init. Check that they are equal (two lambdas never are), or register on the class."
)


class _LikeModule:
    """Accepts any Linen module of the same class and fields as the one that it was made from."""

    def __init__(self, module: nn.Module) -> None:
        self.original = weakref.ref(module)
        self._cls = modules.unlifted(type(module))
        self._snapshot = modules.snapshot(module)

    def __call__(self, x: object) -> bool:
        return isinstance(x, self._cls) and modules.equal(self._snapshot, x)


# A snapshot is as large as the model, so the hooks on one model share it. By the model's id.
_tests = weakref.WeakValueDictionary[int, _LikeModule]()


def of_module(module: nn.Module) -> Target:
    test = _tests.get(id(module))
    if test is None or test.original() is not module:
        test = _tests[id(module)] = _LikeModule(module)
    cls = modules.unlifted(type(module))
    patches = calls.patches, scan_trial.patches
    return Target(cls.__name__, _WHY_UNMATCHED, accepts=test, patches=patches, cls=cls)


def stands_for(target: Target, module: nn.Module) -> bool:
    return isinstance(target.accepts, _LikeModule) and target.accepts(module)

"""A Linen module as a target. Linen clones its modules, so the target stands for all equal ones."""

import weakref

from flax import linen as nn

from jhooks._core import Target
from jhooks._linen import calls, identity, modules, scan_trial

_WHY_UNMATCHED = (
    "A Linen target stands for modules of the same class, equal fields and any name that it has, "
    "in apply and not in init. Check that they are equal (two lambdas never are), or register on "
    "the class."
)


class _LikeModule:
    """Accepts any Linen module of the same class and fields as this one, and any name it has."""

    def __init__(self, module: nn.Module) -> None:
        self.original = weakref.ref(module)
        self._cls = modules.unlifted(type(module))
        self._name = module.name
        self._snapshot = modules.snapshot(module)

    def __call__(self, x: object) -> bool:
        if not (isinstance(x, nn.Module) and isinstance(x, self._cls)):
            return False
        has_name = self._name is None or self._name in (x.name, identity.source_of(x).name)
        return has_name and modules.equal(self._snapshot, x)


# A snapshot is as large as the model, so the hooks on one model share it. By the model's id.
_tests = weakref.WeakValueDictionary[int, _LikeModule]()


def of_module(module: nn.Module) -> Target:
    test = _tests.get(id(module))
    if test is None or test.original() is not module:
        test = _tests[id(module)] = _LikeModule(module)
    cls = modules.unlifted(type(module))
    return Target(
        cls.__name__,
        _WHY_UNMATCHED,
        accepts=test,
        patches=(calls.patches, scan_trial.patches, identity.patches),
        recognised_by=(identity.patches,) if module.name else (),
        cls=cls,
        is_named=module.name is not None,
        starts_keys=True,
        given=test.original,
    )


def stands_for(target: Target, module: nn.Module) -> bool:
    return isinstance(target.accepts, _LikeModule) and target.accepts(module)

"""Checks the operations that JAX implements anew under `jax_remat3` and `jax_scan3`.

The new `checkpoint` repeats the effects of its body when it recomputes, and the new `scan` runs as
a `while_loop`. So what jhooks puts inside them would be doubled or miscounted. Each primitive of
ours has its say as such an operation is bound around it. The rest of the program is not affected.
"""

from collections.abc import Callable
from typing import Any

from jax.extend import core

from jhooks._jax import compat
from jhooks._jax.errors import HookError
from jhooks._jax.patches import LastingPatches, Patches
from jhooks._jax.programs import jaxprs, operations

REMAT = "jax_remat3"
SCAN = "jax_scan3"
_FLAG_OF_OPERATION = {"RematTraced": REMAT, "Scan3": SCAN}
_PUBLIC_NAME = {REMAT: "jax.checkpoint", SCAN: "a scan"}

# For each primitive of ours, a function of its equation and the flag of the operation around it.
checks: dict[core.Primitive, Callable[[core.JaxprEqn, str], None]] = {}


def refusal(who: str, flag: str) -> HookError:
    return HookError(
        f"{who} cannot run inside {_PUBLIC_NAME[flag]} under the experimental {flag}, with which "
        "it would miss, repeat or miscount values. Turn that flag off, or narrow `at`."
    )


def guard() -> None:
    """Called before binding a primitive that has a check. Without the flags it does nothing."""
    if compat.is_on(REMAT) or compat.is_on(SCAN):
        _patches.install()


def _install(patches: Patches) -> None:
    primitive = compat.hijax_primitive.get()
    bind = primitive.bind

    def check_and_bind(*args: Any, **params: Any) -> Any:
        flag = _FLAG_OF_OPERATION.get(operations.name_of(primitive, params))
        if flag is not None and jaxprs.has_any(params, checks.keys()):
            for eqn, _ in jaxprs.walk(jaxprs.inside(params)):
                if eqn.primitive in checks:
                    checks[eqn.primitive](eqn, flag)
        return bind(*args, **params)

    patches.set(primitive, "bind", check_and_bind)


_patches = LastingPatches(_install)

"""Every private JAX name that jhooks uses, and every difference between JAX versions."""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from jhooks._jax.errors import HookError

STAGING_MODULE = "jax._src.interpreters.partial_eval"  # It calls each function being staged.
# A thread with a frame in one of these modules may be filling a tracing cache.
TRACING_MODULES = "jax._src.pjit", "jax._src.ad_checkpoint", "jax._src.linear_util", STAGING_MODULE

NAMES = {
    # JAX does not say which transforms are in progress, which build a program, or when one ends.
    "EvalTrace": "jax._src.core:EvalTrace",
    "StagingTrace": "jax._src.interpreters.partial_eval:DynamicJaxprTrace",
    "parent_trace": "jax._src.interpreters.partial_eval:DynamicJaxprTrace.parent_trace",
    "tag": "jax._src.interpreters.partial_eval:DynamicJaxprTrace.tag",
    "trace_of": "jax._src.core:Tracer._trace",
    "TracingContext": "jax._src.core:TracingContext",
    "set_trace": "jax._src.core:TracingContext.set_trace",
    "TraceSetter": "jax._src.core:SetCurrentTraceContextManager",
    "linearizations": "jax._src.interpreters.ad:primitive_linearizations",  # For speed alone.
    # Transposition rules call the same functions as a model.
    "backward_pass": "jax._src.interpreters.ad:backward_pass3",
    # A jitted function is an object of C++, which calls this unless it has a fast path.
    "cache_miss": "jaxlib._jax:PjitFunction._cache_miss",
    # A hook that returns nothing is sound if it has staged an effect.
    "tracing_eqns": "jax._src.interpreters.partial_eval:JaxprStackFrame.tracing_eqns",
    # JAX has no cache of executables in memory that goes by a program's text.
    "compile": "jax._src.interpreters.pxla:_cached_compilation",
    "compile_options": "jax._src.interpreters.pxla:create_compile_options",
    "persistent_key": "jax._src.cache_key:get",
    # The rewriter adds operands and results to a nested program.
    "convert_constvars": "jax._src.interpreters.partial_eval:convert_constvars_jaxpr",
    "UNSPECIFIED": "jax._src.sharding_impls:UNSPECIFIED",
    # Host hooks need a callback that is ordered, and allowed under both remat and sharding.
    # No public callback is all three.
    "shardable_effects": "jax._src.effects:shardable_ordered_effects",
    "callback_sharding": "jax._src.callback:_callback_op_sharding",
    "emit_callback": "jax._src.callback:emit_python_callback",
    # They must leave the mesh to compute on the CPU, and `jax.set_mesh` refuses inside a transform.
    "use_mesh": "jax._src.sharding_impls:_internal_use_concrete_mesh",
    "no_mesh": "jax._src.mesh:empty_concrete_mesh",
}
_JIT: Any = type(jax.nn.silu)
PRIVATE_NAMES = (*TRACING_MODULES, *NAMES.values())
# On the oldest supported JAX, an ordered effect there aborts the process inside XLA.
CAN_ORDER_IN_PARTIAL_SHARD_MAP = jax.__version_info__ >= (0, 12, 1)


def look_up(name: str) -> Any:
    """Finds `module:attribute`, or says that this JAX or Flax is not supported."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        found = " and ".join(f"{p} {importlib.metadata.version(p)}" for p in ("jax", "flax"))
        raise HookError(
            f"jhooks needs {name.replace(':', '.')}, which is missing from {found}. Install a "
            "tested pair: jax 0.10.2 with flax 0.12.8, or jax 0.12.1 with flax 0.12.12."
        ) from error


def require(names: Iterable[str] = PRIVATE_NAMES) -> None:
    for name in names:
        look_up(name)


@functools.cache
def private(name: str) -> Any:
    """The entry of `NAMES` called `name`."""
    return look_up(NAMES[name])


def trace_of(tracer: Any) -> Any:
    return tracer._trace


def python_half_of_jit(fn: Any) -> Any:
    """If `fn` is jitted, the function that traces and runs it. That gives the output first."""
    return fn._cache_miss if isinstance(fn, _JIT) else None


def without_fast_path(output: Any) -> tuple[Any, ...]:
    """What that function returns so as to be called again next time."""
    return output, None, False


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The equations and constants of a jaxpr. Only older JAX keeps the two apart."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def without_consts(closed: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr that takes the constants of `closed` as its first arguments, and those."""
    jaxpr, consts = open_jaxpr(closed)
    return private("convert_constvars")(jaxpr), consts


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


@functools.cache
def define_linearization(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Its form changes between versions. In those that are not known, JAX derives the rule."""

    def newer(_: bool, *args: Any, **params: Any) -> tuple[Any, ...]:
        *results, on_tangents = rule(*args, **params)
        return *results, None, lambda residuals, _, *tangents: on_tangents(residuals, *tangents)

    known = {(0, 10, 2): lambda _, *args, **params: rule(*args, **params), (0, 12, 1): newer}
    if jax.__version_info__ in known:
        private("linearizations")[primitive] = known[jax.__version_info__]


def is_jit_disabled() -> bool:
    return getattr(jax.config, "jax_disable_jit", False)


def flag_that_hides_effects() -> str | None:
    """An experimental flag that is on, under which JAX drops the effects of nested programs."""
    flags = ["jax_remat3"] + ["jax_scan3"] * (jax.__version_info__ >= (0, 11))
    return next((flag for flag in flags if getattr(jax.config, flag, False)), None)


def operation_name(eqn: core.JaxprEqn) -> str:
    """Newer JAX has one primitive for many operations, and tells them apart by this parameter."""
    return type(eqn.params["_prim"]).__name__ if "_prim" in eqn.params else eqn.primitive.name

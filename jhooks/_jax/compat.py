"""The private JAX names that the kernel uses, and the differences between JAX versions.

A feature keeps its own in its `compat.py`. The parameters of JAX's control flow are read in
`programs/operations.py`.
"""

from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax
from jax.extend import core, linear_util
from jax.interpreters import partial_eval

from jhooks._jax.features import Feature

_STAGING_TRACE = "jax._src.interpreters.partial_eval:DynamicJaxprTrace"

# JAX does not say which transforms are in progress, or to which of them a tracer belongs.
EVERY_HOOK = Feature("any hook")
EVERY_HOOK.needs(f"{_STAGING_TRACE}.parent_trace")
EVERY_HOOK.needs(f"{_STAGING_TRACE}.tag")
EVERY_HOOK.needs("jax._src.core:Tracer._trace")

# Nor does it say when a transform ends.
LOCAL_HOOKS = Feature("hooks that are registered inside a transform such as jit")
set_trace = LOCAL_HOOKS.needs("jax._src.core:TracingContext.set_trace")

HOST_HOOKS = Feature("host hooks (host=True, retain_grad)")
# They need a callback that is ordered, and allowed under both remat and sharding. No public
# callback is all three.
shardable_effects = HOST_HOOKS.needs("jax._src.effects:shardable_ordered_effects")
callback_sharding = HOST_HOOKS.needs("jax._src.callback:_callback_op_sharding")
# They must leave the mesh to compute on the CPU, and `jax.set_mesh` refuses inside a transform.
use_mesh = HOST_HOOKS.needs("jax._src.sharding_impls:_internal_use_concrete_mesh")

# JAX has no public step between the last transform of a program and its lowering, and no way to
# give an executable arguments that its caller does not know of, other than refs.
PASSING = Feature("hooks with state, watch and detect_anomaly")
discharge_refs = PASSING.needs("jax._src.interpreters.pxla:_discharge_refs_jaxpr")
mutation_data = PASSING.needs("jax._src.interpreters.pxla:MutationData")
load_executable = PASSING.needs("jax._src.interpreters.pxla:UnloadedMeshExecutable.load")
PASSING.needs(use_mesh.path)  # An initial state is made, and `log` is run, outside any mesh.

# A callback is not told which thread launched its program. Without this, any thread may raise.
LAUNCHING_THREAD = Feature(
    "the choice of the thread that raises a host hook's exception", is_extra=True
)
token_set = LAUNCHING_THREAD.needs("jax._src.dispatch:RuntimeTokenSet")
LAUNCHING_THREAD.needs("jax._src.dispatch:RuntimeTokenSet.get_token_input")
LAUNCHING_THREAD.needs("jax._src.dispatch:RuntimeTokenSet.set_token_result")

FUNCTION_SITES = Feature("hooks on the calls of functions, and summary")
# Transposition rules call the same functions as a model. This frame tells their calls apart.
# Its return is also the only sign that a backward pass is over, which a multi-grad hook awaits.
backward_pass = FUNCTION_SITES.needs("jax._src.interpreters.ad:backward_pass3")
# A jitted function is a C++ object, which calls this Python function unless it has a fast path.
FUNCTION_SITES.needs("jaxlib._jax:PjitFunction._cache_miss")

# Under those flags, `checkpoint` and `scan` are both bound as this one primitive.
COMING_FLAGS = Feature("hooks under jax_remat3 and jax_scan3", is_extra=True)
hijax_primitive = COMING_FLAGS.needs("jax._src.hijax:call_hi_primitive_p")

# Only the trace knows which effects a hook has staged, such as a print or a write to a ref.
HOOK_EFFECTS = Feature(
    "the warnings about a hook that changes nothing, or writes a ref twice", is_extra=True
)
HOOK_EFFECTS.needs("jax._src.interpreters.partial_eval:JaxprStackFrame.tracing_eqns")

# Without a rule of ours, JAX derives one from the JVP rule, which takes several times as long.
# The form of such a rule changes between versions, and is known only for these.
FAST_TRACING = Feature(
    "fast tracing of gradient hooks", is_extra=True, jax_versions=[(0, 10, 2), (0, 12, 1)]
)
_linearizations = FAST_TRACING.needs("jax._src.interpreters.ad:primitive_linearizations")

# The module that calls each function whose operations are being staged into a program.
STAGING_MODULE = partial_eval.trace_to_jaxpr_dynamic.__module__
# A thread with a frame in one of these modules may be filling a tracing cache.
TRACING_MODULES = frozenset(
    {
        STAGING_MODULE,
        jax.checkpoint.__module__,
        jax.lax.with_sharding_constraint.__module__,  # It shares the module that implements jit.
        linear_util.wrap_init.__module__,
        linear_util.cache.__module__,
    }
)

# Under `jax_custom_vjp3` and `jax_custom_jvp3`, these trace a function before anything is bound.
HIJAX_CUSTOM_CALLS = frozenset({"custom_vjp3.__call__", "custom_jvp3.__call__"})

# On the oldest supported JAX, an ordered effect there aborts the process inside XLA.
CAN_ORDER_IN_PARTIAL_SHARD_MAP = jax.__version_info__ >= (0, 12, 1)
# Later versions drop a scan under `jax_scan3` whose results are unused, even if it has effects.
SCAN3_KEEPS_EFFECTS = jax.__version_info__ < (0, 11)

_JittedFunction: Any = type(jax.nn.silu)


def program_of_whole_pass(args: Sequence[Any]) -> core.Jaxpr | None:
    """Given the arguments of `backward_pass`, its program, unless that is a part of another's.

    Only the pass that a user asks for, and not that of an inner jit or scan, is named in traces.
    """
    return args[0] if len(args) > 1 and args[1] is True else None


def trace_of_bind(frame: FrameType) -> Any:
    """The trace on which a frame of `Primitive.bind` was called. It is not current beneath that."""
    return frame.f_locals["prev_trace"]


def trace_of(tracer: Any) -> jax.core.Trace:
    return tracer._trace


def staged_equations(trace: Any) -> Sequence[Any]:
    """A live list of the equations that a trace has staged so far."""
    return trace.frame.tracing_eqns


def is_ready(token: Any) -> bool:
    # JAX offers only to wait for a token. Its array, `_buf`, can be asked.
    return token._buf.is_ready()


def refs_of(executable: Any) -> Sequence[Any]:
    """The refs that an executable is passed after its caller's arguments."""
    return getattr(getattr(executable, "_mut", None), "in_mut", ())


def refs_of_lowered(lowered: Any) -> Sequence[Any]:
    """The same, before it is compiled."""
    # JAX keeps the arguments for its compiler in `_lowering`.
    mutation = getattr(lowered._lowering, "compile_args", {}).get("mut")
    return getattr(mutation, "in_mut", ())


def hide_from_caller(
    executable: Any, argument_count: int, result_count: int, around: Callable[..., list[Any]]
) -> None:
    """Hides the arguments for which the first of its `refs_of` stands, and as many last results.

    Each call then returns `around(run)`, where `run` takes a list of those arguments.
    """
    _, *refs = refs_of(executable)
    mutation = executable._mut._replace(in_mut=refs)
    # JAX's own refs come after ours, and so do the results that are written to them.
    first_argument = len(executable.in_avals) - len(refs) - argument_count
    first_result = mutation.out_mut.count(None) - result_count

    def drop(names: Sequence[str], start: int, count: int) -> None:
        for name in names:
            entries = getattr(executable, name)
            setattr(executable, name, [*entries[:start], *entries[start + count :]])

    of_arguments = "in_avals", "_in_shardings", "_xla_in_layouts", "_dispatch_in_layouts"
    drop(of_arguments, first_argument, argument_count)
    drop(["out_avals", "_out_shardings", "_xla_out_layouts"], first_result, result_count)
    executable._mut = mutation

    execute = executable.build_unsafe_call()
    used = execute.kept_var_idx
    execute.kept_var_idx = range(first_argument + argument_count)
    execute.mut = mutation

    def call(*args: Any) -> list[Any]:
        own = [x for i, x in enumerate(args) if i in used]
        return around(lambda hidden: execute(*own, *hidden))

    # Not being of JAX's own class keeps it off the path in C++, which would pass it by.
    executable.build_unsafe_call = lambda: call


def is_saved(verdict: object) -> bool:
    """Whether a remat policy has said to save a value. JAX does not export the verdict's type."""
    return verdict is True or type(verdict).__name__ == "SaveableType"


def ref_of(effect: object) -> object:
    """The variable of the ref that an effect is on, or None if this JAX does not say."""
    return getattr(effect, "input", None)


def axis_of(effect: object) -> object:
    """The name of the axis whose use an effect stands for, or None for any other effect."""
    return getattr(effect, "name", None) if type(effect).__name__ == "NamedAxisEffect" else None


def python_half_of_jit(fn: Any) -> Any:
    """If `fn` is jitted, the function that traces and runs it. That gives the output first."""
    if isinstance(fn, _JittedFunction):
        return fn._cache_miss
    return None


def without_fast_path(output: Any) -> tuple[Any, ...]:
    """What that function returns in order to be called again next time."""
    return output, None, False


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """The equations and constants of a jaxpr. Only older JAX keeps the two apart."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def without_consts(closed: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """A jaxpr that takes the constants of `closed` as its first arguments, and those constants."""
    jaxpr, consts = open_jaxpr(closed)
    opened = jaxpr.replace(
        constvars=(),
        invars=[*jaxpr.constvars, *jaxpr.invars],
        debug_info=jaxpr.debug_info.with_unknown_names(),
    )
    return opened, consts


def define_linearization(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Gives `primitive` a linearization rule, where that can be done."""

    def in_form_of_0_12(*args: Any, **params: Any) -> tuple[Any, ...]:
        *results, on_tangents = rule(*args, **params)
        return *results, None, lambda residuals, _, *tangents: on_tangents(residuals, *tangents)

    if FAST_TRACING.is_available:
        is_newer = jax.__version_info__ >= (0, 12)
        _linearizations.get()[primitive] = in_form_of_0_12 if is_newer else rule


def is_on(flag: str) -> bool:
    """Whether a flag of JAX's is on. One that this version lacks is off."""
    return getattr(jax.config, flag, False)

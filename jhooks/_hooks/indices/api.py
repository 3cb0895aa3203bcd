"""Tells a hook where it is: in which layer of a stack, at which token, with which random key."""

import itertools
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from jhooks._core.sites import numbering, stack
from jhooks._jax import HookError, frames, traces, trees
from jhooks._jax.effects import loops
from jhooks._jax.effects.axes import Loops
from jhooks._jax.effects.loops import NO_LOOP, Question


class InPythonLoops:
    """A site whose hooks are run after its trace, while Python runs the `loops` around it."""

    loops: Loops


def _iteration(function_name: str, question: Question) -> jax.Array | int:
    """The loop index that `question` asks for, as seen from the hook that is running."""
    running = stack.running(function_name)
    if frames.is_in_unrolled_loop():
        raise HookError(
            f"{function_name}() cannot count the iterations of a loop under jax.disable_jit()."
        )
    stop = stack.innermost(InPythonLoops)
    in_python = stop.loops if stop else []
    if running.loops is not None:  # A host hook is sent its indices along with its values.
        return loops.answer(question, [*running.loops, *in_python])
    # A hook at such a site may itself use a transform. But if it runs a model in one, that model
    # has other hooks.
    pairs = itertools.pairwise(stack.thread.entries)
    is_at_stop = any(inner is running and outer is stop for inner, outer in pairs)
    if is_at_stop or traces.current() is None:
        return loops.answer(question, in_python)
    # A loop's body is traced before the loop is bound, so the index is a placeholder until then.
    return loops.ask(question)


def scan_index(level: int = 0) -> Any:
    """Inside a hook, the position of the innermost scan along its axis: the layer of a stack.

    It works in forward and backward hooks, under `nn.scan`, `nnx.scan` and `lax.scan`. It is a
    traced int32, so choose with `jnp.where`. In a host hook, or under `eager`, it is an `int`.
    With `level=1` it is that of the next scan out, such as one over tokens around the layers.

    Example:
        >>> layer = nnx.Sequential(lambda x: x + 1)
        >>> stack = lambda x: jax.lax.scan(lambda x, _: (layer(x), None), x, length=3)[0]
        >>> steer = lambda module, args, out: jnp.where(jhooks.scan_index() == 1, 10 * out, out)
        >>> with jhooks.register_forward_hook(layer, steer):
        ...     float(jax.jit(stack)(0.0))
        21.0
    """
    if not (isinstance(level, int) and level >= 0):
        raise HookError(f"`level` counts scans outwards from 0, but got {level!r}.")
    return _iteration("scan_index", Question("scan", level, is_strict=True))


def loop_index(default: Any = None) -> Any:
    """Inside a hook, the iteration of the innermost `while_loop`, as of a model's `generate`.

    It is a traced int32, and in a host hook or under `eager` an `int`. Outside any such loop,
    as in a prefill, it is `default`; without one, that raises.

    Example:
        >>> layer = nnx.Sequential(lambda x: x + 1)
        >>> count = lambda x: jax.lax.while_loop(lambda x: x < 10, layer, layer(x))
        >>> seen = []
        >>> note = lambda module, args: seen.append(jhooks.loop_index(default=-1))
        >>> with jhooks.register_forward_pre_hook(layer, note, host=True):
        ...     _ = count(7)
        >>> seen
        [-1, 0, 1]
    """
    index = _iteration("loop_index", Question("while", is_strict=default is None))
    if isinstance(index, int):
        return default if index == NO_LOOP else index
    if default is None:
        return index
    if not (trees.is_array(default) or isinstance(default, int | float)):
        raise HookError(f"In a traced hook `default` must be a number, but got {default!r}.")
    return jnp.where(index == NO_LOOP, default, index)


def _is_one_key(x: Any) -> bool:
    if not trees.is_array(x):
        return False
    if trees.is_key(x):
        return x.ndim == 0
    return x.ndim == 1 and x.dtype == jnp.uint32  # The form that `jax.random.PRNGKey` gives.


def site_key(key: jax.Array) -> jax.Array:
    """Inside a hook, a key made from `key` for this site alone.

    It depends on the path, on how often that has been called during the outermost module's call,
    and on the iteration of each scan and loop around it. It is the same when remat recomputes.

    A point outside any module is counted within the outermost transform, and with none each call
    is the first. A parametrization runs where the parameter is read, which in an RNN may be at each
    step: for one draw in each use of the model, draw outside the hook. An inner `jit` that draws a
    key is traced anew for each call, and so is one with a backward hook until that has run without
    drawing one.

    Example:
        >>> model = nnx.Sequential(nnx.Sequential(), nnx.Sequential())
        >>> draws = []
        >>> def draw(module, args):
        ...     draws.append(float(jax.random.normal(jhooks.site_key(jax.random.key(0)))))
        >>> with jhooks.register_forward_pre_hook(model, draw, at="layers.*"):
        ...     _ = model(0.0), model(0.0)
        >>> draws[0] != draws[1] and draws[:2] == draws[2:]
        True
    """
    match = stack.running("site_key").match
    if not _is_one_key(key):
        got = jax.typeof(key).str_short() if trees.is_array(key) else repr(key)
        raise HookError(f"`key` must be one random key, as from jax.random.key(0), but got {got}.")
    call_number = numbering.number_of(match)
    iteration = _iteration("site_key", Question("all"))
    path = str(match.key.unnumbered)
    path_hash = zlib.crc32(path.encode())  # Python's `hash` differs between processes.
    for number in (path_hash, call_number, iteration):
        if isinstance(number, int):
            number %= 2**32  # `fold_in` takes a uint32, and `NO_LOOP` is negative.
        key = jax.random.fold_in(key, number)
    return key

"""One small program for each feature, with the result that arithmetic gives.

Each library has a sample model that computes 18 * x for a positive x. Its module `first` is
`relu(2 * x)`, and its module `layers` is a scan over two layers that are each `relu(3 * x)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import jhooks

ONE = np.float32(1)
Build = Callable[[], tuple[Any, Any, Callable[[Any], Any]]]


class Sample:
    """A library's sample model. Its functions are compiled before any hook is registered."""

    def __init__(self, build: Build) -> None:
        self.build = build
        self.model, self.variables, self.run = build()
        self.forward = jax.jit(self.run)
        self.gradient = jax.jit(jax.grad(self.run))
        self.forward(ONE)
        self.gradient(ONE)


class Trial(NamedTuple):
    feature: str
    run: Callable[[Sample], Any]
    expected: Any


def _forward_hooks(sample: Sample) -> Any:
    with jhooks.register_forward_hook(sample.model, lambda m, args, out: out + 1, at="layers"):
        hooked = sample.forward(ONE)
    return hooked, sample.forward(ONE)


def _global_hooks(sample: Sample) -> Any:
    with jhooks.register_module_forward_pre_hook(lambda m, args: 2 * args[0]):
        return sample.forward(ONE)


def _backward_hooks(sample: Sample) -> Any:
    with jhooks.register_full_backward_hook(sample.model, lambda m, g, _: (g[0] + 1,), at="layers"):
        return sample.gradient(ONE)


def _second_derivatives(sample: Sample) -> Any:
    cube = jax.checkpoint(lambda x: sample.run(x) * x**2)
    with jhooks.register_full_backward_pre_hook(sample.model, lambda m, g: (2 * g[0],)):
        return jax.jit(jax.hessian(cube))(ONE)


def _tensor_hooks(sample: Sample) -> Any:
    with jhooks.register_hook("x", lambda g: g / 2):
        return jax.jit(jax.grad(lambda x: sample.run(jhooks.point(x, "x"))))(ONE)


def _local_hooks(sample: Sample) -> Any:
    def steered(x: Any, shift: Any) -> Any:
        jhooks.register_forward_hook(sample.model, lambda m, args, out: out + shift, at="first")
        return sample.run(x)

    return jax.jit(steered)(ONE, ONE), sample.forward(ONE)


def _host_hooks(sample: Sample) -> Any:
    seen = []

    def note(module: Any, args: Any, output: Any) -> None:
        seen.append((jhooks.scan_index(), output))

    with jhooks.register_forward_hook(sample.model, note, at="layers", host=True):
        sample.forward(ONE)
    return seen


def _states(sample: Sample) -> Any:
    def add_up(module: Any, args: Any, output: Any, total: Any) -> Any:
        return None, total + output

    with jhooks.register_forward_hook(sample.model, add_up, at="layers", state=0.0) as handle:
        sample.forward(ONE)
        sample.gradient(ONE)
    return handle.state["layers"]


def _eager(sample: Sample) -> Any:
    def double_if_small(module: Any, args: Any, output: Any) -> Any:
        return 2 * output if output < 10 else None

    run = jhooks.eager(jax.value_and_grad(sample.run))
    with jhooks.register_forward_hook(sample.model, double_if_small, at="layers"):
        return run(ONE)


def _watch(sample: Sample) -> Any:
    with jhooks.watch(type(sample.model), at="layers", reduce=abs, every=2) as run:
        for _ in range(3):
            sample.gradient(ONE)
    return [run.history[f"grad_output/layers[{i}]"] for i in range(2)]


def _capture(sample: Sample) -> Any:
    _, got = jax.jit(jhooks.capture(sample.run, sample.model, at="layers", grad=True))(ONE)
    return got["output"]["layers"], got["grad_output"]["layers"]


def _function_sites(sample: Sample) -> Any:
    with jhooks.register_forward_hook(sample.model, lambda m, args, out: out + 1, at="first:relu"):
        return sample.forward(ONE), sample.gradient(ONE)


def _wrappers(sample: Sample) -> Any:
    def twice(module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        return forward(forward(*args))

    with jhooks.register_forward_wrapper(sample.model, twice, at="first"):
        return sample.forward(ONE)


def _remat(sample: Sample) -> Any:
    with jhooks.remat(sample.model, at="first"):
        program = jax.make_jaxpr(sample.forward)(ONE)
        return sample.gradient(ONE), "remat" in str(program).lower()


def _parametrizations(sample: Sample) -> Any:
    with jhooks.register_parametrization(sample.model, lambda w: w + 1, at="layers"):
        return sample.forward(ONE)


def _sweep(sample: Sample) -> Any:
    sweep = jhooks.sweep(sample.run, sample.model, lambda out, _: out + 1, at="layers")
    return sweep(ONE)["layers"]


def _find_nonfinite(sample: Sample) -> Any:
    found = jhooks.find_nonfinite(sample.run, sample.model)(np.float32(3e37))
    return found and found.index


def _state_dicts(sample: Sample) -> Any:
    return jhooks.state_dict(sample.model, variables=sample.variables)["layers.w"]


def _construction_hooks(sample: Sample) -> Any:
    with jhooks.register_module_parameter_registration_hook(lambda m, name, w: 2 * w[...]):
        _, _, run = sample.build()
    return run(ONE)


def _optimizer_hooks(sample: Sample) -> Any:
    optimizer = jhooks.hooked_optimizer(optax.sgd(1.0))
    grads = {"w": sample.gradient(ONE)}
    with jhooks.register_param_grad_hook(optimizer, lambda g: g / 2):
        return jax.jit(optimizer.update)(grads, optimizer.init(grads))[0]["w"]


TRIALS = (
    Trial("forward hooks", _forward_hooks, [22, 18]),
    Trial("global hooks", _global_hooks, 16 * 18),
    Trial("backward hooks", _backward_hooks, 26),
    Trial("second derivatives", _second_derivatives, 144),
    Trial("tensor hooks", _tensor_hooks, 9),
    Trial("hooks registered inside jit", _local_hooks, [27, 18]),
    Trial("host hooks", _host_hooks, [[0, 6], [1, 18]]),
    Trial("hooks with state", _states, [12, 36]),
    Trial("eager", _eager, [36, 36]),
    Trial("watch", _watch, [[3, 3], [1, 1]]),
    Trial("capture", _capture, [[6, 18], [3, 1]]),
    Trial("hooks on functions", _function_sites, [27, 18]),
    Trial("wrappers", _wrappers, 36),
    Trial("remat", _remat, [18, True]),
    Trial("parametrizations", _parametrizations, 32),
    Trial("sweep", _sweep, [21, 19]),
    Trial("find_nonfinite", _find_nonfinite, 1),
    Trial("state dicts", _state_dicts, [3, 3]),
    Trial("construction hooks", _construction_hooks, 8 * 18),
    Trial("optimizer hooks", _optimizer_hooks, -9),
)

"""What `python -m jhooks` tries of the kernel."""

from typing import Any

import jax

import jhooks
from jhooks._check.sample import ONE, Check, Sample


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


def _function_sites(sample: Sample) -> Any:
    with jhooks.register_forward_hook(sample.model, lambda m, args, out: out + 1, at="first:relu"):
        return sample.forward(ONE), sample.gradient(ONE)


CHECKS = [
    Check("forward hooks", _forward_hooks, [22, 18]),
    Check("global hooks", _global_hooks, 16 * 18),
    Check("backward hooks", _backward_hooks, 26),
    Check("second derivatives", _second_derivatives, 144),
    Check("tensor hooks", _tensor_hooks, 9),
    Check("hooks registered inside jit", _local_hooks, [27, 18]),
    Check("host hooks", _host_hooks, [[0, 6], [1, 18]]),
    Check("hooks on functions", _function_sites, [27, 18]),
]

"""What the patches that are never undone cost a loop that has no hook, outside `jit`."""

import contextlib

import jax
import jax.numpy as jnp
from timing import Race

import jhooks
from jhooks._jax import LastingPatches

X = jnp.ones(4)


def body(x):
    for _ in range(300):  # Three equations each.
        x = jax.lax.neg(jax.lax.add(jax.lax.mul(x, 0.5), 1.0))
    return x


def scan_step(x, _):
    return body(x), None


def while_step(carry):
    i, x = carry
    return i + 1, body(x)


def goes_on(carry):
    i, _ = carry
    return i < 2


def scan():
    return [jax.lax.scan(scan_step, X, length=2) for _ in range(20)]


def while_loop():
    return [jax.lax.while_loop(goes_on, while_step, (0, X)) for _ in range(20)]


def use_the_features(model):
    forward = jax.jit(lambda tokens: model.apply(model.params, tokens))
    tokens = jnp.zeros((1, 1), int)
    cls = type(model.target)

    def count(module, args, output, calls):
        return None, calls + 1

    jhooks.capture(forward, cls, at="block0")(tokens)
    with jhooks.watch(cls, at="block0"):
        forward(tokens)
    with jhooks.register_forward_hook(cls, count, at="block0", state=0):
        forward(tokens)


@contextlib.contextmanager
def as_before():
    """Undoes the patches, so that both sides can take turns in one process."""
    installed = list(LastingPatches.installed)
    for patches in reversed(installed):
        patches.uninstall()
    yield
    for patches in installed:
        patches.install()


def run(model, rounds):
    use_the_features(model)
    ratios = {}
    for name, loop in {"scan": scan, "while_loop": while_loop}.items():
        race = Race(4 * rounds, before=(as_before, loop), after=loop)
        row = f"Unhooked {name} outside jit, after a capture, a watch and state / before"
        ratios[row] = race.ratio("after", "before")
    return ratios

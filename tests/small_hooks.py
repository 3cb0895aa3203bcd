"""Hooks that several files use."""

import jax

import jhooks

KEY = jax.random.key(0)


def add_one(module, args, out):
    return out + 1


def negate(module, args, out):
    return -out


class Steering:
    """A hook that is an object. It reads `alpha` through a method, and never reads `unread`."""

    def __init__(self):
        self.alpha, self.unread = 1.0, 0

    def strength(self):
        return self.alpha

    def __call__(self, module, args, out):
        return self.strength() * out


def count(*args):
    """A hook with state, of any kind, that counts its calls."""
    return None, args[-1] + 1


def add_up(*args):
    """A hook with state, of any kind, that adds its last value to its state."""
    *values, total = args
    return None, total + jax.tree.leaves(values[-1])[0].sum()


def draw(*_):
    """Gives the site's own random number."""
    return jax.random.normal(jhooks.site_key(KEY))


def double(w):
    """A parametrization."""
    return 2 * w

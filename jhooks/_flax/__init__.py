"""The adapters for Linen and NNX. No other part of jhooks imports Flax."""

from flax import linen as nn
from flax.nnx import Pytree, Variable

from jhooks._core import registry
from jhooks._flax import compat, construction, linen, nnx
from jhooks._jax import compat as jax_compat
from jhooks._jax import trees

trees.declare_opaque(nn.Module, Pytree, Variable)
registry.interception.installers += [
    lambda _: jax_compat.require(compat.PRIVATE_NAMES),
    linen.install,
    nnx.install,
    construction.install,
]

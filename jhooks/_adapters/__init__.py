"""Each adapter turns something of Flax, JAX or Optax into sites, and owns the patches it needs."""

from flax import linen as nn
from flax.nnx import Pytree, Variable

from jhooks._jax import trees

trees.declare_opaque(nn.Module, Pytree, Variable)

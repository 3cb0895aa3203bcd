"""The private names of JAX that the reuse of executables needs."""

from jhooks._jax.features import Feature

# JAX has no cache of executables in memory that goes by a program's text.
REUSE = Feature("the reuse of compiled programs", is_extra=True)
compile_module = REUSE.needs("jax._src.interpreters.pxla:_cached_compilation")
persistent_key = REUSE.needs("jax._src.cache_key:get")

import importlib
import os

import jax
import pytest

import jhooks

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # Accelerators round by default.


@pytest.fixture(autouse=True)
def no_hooks_left():
    yield
    jhooks.remove_all_hooks()


@pytest.fixture(params=["linen", "nnx"])
def library(request):
    return request.param


@pytest.fixture(scope="session")
def optional():
    """Imports a package. Its absence skips the test, unless JHOOKS_REQUIRE names it."""

    def load(name):
        if name in os.environ.get("JHOOKS_REQUIRE", "").split(","):
            return importlib.import_module(name)
        return pytest.importorskip(name)

    return load


@pytest.fixture(scope="session")
def torch(optional):
    return optional("torch")


@pytest.fixture
def compiles():
    """A list that grows by one with each XLA compilation."""
    seen = []

    def listener(event, duration, **kwargs):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(kwargs.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)

import functools
import gc
import importlib
import itertools
import os
import tempfile
import threading

import jax
import pytest
from jax._src.interpreters import mlir
from jax.experimental.compilation_cache import compilation_cache

import jhooks
from jhooks._jax import LastingPatches
from tests.nets import REMOVABLE_TOOLS, Net, chain, scale
from tests.tiers import quick_cases

IS_OLD_JAX = jax.__version_info__ < (0, 11)

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")  # Accelerators round by default.

# The programs here are tiny, so compiling them takes far longer than running them. These flags cut
# the work of generating machine code. Subprocesses inherit them, and the user's own flags win.
FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if IS_OLD_JAX:  # XLA later dropped this flag, and it aborts on an unknown one.
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
os.environ["XLA_FLAGS"] = " ".join([*FLAGS, os.environ.get("XLA_FLAGS", "")])

# Half of all programs are ones that an earlier test has compiled. The folder is this process's own,
# since JAX's writes are not atomic. It lies below all that jhooks patches, and below `compiles`.
EXECUTABLES = tempfile.TemporaryDirectory()
jax.config.update("jax_compilation_cache_dir", EXECUTABLES.name)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def share_mlir_contexts():
    """Does what later versions of JAX do themselves.

    JAX 0.10 gives each program a new context, and every live context slows the next lowering.
    """
    make, programs = mlir.make_ir_context, itertools.count()
    shared = functools.lru_cache(8)(lambda thread, batch: make())
    mlir.make_ir_context = lambda: shared(threading.get_ident(), next(programs) // 100)


if IS_OLD_JAX:
    share_mlir_contexts()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, not only the quick tier")


@pytest.hookimpl(tryfirst=True)  # Before `-k`, so that it has no effect on the choice of cases.
def pytest_collection_modifyitems(config, items):
    # Someone who names a test wants to see that test run.
    if config.getoption("full") or any("::" in arg for arg in config.args):
        return
    chosen = quick_cases(items)
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def pytest_unconfigure():
    EXECUTABLES.cleanup()


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would walk all that is imported as well.
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    # A tool can be deleted with its folder of tests. Other tests that use it say so with a mark.
    for mark in item.iter_markers("needs"):
        for tool in mark.args:
            assert tool in REMOVABLE_TOOLS, f"{tool!r} is not a tool that can be removed."
            if not hasattr(jhooks, tool):
                pytest.skip(f"jhooks has no `{tool}`")


@pytest.fixture(autouse=True, scope="module")
def no_programs_left():
    """JAX's caches would grow to gigabytes, which slows the collector and JAX itself."""
    yield
    jax.clear_caches()


@pytest.fixture
def no_persistent_cache():
    """For tests of what a real compile gives: that cache ignores names, and writes no dumps."""
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.reset_cache()


@pytest.fixture(autouse=True)
def no_hooks_left():
    yield
    jhooks.remove_all_hooks()
    # Some patches last for a whole process. One that an earlier test had left would hide that a
    # feature forgets to install it. Two may wrap the same function, so the newest goes first.
    for patches in LastingPatches.installed[::-1]:
        patches.uninstall()


@pytest.fixture(params=["linen", "nnx"])
def library(request):
    return request.param


@pytest.fixture
def net(library):
    """Two layers, "a" and "b", that multiply by 2 and by 3."""
    return Net(library, chain(a=scale(2.0), b=scale(3.0)))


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
    """A list that grows by one with each XLA compilation, or load from the persistent cache."""
    seen = []

    def listener(event, duration, **kwargs):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(kwargs.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)

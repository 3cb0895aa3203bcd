"""That an executable is used again shows only as speed."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jhooks
from tests.nets import Net, scale

pytestmark = pytest.mark.usefixtures("no_persistent_cache")


def test_each_program_has_its_own_scope_names(library):
    net = Net(library, scale())
    step = jax.jit(lambda x: net(x))
    kept = []

    def text(scope):
        hook = jax.named_scope(scope)(lambda module, args, out: jnp.sin(out))
        with net.on("forward", hook):
            kept.append(step.lower(1.0))
            return kept[-1].compile().as_text()

    assert "early/sin" in text("early")
    assert "late/sin" in text("late")
    assert "early/sin" in text("early")


def test_each_program_has_its_own_argument_names():
    with jhooks.register_forward_hook(nnx.Linear, print):
        lowered = [jax.jit(f).lower(1.0) for f in (lambda gain: -gain, lambda shift: -shift)]
        assert "shift" in [program.compile() for program in lowered][1].as_text()


def test_a_dump_is_written(tmp_path):
    with jhooks.register_forward_hook(nnx.Linear, print):
        first = jax.jit(lambda x: -x)
        first(1.0)
        jax.jit(lambda x: -x, compiler_options={"xla_dump_to": str(tmp_path / "xla")})(1.0)
        jax.config.update("jax_dump_ir_to", str(tmp_path / "jax"))
        try:
            jax.jit(lambda x: -x)(1.0)
        finally:
            jax.config.update("jax_dump_ir_to", "")
    assert list((tmp_path / "xla").iterdir())
    assert list((tmp_path / "jax").glob("*compile*"))


def test_a_sweep_compiles_nothing_when_its_arguments_stop_being_the_models_arrays(compiles):
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    graphdef, state = nnx.split(model)
    forward = lambda state, x: nnx.merge(graphdef, state)(x)  # noqa: E731
    swept = jhooks.sweep(forward, model, jnp.add, at="layers.0", over=[1.0, 2.0])
    doubled, x = jax.tree.map(lambda w: 2 * w, state), jnp.ones(2)
    swept(state, x)
    compiles.clear()
    swept(doubled, x)
    assert compiles == []

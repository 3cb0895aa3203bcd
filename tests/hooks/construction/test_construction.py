import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.models import LinenMlp, NnxMlp, X
from tests.nets import Net, chain, close, scale


@pytest.fixture
def build(library):
    """Builds the model under a warm jit, and returns its state dict."""

    @jax.jit
    def build():
        if library == "nnx":
            return jhooks.state_dict(NnxMlp())
        variables = LinenMlp().init(jax.random.key(0), X, train=False)
        LinenMlp().apply(variables, X, train=False)
        return jhooks.state_dict(LinenMlp(), variables=variables)

    build()
    return build


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("kind", "want"),
    [
        ("parameter", ["kernel", "bias", "scale", "bias", "kernel", "bias"]),
        ("buffer", ["mean", "var"]),
        ("module", ["fc", "norm", "drop", "out"]),
    ],
)
def test_each_registration_is_seen_once(build, kind, want):
    seen = []

    def record(module, name, value):
        assert isinstance(module, nn.Module | nnx.Module)
        seen.append(name)

    with getattr(jhooks, f"register_module_{kind}_registration_hook")(record):
        build()
    build()
    assert seen == want


@pytest.mark.parametrize(("kind", "key"), [("parameter", "norm.scale"), ("buffer", "norm.var")])
def test_values_can_be_replaced_and_hooks_chain(build, kind, key):
    register = getattr(jhooks, f"register_module_{kind}_registration_hook")
    with register(lambda m, name, value: value + 1), register(lambda m, name, value: value * 3):
        assert build()[key].tolist() == [6] * 4
    assert build()[key].tolist() == [1] * 4


def test_a_submodule_can_be_replaced(library, build):
    def widen(module, name, child):
        if name == "out":
            return nn.Dense(5) if library == "linen" else nnx.Linear(4, 5, rngs=nnx.Rngs(0))

    with jhooks.register_module_module_registration_hook(widen):
        assert build()["out.kernel"].shape == (4, 5)
    with jhooks.register_module_module_registration_hook(lambda *_: "text"):
        with pytest.raises(jhooks.HookError, match="expected a module"):
            build()


def test_a_linen_module_from_setup_can_be_replaced_by_another_class():
    model = Net("linen", chain(a=scale())).model
    dense = lambda *_: nn.Dense(2, kernel_init=nn.initializers.ones)  # noqa: E731
    with jhooks.register_module_module_registration_hook(dense):
        variables = model.init(jax.random.key(0), jnp.ones(3))
        close(model.apply(variables, jnp.ones(3)), jnp.full(2, 3))


def test_metadata_survives_a_replacement():
    init = nn.with_partitioning(nn.initializers.ones, (None, "d"))
    with jhooks.register_module_parameter_registration_hook(lambda m, name, value: 2 * value):
        boxed = nn.Dense(1, kernel_init=init).init(jax.random.key(0), X)["params"]["kernel"]
        model = nnx.Dict(w=nnx.data(nnx.Param(jnp.ones(()), tag="mine")))
    assert (boxed.names, boxed.value[0, 0]) == ((None, "d"), 2)
    assert (type(model.w), model.w.tag, model.w[...]) == (nnx.Param, "mine", 2)


def test_nnx_transforms_do_not_register_again():
    model = NnxMlp()
    before = jhooks.state_dict(model)["fc.kernel"]
    with jhooks.register_module_parameter_registration_hook(lambda m, name, value: 2 * value):
        nnx.jit(lambda model: model(X))(model)
        close(nnx.clone(model).fc.kernel[...], before)

"""After `nn.share_scope`, a path still names one module."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import jhooks
from tests.nets import close, plain, warm
from tests.small_hooks import add_one


class Gain(nn.Module):
    parameter: str

    @nn.compact
    def __call__(self, x):
        return self.param(self.parameter, nn.initializers.constant(2.0), ()) * x


class Gated(nn.Module):
    """Its children keep their parameters in its scope, as in Gemma's MLP."""

    child: type = Gain

    @nn.compact
    def __call__(self, x):
        for name in ("gate", "out"):
            child = self.child(f"{name}_w", name=name)
            nn.share_scope(self, child)
            x = child(x)
        return x


class Adapted(nn.Module):
    """It keeps its parameter in the scope of the module that it is given, as LoRA does."""

    base: nn.Module

    def setup(self):
        nn.share_scope(self, self.base)
        self.shift = self.param("shift", nn.initializers.constant(10.0), ())

    def __call__(self, x):
        return self.base(x) + self.shift


class Outer(nn.Module):
    build: object

    @nn.compact
    def __call__(self, x):
        return self.build()(x)


def compiled(model):
    variables = model.init(jax.random.key(0), 1.0)
    return variables, warm(model.apply, variables, 1.0)


@pytest.mark.parametrize(
    "child", [Gain, nn.remat(Gain), nn.jit(Gain)], ids=["plain", "remat", "jit"]
)
@pytest.mark.parametrize("parent", [Gated, nn.remat(Gated)], ids=["plain", "remat"])
@pytest.mark.parametrize(
    ("target", "at", "want"),
    [
        (None, "mlp", 2 * 2 + 1),
        (None, "*", 2 * 2 + 1),
        (Gated, None, 2 * 2 + 1),
        (None, "mlp.gate", 2 * (2 + 1)),
        (Gated, "gate", 2 * (2 + 1)),
        (None, Gain, 2 * (2 + 1) + 1),
        (Gain, None, 2 * (2 + 1) + 1),
        (None, "**", 2 * (2 + 1) + 1 + 1 + 1),
    ],
)
def test_children_in_their_parents_scope(parent, child, target, at, want):
    model = Outer(lambda: parent(child, name="mlp"))
    _, forward = compiled(model)
    with jhooks.register_forward_hook(target or model, add_one, at=at):
        assert forward() == want


def test_capture_has_a_key_for_each_and_parameters_keep_their_paths():
    model = Outer(lambda: Gated(name="mlp"))
    variables, forward = compiled(model)
    _, got = jhooks.capture(model.apply, model)(variables, 1.0)
    assert plain(dict(got["output"])) == {"mlp.gate": 2, "mlp.out": 4, "mlp": 4, "": 4}
    with jhooks.register_parametrization(model, jnp.negative, at="mlp.gate_w"):
        assert forward() == -4


@pytest.mark.parametrize(("at", "want"), [("fc", -12), (Adapted, -12), (Gain, 8), ("fc.fc", 8)])
def test_the_path_names_a_wrapper_that_has_moved_into_it(at, want):
    model = Outer(lambda: Adapted(Gain("w", name="fc")))
    _, forward = compiled(model)
    with jhooks.register_forward_hook(model, lambda m, args, out: -out, at=at):
        assert forward() == want


def test_remat_works_on_a_module_that_shares_and_refuses_around_one():
    model = nn.Sequential([Adapted(Gain("w"))])
    variables, _ = compiled(model)
    grad = warm(jax.grad(model.apply), variables, 3.0)
    with jhooks.remat(model, at="layers_0"):
        close(grad(), [1.0, 3.0])
    with pytest.raises(jhooks.HookError, match="'layers_0' inside it, which shares its scope"):
        with jhooks.remat(model):
            grad()


def test_the_shared_path_selects_the_function_calls_of_all():
    model = Outer(lambda: Gated(name="mlp"))
    _, forward = compiled(model)
    with jhooks.register_forward_hook(model, add_one, at="mlp:multiply"):
        assert forward() == 2 * (2 + 1) + 1
    with jhooks.register_forward_hook(model, add_one, at="mlp.out:multiply"):
        assert forward() == 2 * 2 + 1


def test_a_helper_method_of_a_child_that_has_no_scope_yet():
    class Sized(Gain):
        def size(self):
            return 3

    class Model(nn.Module):
        def setup(self):
            child = Sized("w")
            self.size = child.size()
            self.child = child

        def __call__(self, x):
            return self.size * self.child(x)

    _, forward = compiled(Model())
    with jhooks.register_forward_hook(Model(), add_one, at="child"):
        assert forward() == 3 * (2 + 1)


class Scaled(nn.Module):
    """It multiplies, and so does the child in its scope."""

    @nn.compact
    def __call__(self, x):
        child = Gain("w", name="gain")
        nn.share_scope(self, child)
        return child(x) * 5


def test_each_row_of_a_summary_selects_one_call_in_a_shared_scope():
    model = Outer(lambda: Scaled(name="s"))
    variables, _ = compiled(model)
    x = jnp.float32(1)
    forward = warm(model.apply, variables, x)
    rows = jhooks.summary(model.apply, model, operators=True)(variables, x)
    want = {"s.gain:multiply": 15, "s.__call__():multiply": 11}
    assert [row.path for row in rows if row.kind == "function"] == list(want)
    for at, value in want.items():
        assert list(jhooks.capture(model.apply, model, at=at)(variables, x)[1]["output"]) == [at]
        with jhooks.register_forward_hook(model, add_one, at=at):
            assert forward() == value

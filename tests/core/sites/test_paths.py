"""Paths in models that are put together in unusual ways."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookError, capture
from tests.nets import Net, Spec, chain, plain, scale, warm
from tests.small_hooks import negate


class Head(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.remat(nn.Sequential)([jnp.square], name="inner")(x) * self.get_variable(
            "params", "w"
        )


class Tying(nn.Module):
    def setup(self):
        self.head = Head()

    def __call__(self, x):
        return self.head.apply({"params": {"w": x}}, x)


def test_a_child_that_is_run_through_its_own_apply_has_its_path():
    model = nn.Sequential([Tying()])
    forward = warm(lambda x: model.apply({}, x), 2.0)
    paths = ["", "layers_0", "layers_0.head", "layers_0.head.inner"]
    assert [path for path, _ in jhooks.named_modules(model, 2.0)] == paths
    assert list(capture(model.apply, model)({}, 2.0)[1]["output"]) == paths[::-1]
    jhooks.register_forward_hook(model, negate, at="layers_0.head.inner")
    assert forward() == -8


@pytest.mark.parametrize("name", ["a/b", "a[0]"])
def test_a_name_with_a_separator_in_it_is_selected_as_it_is_written(library, name):
    net = Net(library, chain(**{name: scale(), "c": scale()}))
    forward = warm(net, 1.0)
    assert capture(net, net.model, at=name)(1.0)[1]["output"][name] == 3
    net.on("forward", negate, at=name)
    assert forward() == -9


def test_a_name_that_looks_like_another_modules_call_is_an_error(library):
    body = lambda m, x: getattr(m, "a#0")(m.a(m.a(x)))  # noqa: E731
    net = Net(library, Spec(body, a=scale(), **{"a#0": scale()}))
    with pytest.raises(HookError, match="both 'a' and 'a#0'.*Rename one"):
        capture(net)(1.0)
    assert dict(capture(net, at="a#0")(1.0)[1]["output"]) == {"a#0": 27}


@pytest.mark.parametrize("form", ["nnx model", "nnx state", "linen", "boxed"])
def test_a_parameter_named_value_keeps_its_name(form):
    net, tx = Net("nnx", chain(fc=Spec(None, value=1.0, w=1.0))), optax.identity()
    boxed = jax.tree.map(lambda x: nn.Partitioned(x, ()), net.params)
    grads = {"nnx model": net.model, "nnx state": nnx.state(net.model), "boxed": {"params": boxed}}
    tx = jhooks.hooked_optimizer(tx)
    step = warm(tx.update, grads.get(form, {"params": net.params}), ())
    jhooks.register_param_grad_hook(tx, jnp.negative, at="fc.value")
    assert plain(jax.tree.leaves(step())) == [-1, 1]


class Sharing(nn.Module):
    base: nn.Module

    def setup(self):
        nn.share_scope(self, self.base)

    def __call__(self, x):
        return self.base(x)


def test_every_path_that_named_modules_lists_fires_under_share_scope():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Sharing(nn.Dense(1), name="wrapper")(x)

    model, x = Model(), jnp.ones(1)
    variables, paths = model.init(jax.random.key(0), x), dict(jhooks.named_modules(Model(), x))
    assert list(paths) == ["", "Dense_0", "Dense_0.Dense_0"]
    assert len(capture(model.apply, model, at=list(paths))(variables, x)[1]["output"]) == 3

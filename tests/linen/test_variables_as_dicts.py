"""Under a parametrization, a Linen module's `variables` can be used as they can without."""

import copy
import pickle

import flax
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import jhooks
from tests.nets import plain

VARIABLES = {"params": {"embed": {"w": jnp.float32(3)}, "stack": {"w": jnp.array([1.0, 2.0])}}}


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return self.param("w", lambda _: 1.0) * x, None


def reading(use, has_scan):
    class Model(nn.Module):
        @nn.compact
        def __call__(self):
            Layer(name="embed")(1.0)
            if has_scan:
                nn.scan(Layer, variable_axes={"params": 0}, length=2)(name="stack")(1.0, None)
            return use(self.variables["params"])

    return Model()


def replaced(params):
    params["embed"] = {"w": params["embed"]["w"] + 0}
    return params["embed"]


USES = {
    "pop": lambda params: params.pop("embed"),
    "popitem": lambda params: [params.popitem(), params.popitem()][1][1],
    "setdefault": lambda params: params.setdefault("embed", None),
    "assignment": replaced,
    "copy": lambda params: copy.copy(params)["embed"],
    "deepcopy": lambda params: copy.deepcopy(params)["embed"],
    "pickle": lambda params: pickle.loads(pickle.dumps(params))["embed"],
    "union": lambda params: (params | {})["embed"],
    "reversed union": lambda params: ({} | params)["embed"],
    "unpacking": lambda params: {**params}["embed"],
    "freeze": lambda params: dict(flax.core.freeze(params)["embed"]),
    "flatten_dict": lambda params: {"w": flax.traverse_util.flatten_dict(params)["embed", "w"]},
}


@pytest.mark.all_cases
@pytest.mark.parametrize("use", USES.values(), ids=USES.keys())
@pytest.mark.parametrize("has_scan", [False, True])
def test_each_use_of_a_dict_gives_the_parametrized_value_once(use, has_scan):
    model = reading(use, has_scan)
    with jhooks.register_parametrization(model, lambda w: 2 * w):
        assert model.apply(VARIABLES) == {"w": 6}


def test_they_are_mapped_together_with_a_plain_dict():
    model = reading(lambda own: jax.tree.map(jnp.subtract, VARIABLES["params"], own), True)
    step = jax.jit(model.apply)
    step(VARIABLES)
    with jhooks.register_parametrization(model, lambda w: 2 * w, at="embed"):
        assert plain(step(VARIABLES)) == {"embed": {"w": -3}, "stack": {"w": [0, 0]}}


def test_a_hook_is_not_given_a_stack_that_the_model_does_not_ask_for():
    model, shapes = reading(lambda params: params["embed"], has_scan=True), set()
    with jhooks.register_parametrization(model, lambda w: shapes.add(w.shape) or 2 * w):
        assert jax.jit(model.apply)(VARIABLES) == {"w": 6}
    assert shapes == {()}

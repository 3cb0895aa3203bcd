"""A NaN or Inf that a model is meant to have is no finding, and hides none."""

import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import WITH_AND_WITHOUT_JIT, Net, Spec, chain, scale

MASK = np.float32([0, -np.inf])
HANDED_ON = {
    "a mask": (MASK, lambda x: x),
    "a mask that is cast": (MASK, lambda x: x.astype("bfloat16")[None]),
    "a missing label": (np.float32([0, np.nan]), lambda x: x),
    "a copy of one": (np.float32([0, np.nan]), jnp.copy),
    "a buffer that is filled": (np.full(3, -np.inf, np.float32), lambda x: x.at[0].set(5)),
    "a scale without a zero": (np.ones(2, jnp.float8_e8m0fnu), jnp.copy),
}


@WITH_AND_WITHOUT_JIT
@pytest.mark.parametrize("case", HANDED_ON)
def test_what_is_handed_on_is_no_finding(library, transform, case):
    extra, hand_on = HANDED_ON[case]
    child = Spec(lambda m, batch: {"extra": hand_on(batch["extra"]), "x": 2 * batch["x"]})
    net = Net(library, chain(a=child))
    step = transform(lambda batch: net(batch))
    batch = {"extra": jnp.asarray(extra), "x": jnp.ones(2)}
    step(batch)
    assert jhooks.find_nonfinite(step)(batch) is None
    with jhooks.detect_anomaly(net.model):
        step(batch)
    assert jhooks.find_nonfinite(step)(batch | {"x": jnp.full(2, jnp.nan)}).origin == "input"


def test_a_layer_may_broadcast_the_mask_that_it_hands_on(library):
    def attend(m, x, mask):
        mask = jnp.broadcast_to(mask, x.shape)
        return jnp.exp(x + mask), mask

    layers = {"a": Spec(attend), "b": Spec(attend)}
    net = Net(library, Spec(lambda m, x, mask: m.b(*m.a(x, mask))[0], **layers))
    find = jhooks.find_nonfinite(net)
    assert find(jnp.zeros((3, 2)), MASK) is None
    assert find(jnp.full((3, 2), 10.0), MASK).path == "b"


def test_a_mask_after_token_ids_does_not_excuse_the_model(library):
    net = Net(library, Spec(lambda m, ids, mask: jnp.log(ids - 5.0) * jnp.exp(mask)))
    found = jhooks.find_nonfinite(net)(jnp.arange(2), MASK)
    assert (found.path, found.origin) == ("", "module")


def test_a_bound_of_minus_inf_excuses_no_new_one(library):
    clipped = Spec(lambda m, x, least: (jnp.maximum(jnp.log(x), least), 2 * x))
    net = Net(library, Spec(lambda m, x, least: m.a(x, least)[1], a=clipped))
    found = jhooks.find_nonfinite(net)(jnp.arange(3.0), jnp.float32("-inf"))
    assert (found.path, found.origin) == ("a", "module")


GIVEN_AS = {
    "an argument": lambda net, x: net(x),
    "a keyword": lambda net, x: net(x=x),
    "a batch": lambda net, x: net({"spectrum": x, "labels": jnp.arange(2)}),
}


@pytest.mark.parametrize("form", GIVEN_AS)
def test_minus_inf_in_the_data_is_no_mask(library, form):
    def forward(m, x):
        return m.a(x["spectrum"] if isinstance(x, dict) else x)

    net = Net(library, Spec(forward, a=scale()))
    found = jhooks.find_nonfinite(lambda x: GIVEN_AS[form](net, x))(MASK)
    assert (found.path, found.origin) == ("", "input")

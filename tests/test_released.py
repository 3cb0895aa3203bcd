"""What users stored with a released version still opens, whole."""

import pathlib
import pickle

import jax
import pytest
import safetensors.flax
import stored
from nets import close, plain

import jhooks

RELEASED = pathlib.Path(__file__).parent / "released"


@pytest.fixture(scope="module")
def fresh():
    return stored.captures()


def assert_same(got, want):
    assert list(got) == list(want)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    close(got, want)
    assert str(got) == str(want)


def test_pickles_of_version_1(fresh):
    old = pickle.loads((RELEASED / "captured.pickle").read_bytes())
    assert_same(old, fresh)
    whole = old["whole"]
    assert isinstance(whole, jhooks.Captured)
    assert plain(whole["output"]["#1"]) == ([20, 40], {"n": 7})
    assert whole["kwargs"]["#1"] == {"mode": "fast"}
    assert whole.runs["grad_output"]["z"] == 1
    assert old["reduced"].scalars()["output/a/mean"] == 15
    assert plain(old["sweep"]["z"]) == [[15, 25], [20, 30]]


def test_state_dicts_of_version_1(library):
    old = safetensors.flax.load_file(RELEASED / f"{library}.safetensors")
    model, saved = stored.MODELS[library](seed=1)
    result = jhooks.load_state_dict(model, old, **saved)
    assert plain(jhooks.state_dict(model, variables=result.variables)) == plain(old)
    model, saved = stored.MODELS[library](seed=0)
    close(jhooks.state_dict(model, **saved), old)

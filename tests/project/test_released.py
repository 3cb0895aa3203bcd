"""What users stored with a released version still opens, whole."""

import copy
import io
import json
import pathlib
import pickle

import jax
import pytest
import safetensors.flax

import jhooks
from tests.nets import close, plain
from tests.project import stored

RELEASED = pathlib.Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def fresh():
    return stored.captures()


def assert_same(got, want):
    assert list(got) == list(want)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    close(got, want)
    assert str(got) == str(want)


@pytest.mark.all_cases
@pytest.mark.needs("sweep")
@pytest.mark.parametrize("name", ["captured.pickle", "captured_version_2.pickle"])
def test_pickles_of_each_version(fresh, name):
    old = pickle.loads((RELEASED / name).read_bytes())
    assert_same(old, fresh)
    whole = old["whole"]
    assert isinstance(whole, jhooks.Captured)
    assert plain(whole["output"]["#1"]) == ([20, 40], {"n": 7})
    assert whole["kwargs"]["#1"] == {"mode": "fast"}
    assert whole.runs["grad_output"]["z"] == 1
    assert old["reduced"].scalars()["output/a/mean"] == 15
    assert plain(old["sweep"]["z"]) == [[15, 25], [20, 30]]


@pytest.mark.all_cases
def test_state_dicts_of_version_1(library):
    old = safetensors.flax.load_file(RELEASED / f"{library}.safetensors")
    model, saved = stored.MODELS[library](seed=1)
    result = jhooks.load_state_dict(model, old, **saved)
    assert plain(jhooks.state_dict(model, variables=result.variables)) == plain(old)
    model, saved = stored.MODELS[library](seed=0)
    close(jhooks.state_dict(model, **saved), old)


@pytest.mark.all_cases
@pytest.mark.parametrize("is_warm", [False, True], ids=["before the first step", "after it"])
@pytest.mark.parametrize("name", stored.STATEFUL)
def test_the_states_of_hooks_of_version_1(name, is_warm):
    old = json.loads((RELEASED / "states.json").read_text())[name]
    handle, step = stored.STATEFUL[name]()
    with handle:
        if is_warm:
            step()
        handle.state = {key: 10 * total for key, total in old.items()}
        step()
    # The sites come in the same order, whatever their keys are now.
    assert plain(list(handle.state.values())) == [11 * total for total in old.values()]


@pytest.mark.needs("sweep")
@pytest.mark.parametrize("name", ["whole", "reduced", "one kind", "sweep"])
def test_new_pickles_name_only_public_paths(fresh, name):
    data = pickle.dumps(jax.device_get(fresh[name]))
    modules = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    assert_same(Reader(io.BytesIO(data)).load(), fresh[name])
    assert {module for module in modules if module.startswith("j")} == {"jhooks"}
    assert_same(copy.deepcopy(fresh[name]), fresh[name])


@pytest.mark.needs("sweep")
def test_a_pickle_of_a_later_version_is_refused(fresh):
    state = fresh["whole"].__getstate__() | {"format": 3}
    with pytest.raises(jhooks.HookError, match="newer jhooks"):
        copy.copy(fresh["whole"]).__setstate__(state)

import copy
import functools
import re

import flax
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.flax
import safetensors.numpy
from flax import linen as nn, nnx
from jax.experimental.layout import Format, Layout

import jhooks
from jhooks import HookError, load_state_dict, state_dict
from tests.models import LinenMlp, NnxMlp, X
from tests.nets import Net, Spec, chain, close, in_torch, mesh, plain, scale, warm

PARENT = Spec(None, a=scale(1.0), b=chain(c=scale(2.0)), w=3.0)
KEYS = ["fc.bias", "fc.kernel", "norm.bias", "norm.mean", "norm.scale", "norm.var"]
KEYS += ["out.bias", "out.kernel"]
RNG_KEYS = ["drop.rngs.count", "drop.rngs.key"]


def mlp(library, seed, dtype=jnp.float32):
    """A model that has run once, and the keywords that go with it."""
    if library == "nnx":
        model = NnxMlp(dtype, seed)
        for _ in range(seed + 1):
            model(X)
        return model, {}
    model, key = LinenMlp(dtype), jax.random.key(seed)
    variables = model.init(key, X, train=False)
    _, updated = model.apply(variables, X, rngs=key, mutable="batch_stats")
    return model, {"variables": variables | updated}


def load(model, state, saved, **options):
    """Loads, and returns the model's state dict afterwards."""
    result = load_state_dict(model, state, **saved, **options)
    return state_dict(model, variables=result.variables)


def assert_same(got, want):
    assert list(got) == list(want)
    for key in want:
        np.testing.assert_array_equal(got[key], want[key], strict=True)


def test_the_key_format(library):
    model, saved = mlp(library, 0)
    keys = RNG_KEYS * (library == "nnx") + KEYS
    assert list(state_dict(model, **saved)) == keys
    assert list(state_dict(model, **saved, prefix="net.")) == ["net." + key for key in keys]


def test_own_arrays_come_first_and_numbers_sort_as_numbers(library):
    net = Net(library, Spec(None, b_10=scale(), b_2=scale(), w=1.0))
    assert list(state_dict(net.model, **net.saved)) == ["w", "b_2.w", "b_10.w"]


def through_safetensors(state, folder):
    safetensors.flax.save_file(dict(state), folder / "model.safetensors")
    return safetensors.flax.load_file(folder / "model.safetensors")


def through_orbax(state, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "model", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "model")


@pytest.mark.parametrize("through", [through_safetensors, through_orbax])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_round_trip_through_a_file(library, through, dtype, tmp_path):
    (source, source_saved), (target, saved) = mlp(library, 0, dtype), mlp(library, 1, dtype)
    state = state_dict(source, **source_saved)
    assert_same(load(target, through(state, tmp_path), saved), state)
    if library == "nnx":  # The dropout masks go on alike.
        close(target(X), source(X))


def test_from_nnx_into_linen():
    (source, _), (target, saved) = mlp("nnx", 0), mlp("linen", 1)
    with pytest.raises(HookError, match="RNG state.*strict=False"):
        load_state_dict(target, state_dict(source), **saved)
    result = load_state_dict(target, state_dict(source), **saved, strict=False)
    assert list(result) == [[], RNG_KEYS]
    close(target.apply(result.variables, X, train=False), source(X, train=False))


def test_a_list_of_layers_loads_across_the_two_spellings():
    linen = nn.Sequential([nn.Dense(2)])
    variables = linen.init(jax.random.key(1), X)
    source, target = (nnx.Sequential(nnx.Linear(3, 2, rngs=nnx.Rngs(i))) for i in (2, 3))
    variables = load_state_dict(linen, state_dict(source), variables=variables).variables
    load_state_dict(target, state_dict(linen, variables=variables))
    close([linen.apply(variables, X), target(X)], [source(X)] * 2)


def test_a_scanned_partitioned_stack_goes_from_nnx_to_linen():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            init = nn.with_partitioning(nn.initializers.normal(), (None, "d"))
            return x @ self.param("kernel", init, (4, 4)), None

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    linen = nn.scan(Layer, length=3, metadata_params={nn.PARTITION_NAME: None}, **axes)()
    variables = flax.core.freeze(linen.init(jax.random.key(0), jnp.ones(4), None))
    source = nnx.vmap(lambda key: nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(key)))(
        jax.random.split(jax.random.key(1), 3)
    )
    loaded = load_state_dict(linen, state_dict(source), variables=variables).variables
    assert jax.tree.structure(loaded) == jax.tree.structure(variables)
    assert loaded["params"]["kernel"].names == (None, None, "d")
    first, second, third = source.kernel[...]
    close(linen.apply(loaded, jnp.ones(4), None)[0], jnp.ones(4) @ first @ second @ third)


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
        self.head = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(1))
        self.head.kernel = self.embed.kernel
        self.again = self.embed


def test_tied_weights_are_saved_once_and_load_by_any_name():
    model, one = Tied(), np.ones((1, 1))
    assert list(state_dict(model)) == ["again.kernel"]
    for value, names in enumerate([["again"], ["head"], ["embed", "head"]]):
        load_state_dict(model, {f"{name}.kernel": value * one for name in names})
        assert model.head.kernel is model.embed.kernel
        assert model.head.kernel[0, 0] == value
    with pytest.raises(HookError, match="tied in the model, but differ"):
        load_state_dict(model, {"embed.kernel": one, "head.kernel": -one})


def test_a_tied_linen_module_is_saved_once():
    shared = nn.Dense(3, use_bias=False)
    model = nn.Sequential([shared, shared])
    assert list(state_dict(model, variables=model.init(jax.random.key(0), X))) == [
        "layers_0.kernel"
    ]


def test_one_name_in_two_linen_collections():
    saved = {"variables": {"cache": {"w": jnp.zeros(())}, "params": {"w": jnp.ones(())}}}
    model = Net("linen", scale()).model
    assert plain(state_dict(model, **saved)) == {"w": 1, "w:cache": 0}
    result = load_state_dict(model, {"w": 5, "w:cache": 6}, **saved)
    assert plain(result.variables) == {"cache": {"w": 6}, "params": {"w": 5}}


def test_other_things_that_an_nnx_model_holds():
    class Odd(nnx.Module):
        def __init__(self, n):
            self.array, self.count = jnp.full(1, n), nnx.Variable(n)
            self.nested = nnx.data({"list": [nnx.Param(jnp.full(1, n)), np.full(1, n)]})
            self.history = nnx.Intermediate((jnp.full(1, n),))

    state = state_dict(Odd(1))
    assert list(state) == ["array", "count", "history.0", "nested.list.0", "nested.list.1"]
    assert_same(load(Odd(2), state, {}), state)


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_each_array_keeps_its_sharding_and_dtype(library, explicit, convert):
    net, sharding = Net(library, scale(np.zeros(8))), jax.NamedSharding(mesh(explicit), jax.P("d"))
    net.params = {"w": jax.device_put(jnp.zeros(8, jnp.bfloat16), sharding)}
    if library == "nnx":
        nnx.update(net.model, net.params)
    (loaded,) = load(net.model, {"w": convert(np.arange(8.0))}, net.saved).values()
    assert (loaded.sharding, loaded.dtype, plain(loaded)) == (sharding, jnp.bfloat16, [*range(8)])


def test_an_abstract_model_can_be_loaded(library):
    source, saved = mlp(library, 0)
    state = state_dict(source, **saved)
    if library == "nnx":
        target = nnx.eval_shape(NnxMlp)
    else:
        target, saved = source, jax.eval_shape(lambda: saved)
    assert_same(load(target, state, saved), state)


def test_nested_input_loads_and_shares_no_buffer_with_the_model(library):
    net = Net(library, PARENT)
    given = {"a": {"w": np.float64(4)}, "b.c": {"w": jnp.float32(5)}, "w": 6}
    loaded = load(net.model, given, net.saved)
    assert plain(loaded) == {"w": 6, "a.w": 4, "b.c.w": 5}
    loaded["b.c.w"].delete()
    assert given["b.c"]["w"] == 5


def test_one_error_lists_everything_and_nothing_changes(library):
    model, saved = mlp(library, 0)
    before = state_dict(model, **saved)
    state = {key: value + 1 for key, value in before.items() if key != "fc.bias"}
    state |= {"extra": X, "out.kernel": state["out.kernel"].T, "norm.var": "text"}
    given = dict(state)
    with pytest.raises(HookError) as caught:
        load_state_dict(model, state, **saved)
    for part in ["Missing key(s): 'fc.bias'", "Unexpected key(s): 'extra'", "'norm.var' is a str"]:
        assert part in str(caught.value)
    caught.match(r"'out.kernel': got shape \(2, 4\), but the model has \(4, 2\).*transposed")
    with pytest.raises(HookError):
        load_state_dict(model, state, **saved, strict=False)
    assert_same(state_dict(model, **saved), before)
    assert all(state[key] is given[key] for key in given.keys() | state.keys())


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        ("module.{}".format, "have the prefix 'module.'; remove it"),
        ("params.{}".format, "have the prefix 'params.'; remove it"),
        (lambda key: key.replace(".", "/"), "'/' as a separator"),
        (lambda key: key.replace("kernel", "weight"), "PyTorch's names"),
    ],
)
def test_the_error_points_out_a_likely_cause(library, rename, cause):
    model, saved = mlp(library, 0)
    state = {rename(key): value for key, value in state_dict(model, **saved).items()}
    with pytest.raises(HookError, match=cause):
        load_state_dict(model, state, **saved)


def test_misuse():
    (linen, saved), (model, _) = mlp("linen", 0), mlp("nnx", 0)
    params = saved["variables"]["params"]
    with pytest.raises(HookError, match="Pass `variables=`"):
        state_dict(linen)
    with pytest.raises(HookError, match="not collections"):
        state_dict(linen, variables=params)
    with pytest.raises(HookError, match="Leave out `variables`"):
        state_dict(model, **saved)
    with pytest.raises(HookError, match="dict of arrays"):
        load_state_dict(model, "file.npz")


def transcript(register, save, load):
    """Everything that the four hooks are told during a save and a load."""
    seen = []
    hooks = {
        "state_dict_pre": lambda m, prefix, keep_vars: seen.append((prefix, keep_vars)),
        "state_dict_post": lambda m, state, prefix, _: seen.append((prefix, list(state))),
        "load_state_dict_pre": lambda m, state, prefix, _, strict, *lists: seen.append(
            (prefix, list(state), strict, copy.deepcopy(lists))
        ),
        "load_state_dict_post": lambda m, keys: seen.append(
            (list(m.spec.children), keys.missing_keys[:], keys.unexpected_keys[:])
        ),
    }
    for kind, hook in hooks.items():
        register(f"register_{kind}_hook", hook)
    state = save()
    state["b.extra"] = state["stray"] = state.pop("a.w")
    return seen, list(load(state))


def test_the_hooks_are_told_what_pytorchs_are(library, torch):
    net, reference = Net(library, PARENT), in_torch(torch, PARENT)
    ours = transcript(
        lambda name, hook: getattr(jhooks, name)(net.model, hook, at="**"),
        lambda: state_dict(net.model, **net.saved),
        lambda state: load_state_dict(net.model, state, **net.saved, strict=False),
    )
    theirs = transcript(
        lambda name, hook: [getattr(m, name)(hook) for m in reference.modules()],
        reference.state_dict,
        lambda state: reference.load_state_dict(state, strict=False),
    )
    assert ours == theirs
    assert len(ours[0]) == 16


@pytest.mark.all_cases
def test_a_load_pre_hook_opens_an_old_checkpoint(library):
    def rename(module, state, prefix, *_):
        assert module.spec is PARENT.children["b"]
        state[prefix + "c.w"] = state.pop(prefix + "old.w")

    net, state = Net(library, PARENT), {"w": 0, "a.w": 0, "b.old.w": 9}
    with net.on("load_state_dict_pre", rename, at="b"):
        assert load(net.model, state, net.saved)["b.c.w"] == 9
    assert "b.old.w" in state
    with pytest.raises(HookError):
        load(net.model, state, net.saved)


@pytest.mark.all_cases
def test_a_load_post_hook_sees_the_new_values_and_can_forgive_keys(library):
    net, seen = Net(library, PARENT), []

    def forgive(module, keys):
        seen.append(module.variables["params"]["w"] if library == "linen" else module.w[...])
        keys.missing_keys.clear(), keys.unexpected_keys.clear()

    net.on("load_state_dict_post", forgive)
    assert list(load_state_dict(net.model, {"w": 8, "stray": 0}, **net.saved)) == [[], []]
    assert seen == [8]


@pytest.mark.all_cases
def test_save_hooks_can_add_and_drop_keys_and_may_be_bound_methods(library):
    class Editor:
        def edit(self, module, state, prefix, metadata):
            state[prefix + "doubled"] = 2 * state.pop(prefix + "w")

    net, prefixes = Net(library, PARENT), []
    net.on("state_dict_pre", lambda m, prefix, keep_vars: prefixes.append(prefix), at="b.c")
    with net.on("state_dict_post", Editor().edit, at="b.c"):
        state = state_dict(net.model, **net.saved, prefix="x.")
    assert plain(state) == {"x.w": 3, "x.a.w": 1, "x.b.c.doubled": 4}
    assert "b.c.w" in state_dict(net.model, **net.saved)
    assert prefixes == ["x.b.c.", "b.c."]


@pytest.mark.parametrize(
    ("kind", "hook", "error"),
    [
        ("load_state_dict_post", lambda *_: 1 // 0, ZeroDivisionError),
        ("load_state_dict_post", lambda *_: "something", HookError),
        ("load_state_dict_pre", lambda *args: args[-1].append("Refused."), HookError),
    ],
)
def test_a_failing_hook_leaves_the_model_as_it_was(library, kind, hook, error):
    net = Net(library, PARENT)
    before = state_dict(net.model, **net.saved)
    net.on(kind, hook, at="b")
    with pytest.raises(error):
        load(net.model, dict.fromkeys(before, 0), net.saved)
    assert_same(state_dict(net.model, **net.saved), before)


def test_a_save_post_hook_must_return_none(library):
    net = Net(library, PARENT)
    net.on("state_dict_post", lambda m, state, *_: state)
    with pytest.raises(HookError, match="must return None"):
        state_dict(net.model, **net.saved)


def test_compact_modules_are_selected_by_path_and_refuse_a_class():
    (model, saved), seen = mlp("linen", 0), []
    hook = lambda m, prefix, _: seen.append((m, prefix))  # noqa: E731
    with jhooks.register_state_dict_pre_hook(model, hook, at="fc"):
        state_dict(model, **saved)
    assert seen == [(None, "fc.")]
    with jhooks.register_state_dict_pre_hook(nn.Dense, hook):
        with pytest.raises(HookError, match="Select it by path"):
            state_dict(model, **saved)


def test_variables_that_hold_refs_are_saved_and_loaded_in_place():
    with nnx.var_defaults(ref=True):
        model, source = (nnx.Linear(3, 2, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    model.count, source.count = jax.new_ref(jnp.zeros(())), jax.new_ref(jnp.ones(()))
    forward, before = warm(lambda x: model(x), X), state_dict(model)
    assert list(before) == ["bias", "count", "kernel"]
    with pytest.raises(HookError, match="Unexpected"):
        load_state_dict(model, state_dict(source) | {"extra": X})
    assert_same(state_dict(model), before)
    load_state_dict(model, state_dict(source, keep_vars=True))
    close((forward(), model.count[...]), (source(X), 1))
    assert not np.array_equal(before["kernel"], model.kernel[...])


@pytest.mark.parametrize("how", ["held", "loaded"])
def test_a_transposed_numpy_weight_survives_safetensors(library, how, tmp_path):
    w, net = np.arange(6.0, dtype=np.float32).reshape(2, 3).T, Net(library, scale())
    net.params = {"w": w if how == "held" else np.zeros((3, 2), np.float32)}
    if library == "nnx":
        net.model.w.set_raw_value(net.params["w"])
    state = (
        state_dict(net.model, **net.saved)
        if how == "held"
        else load(net.model, {"w": w}, net.saved)
    )
    safetensors.numpy.save_file(state, tmp_path / "w")
    assert_same(safetensors.numpy.load_file(tmp_path / "w"), {"w": w})


def test_two_variables_with_one_key_are_an_error(library):
    net = Net(library, Spec(None, a=chain(b=scale()), **{"a.b": scale()}))
    for action in (state_dict, functools.partial(load_state_dict, state={"a.b.w": 1})):
        with pytest.raises(HookError, match="would have the key 'a.b.w'.*Rename"):
            action(net.model, **net.saved)


def test_two_members_of_one_nnx_module_with_one_key_are_an_error():
    model = nnx.Dict({"a.b": nnx.Param(X), "a": nnx.data({"b": nnx.Param(X)})})
    with pytest.raises(HookError, match="would have the key 'a.b'"):
        state_dict(model)


def test_a_dotted_name_beside_its_prefix_loads(library):
    net = Net(library, Spec(None, a=chain(c=Spec(None, v=1.0)), **{"a.c": scale()}))
    assert plain(load(net.model, {"a.c.v": 5, "a.c.w": 6}, net.saved)) == {"a.c.v": 5, "a.c.w": 6}


@pytest.mark.parametrize(
    ("dtype", "lossy", "exact"),
    [
        ("int8", 0.5, 3.0),
        ("int8", 300, 3),
        ("bool", 2, 1),
        ("float16", 1e6, 0.1),
        ("float32", 1j, 1),
    ],
)
def test_a_cast_that_changes_values_warns(library, dtype, lossy, exact):
    net = Net(library, scale())
    net.params = {"w": jnp.zeros((), dtype)}
    if library == "nnx":
        net.model.w.set_raw_value(net.params["w"])
    assert load(net.model, {"w": exact}, net.saved)["w"] == np.array(exact, dtype)
    with pytest.warns(Warning) as caught:
        load(net.model, {"w": lossy}, net.saved)
    assert re.match(
        f"Loading 'w' casts .* {dtype}, which", str(caught.pop(jhooks.HookWarning).message)
    )


def test_pytorchs_parameters_and_bfloat16_load(library, torch):
    net, reference = Net(library, PARENT), in_torch(torch, PARENT)
    state = dict(reference.named_parameters()) | {"a.w": torch.tensor(1.5, dtype=torch.bfloat16)}
    assert plain(load(net.model, state, net.saved)) == {"w": 3, "a.w": 1.5, "b.c.w": 2}


def test_keep_vars(library):
    net, flags = Net(library, PARENT), []
    net.on("state_dict_pre", lambda m, prefix, keep_vars: flags.append(keep_vars))
    kept = state_dict(net.model, **net.saved, keep_vars=True)
    assert kept["a.w"] is (net.model.a.w if library == "nnx" else net.params["a"]["w"])
    assert plain(load(net.model, kept, net.saved)) == {"w": 3, "a.w": 1, "b.c.w": 2}
    assert flags == [True, False]


def test_linen_variables_with_numbers_for_names():
    saved = {"variables": {"params": {"layers": {0: {"w": 1.0}, 1: 2.0}}}}
    state = load(nn.Dense(1), {"layers.0.w": 3, "layers.1": 4}, saved)
    assert plain(state) == {"layers.1": 4, "layers.0.w": 3}


def test_a_column_major_array_is_not_scrambled_by_safetensors(library):
    net = Net(library, scale(np.zeros((2, 3))))
    w = jnp.arange(6.0).reshape(2, 3)
    w = jax.device_put(w, Format(Layout((1, 0)), w.sharding))
    if library == "linen":
        net.params["w"] = w
    else:
        net.model.w.set_value(w)
    data = safetensors.flax.save(jhooks.state_dict(net.model, **net.saved))
    assert plain(safetensors.flax.load(data)) == {"w": [[0, 1, 2], [3, 4, 5]]}

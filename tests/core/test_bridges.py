"""Paths go on through `nnx.bridge.ToNNX` and `ToLinen`."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookError, HookWarning
from tests.nets import BY_INSTANCE_AND_CLASS, EAGER, Log, plain, warm
from tests.small_hooks import add_one

ONE = jnp.float32(1)


class LinenRelu(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return self.param("w", lambda key: jnp.float32(2)) * jax.nn.relu(x), None


class LinenInner(nn.Module):
    @nn.compact
    def __call__(self, x):
        scan = nn.scan(
            LinenRelu, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return scan(name="layers")(self.embed(x), None)[0]

    def embed(self, x):
        return jax.nn.relu(x)


class NnxRelu(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.full(2, 2.0))

    def __call__(self, x, _):
        return self.w * jax.nn.relu(x), None


class NnxInner(nnx.Module):
    def __init__(self):
        self.layers = NnxRelu()

    def __call__(self, x):
        return jax.lax.scan(lambda x, layer: layer(x, None), self.embed(x), self.layers)[0]

    def embed(self, x):
        return jax.nn.relu(x)


class NnxOuter(nnx.Module):
    def __init__(self):
        self.llm = nnx.bridge.ToNNX(LinenInner(), rngs=nnx.Rngs(0)).lazy_init(ONE)
        self.twin = nnx.bridge.ToNNX(LinenInner(), rngs=nnx.Rngs(0)).lazy_init(ONE)

    def __call__(self, x):
        return self.twin(self.llm(x))


class LinenOuter(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nnx.bridge.to_linen(NnxInner, skip_rng=True, name="llm")(x)
        return nnx.bridge.to_linen(NnxInner, skip_rng=True, name="twin")(x)


class Bridged:
    """Two equal models of the other library, each of which doubles its input twice."""

    def __init__(self, library):
        if library == "linen":
            self.model, self.inner, self.layer = LinenOuter(), NnxInner, NnxRelu
            variables = self.model.init(jax.random.key(0), ONE)
            self.forward = lambda x: self.model.apply(variables, x)
        else:
            self.model, self.inner, self.layer = NnxOuter(), LinenInner, LinenRelu
            self.forward = lambda x: nnx.jit(lambda model, x: model(x))(nnx.clone(self.model), x)


@pytest.fixture
def net(library):
    return Bridged(library)


def add_one_to_carry(module, args, out):
    return out[0] + 1, None


@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize(
    ("at", "hook", "want"),
    [
        ("llm", add_one, 20),
        ("llm.layers", add_one_to_carry, 28),
        ("twin.layers", add_one_to_carry, 19),
        ("*.layers", add_one_to_carry, 31),
        ("llm.layers:relu", add_one, 40),
        ("twin:relu", add_one, 20),
        ("llm.embed()", add_one, 32),
        (lambda path, module: path == "twin", add_one, 17),
    ],
)
@pytest.mark.parametrize("run", [jax.jit, EAGER])
def test_a_hook_behind_a_bridge(net, by, at, hook, want, run):
    step = run(net.forward) if run is jax.jit else run(net.forward, net.model)
    step(ONE)
    with jhooks.register_forward_hook(by(net.model), hook, at=at):
        assert step(ONE) == want
    assert step(ONE) == 16


@pytest.mark.parametrize("by", [lambda model: model, type, lambda model: None])
def test_a_capture_has_each_call_once(net, by):
    _, got = jax.jit(jhooks.capture(net.forward, by(net.model), grad=True))(ONE)
    assert plain(dict(got["output"])) == {
        "llm.layers": ([2, 4], None),
        "llm": 4,
        "twin.layers": ([8, 16], None),
        "twin": 16,
        "": 16,
    }
    assert got["grad_output"]["llm.layers"][0].tolist() == [8, 4]


def test_a_class_selects_the_wrapped_model_itself(net):
    _, got = jhooks.capture(net.forward, net.model, at=[net.inner, net.layer])(ONE)
    name = f"<{net.inner.__name__}>"
    assert list(got["output"]) == ["llm.layers", f"llm.{name}", "twin.layers", f"twin.{name}"]


def test_a_target_behind_the_bridge_counts_from_the_wrapped_model(net):
    step, log = warm(net.forward, ONE), Log()
    note_path = lambda module, args: log.append(jhooks.current_path())  # noqa: E731
    with jhooks.register_forward_pre_hook(net.inner, note_path, at="layers", host=True):
        step()
        assert log.read() == ["layers"] * 4
        with jhooks.register_forward_hook(net.model, add_one_to_carry, at="llm.layers"):
            step()
        assert log.read() == ["layers"] * 4


def test_a_global_hook_has_the_whole_path(net):
    step, log = warm(net.forward, ONE), Log()
    note_path = lambda module, args: log.append(jhooks.current_path())  # noqa: E731
    with jhooks.register_module_forward_pre_hook(note_path, host=True):
        step()
    assert log.read()[:5] == ["", "llm", f"llm.<{net.inner.__name__}>", "llm.layers", "llm.layers"]


def test_state_and_backward_hooks_keep_two_bridges_apart(net):
    step = warm(jax.grad(net.forward), ONE)
    total = lambda module, grads, state: (None, state + grads[0])  # noqa: E731
    options = {"at": net.layer, "state": jnp.float32(0)}
    with jhooks.register_full_backward_pre_hook(net.model, total, **options) as handle:
        step()
    assert plain(handle.state) == {"llm.layers": [8, 4], "twin.layers": [2, 1]}


@pytest.mark.needs("sweep", "watch")
def test_the_tools_reach_behind_a_bridge(net):
    swept = jhooks.sweep(net.forward, net.model, lambda x, _: x + 1, at="*.layers:relu")(ONE)
    assert plain(dict(swept)) == {"llm.layers:relu": [32, 24], "twin.layers:relu": [20, 18]}
    step = warm(net.forward, ONE)
    with jhooks.watch(net.model, at="twin.layers:relu", values="output", reduce=jnp.mean) as run:
        step()
    assert run.history["output/twin.layers:relu[1]"].tolist() == [8]
    found = jhooks.find_nonfinite(net.forward, net.model)(jnp.float32(3e37))
    assert (found.path, found.index) == ("twin.layers", 1)


def test_a_summary_has_the_paths_and_counts_of_the_parameters(net):
    rows = jhooks.summary(net.forward, net.model)(ONE)
    assert [(row.path, row.params) for row in rows if row.path.startswith("llm")] == [
        ("llm:relu", 0),
        ("llm.embed()", 2),
        ("llm.layers:relu", 0),
        ("llm.layers", 2),
        ("llm", 2),
    ]
    assert rows[-1].params == 4


@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize("at", ["twin.layres", ["llm", "twin.layres"]], ids=str)
def test_a_miss_behind_a_bridge_gets_the_nearest_path(net, by, at):
    message = "at='twin.layres' matches no module.*closest paths are 'twin.layers'"
    with pytest.raises(HookError, match=message):
        jhooks.capture(net.forward, by(net.model), at=at)(ONE)
    with pytest.warns(HookWarning, match=message) as warned:
        with jhooks.register_forward_hook(by(net.model), add_one, at=at):
            net.forward(ONE)
    assert len(warned) == 1


@pytest.mark.parametrize("at", ["lml.layers", "lml.*"])
def test_a_path_that_leads_into_no_bridge_is_refused_at_once(at):
    with pytest.raises(HookError, match="closest paths are 'llm'"):
        jhooks.register_forward_hook(NnxOuter(), add_one, at=at)


def test_a_bridge_as_the_target_has_the_methods_of_its_model():
    model = NnxOuter().llm
    step = warm(lambda x: nnx.clone(model).embed(x), ONE)
    with jhooks.register_forward_hook(model, add_one, at="embed()"):
        assert step() == 2


def test_the_other_library_is_patched_only_while_a_hook_leads_into_it():
    net = Bridged("linen")
    original = NnxRelu.__call__
    with jhooks.register_forward_hook(net.model, add_one, at="llm"):
        net.forward(ONE)
        assert NnxRelu.__call__ is original
    with jhooks.register_forward_hook(net.model, add_one_to_carry, at="llm.layers"):
        net.forward(ONE)
        assert NnxRelu.__call__ is not original
    assert NnxRelu.__call__ is original


def test_a_predicate_that_only_knows_its_own_library_is_refused(net, library):
    def is_twin(path, module):
        # Neither library's modules have the other's attribute.
        _ = module.scope if library == "linen" else module.iter_modules
        return path == "twin"

    step = warm(net.forward, ONE)
    with pytest.raises(HookError, match="raised AttributeError for a module behind a bridge"):
        with jhooks.register_forward_hook(net.model, add_one, at=[is_twin, "llm.embed()"]):
            step()


def test_a_call_number_behind_a_bridge_is_refused_if_only_the_bridge_runs(library):
    class Parent(nn.Module):
        def setup(self):
            self.llm = nnx.bridge.to_linen(NnxInner, skip_rng=True)

    def bridge_alone(model, x):
        return model.llm(x)

    if library == "linen":
        model = Parent()
        variables = model.init(jax.random.key(0), ONE, method=bridge_alone)
        step = warm(lambda x: model.apply(variables, x, method=bridge_alone), ONE)
    else:
        model = NnxOuter()
        step = warm(bridge_alone, model, ONE)
    with pytest.raises(HookError, match="the count starts again"):
        with jhooks.register_forward_hook(model, add_one, at="llm.embed()#0"):
            step()


def test_keys_without_a_target_count_from_the_outermost_module(net):
    def carries(target, at):
        _, got = jhooks.capture(net.forward, target, at=at)(ONE)
        return {key: plain(out[0]) for key, out in got["output"].items()}

    warm(net.forward, ONE)
    assert carries(None, net.layer) == {"llm.layers": [2, 4], "twin.layers": [8, 16]}
    from_the_wrapped_model = {"layers#0": [2, 4], "layers#1": [8, 16]}
    assert carries(None, "layers") == from_the_wrapped_model
    assert carries(net.inner, "layers") == from_the_wrapped_model

import copy
import dataclasses
import functools
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import BY_INSTANCE_AND_CLASS, Log, Net, Nnx, Spec, chain, plain, scale, warm
from tests.small_hooks import add_one, negate

BLOCK = chain(attn=scale(), mlp=chain(fc=scale()))
MODEL = chain(blocks=chain(**{"0": BLOCK, "1": BLOCK}), head=scale())


def paths_reached(forward, target, **options):
    log = Log()
    record = lambda *_: log.append(jhooks.current_path())  # noqa: E731
    with jhooks.register_forward_hook(target, record, host=True, **options):
        forward()
    return log


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("at", "want"),
    [
        (None, [""]),
        ("blocks.1.attn", ["blocks.1.attn"]),
        ("blocks/1/attn", ["blocks.1.attn"]),
        ("blocks[1].attn", ["blocks.1.attn"]),
        ("*", ["blocks", "head"]),
        ("blocks.*.m*", ["blocks.0.mlp", "blocks.1.mlp"]),
        ("**.fc", ["blocks.0.mlp.fc", "blocks.1.mlp.fc"]),
        ("blocks.1.mlp.**", ["blocks.1.mlp.fc", "blocks.1.mlp"]),
        (lambda path, module: module.spec is BLOCK, ["blocks.0", "blocks.1"]),
        (["head", "h*", lambda path, _: path == "blocks"], ["blocks", "head"]),
    ],
)
def test_each_form_of_at(library, at, want):
    net = Net(library, MODEL)
    assert paths_reached(warm(net, 1.0), net.model, at=at) == want


def test_a_class_target_reaches_every_depth_and_counts_at_from_each_instance(library):
    net = Net(library, MODEL)
    forward = warm(net, 1.0)
    everything = [path for path, _ in jhooks.named_modules(net.model, 1.0)]
    assert len(everything) == 11
    assert sorted(paths_reached(forward, net.cls)) == sorted(everything)
    assert sorted(paths_reached(forward, net.model, at=net.cls)) == sorted(everything)
    assert paths_reached(forward, net.cls, at="mlp.fc") == ["blocks.0.mlp.fc", "blocks.1.mlp.fc"]


class LinenCoder(nn.Module):
    def setup(self):
        self.inner = nn.Sequential([jnp.square])

    def encode(self, x):
        return self.inner(x)

    def __call__(self, x):
        return self.encode(x) + 100


class NnxCoder(nnx.Module):
    def __init__(self):
        self.inner = nnx.Sequential(jnp.square)

    def encode(self, x):
        return self.inner(x)

    def __call__(self, x):
        return self.encode(x) + 100


def coder(library, base=None):
    model = (base or {"linen": LinenCoder, "nnx": NnxCoder}[library])()
    if library == "linen":
        return model, lambda x, method="__call__": model.apply({}, x, method=method)
    return model, lambda x, method="__call__": getattr(model, method)(x)


def test_another_method_can_be_hooked(library):
    model, run = coder(library)
    forward = warm(run, 3.0)
    jhooks.register_forward_hook(model, negate, method="encode")
    assert forward() == 91


@BY_INSTANCE_AND_CLASS
def test_paths_are_the_same_when_entering_through_another_method(library, by):
    model, run = coder(library)
    assert paths_reached(warm(lambda x: run(x, "encode"), 3.0), by(model), at="inner") == ["inner"]


def test_a_hook_fires_once_through_super_and_on_classes_defined_later(library):
    base = type(coder(library)[0])
    jhooks.register_forward_hook(base, add_one)

    class Later(base):
        def __call__(self, x):
            return 2 * super().__call__(x)

    class Inheriting(Later):
        pass

    assert jax.jit(coder(library, Inheriting)[1])(3.0) == 219


def test_a_recursive_call_is_a_call(library):
    net = Net(library, Spec(lambda m, x, n: m(x, n - 1) if n else x))
    forward = warm(lambda x: net(x, 2), 0.0)
    net.on("forward", add_one)
    assert forward() == 3


def test_a_twin_with_other_fields_is_not_hooked(library):
    net, twin = Net(library, scale()), Net(library, scale())
    both = warm(lambda x: (net(x), twin(x)), 1.0)
    net.on("forward", negate)
    assert plain(both()) == (-3, 3)


def test_linen_modules_are_values():
    def build(features):
        return nn.Sequential([nn.Dense(features, kernel_init=nn.initializers.ones)])

    variables = {n: build(n).init(jax.random.key(0), jnp.ones(1)) for n in (1, 2)}
    both = warm(lambda x: [build(n).apply(variables[n], x).sum() for n in (1, 2)], jnp.ones(1))
    jhooks.register_forward_hook(build(2), negate, at="layers_0")
    assert plain(both()) == [1, -2]


def test_linen_hooks_do_not_fire_in_init():
    net = Net("linen", scale())
    net.on("forward", negate)
    assert net.model.init_with_output(jax.random.key(0), 1.0)[0] == 3


class Double(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Sequential([lambda x: 2 * x], name="inner")(x)


JittedDouble = nn.jit(Double)


class TwoBlocks(nn.Module):
    tag: int = 0

    def setup(self):
        self.first, self.second = JittedDouble(), JittedDouble()

    def __call__(self, x):
        return self.first(x), self.second(x)


@pytest.mark.parametrize(("at", "want"), [("first", (-2, 2)), ("second.inner", (2, -2))])
def test_nn_jit_tells_equal_blocks_apart(at, want):
    def run(x):
        return TwoBlocks().apply({}, x), TwoBlocks(tag=1).apply({}, x)

    run(1.0)
    jhooks.register_forward_hook(TwoBlocks(), negate, at=at)
    assert plain(run(1.0)) == (want, (2, 2))


def test_a_lifted_child_called_directly_keeps_its_root():
    jhooks.register_forward_hook(TwoBlocks(), negate, at="second.inner")
    assert TwoBlocks().apply({}, 1.0, method=lambda m, x: m.second(x)) == -2
    assert TwoBlocks().bind({}).second(1.0) == -2


def test_a_lifted_class_or_instance_is_a_target():
    for target in (JittedDouble, JittedDouble(), Double()):
        with jhooks.register_forward_hook(target, negate):
            assert JittedDouble().apply({}, 1.0) == -2


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit])
def test_an_nnx_twin_sharing_a_compiled_function_is_not_hooked(jit):
    spec = chain(a=scale())
    model, twin, forward = Nnx(spec), Nnx(spec), jit(lambda m, x: m(x))
    forward(model, 1.0), forward(twin, 1.0)
    earlier = nnx.clone(model)
    jhooks.register_forward_hook(model, negate, at="a")
    later = nnx.clone(model)
    assert [forward(m, 1.0) for m in (model, twin, earlier, later, model)] == [-3, 3, 3, -3, -3]


def test_an_nnx_submodule_is_a_target_and_knows_its_full_path():
    model = Nnx(MODEL)
    forward = functools.partial(nnx.jit(lambda m, x: m(x)), model, 1.0)
    forward()
    assert paths_reached(forward, getattr(model.blocks, "1"), at="mlp") == ["blocks.1.mlp"]


def test_an_nnx_class_target_reaches_an_earlier_graphdef_and_cached_partial():
    model = Nnx(chain(a=scale()))
    graphdef, state = nnx.split(model)
    merged = warm(lambda state: nnx.merge(graphdef, state)(1.0), state)
    cached = nnx.cached_partial(nnx.jit(lambda m, x: m(x)), model)
    cached(1.0)
    jhooks.register_forward_hook(Nnx, negate, at="a")
    assert (merged(), cached(1.0)) == (-3, -3)


@BY_INSTANCE_AND_CLASS
def test_nnx_modules_are_known_inside_the_models_own_transforms(by):
    call = nnx.jit(lambda m, x: m(x))
    layer = scale()

    def body(m, x):
        x = call(m.a, call(m.b, x))
        stack = jax.tree.map(lambda w: jnp.stack([w, w]), m.c)
        return jax.lax.scan(lambda x, layer: (layer(x), None), x, stack)[0]

    model = Nnx(Spec(body, a=layer, b=layer, c=layer))
    model(1.0)
    assert paths_reached(lambda: model(1.0), by(model), at=["a", "c"]) == ["a", "c", "c"]


def test_a_tied_module_is_hooked_at_each_call_by_either_name(library):
    class LinenTied(nn.Module):
        def setup(self):
            self.a = self.b = nn.Sequential([jnp.square])

        def __call__(self, x):
            return self.b(self.a(x))

    class NnxTied(nnx.Module):
        def __init__(self):
            self.a = self.b = nnx.Sequential(jnp.square)

        def __call__(self, x):
            return self.b(self.a(x))

    model, run = coder(library, LinenTied if library == "linen" else NnxTied)
    forward = warm(run, 1.0)
    for at in ("a", "*") if library == "linen" else ("a", "b", ["a", "b"]):
        with jhooks.register_forward_hook(model, add_one, at=at):
            assert forward() == 5


def test_nnx_methods_from_mixins_and_decorators_are_hooked():
    class Mixin:
        def __call__(self, x):
            return x

    class Mixed(Mixin, nnx.Module):
        pass

    class Decorated(nnx.Module):
        @nnx.jit
        def __call__(self, x):
            return x

    for model in (Mixed(), Decorated()):
        with jhooks.register_forward_hook(model, add_one):
            assert model(1.0) == 2
        assert model(1.0) == 1
    assert "__call__" not in vars(Mixed)


def test_an_nnx_hook_survives_sow_pop_and_mode_changes():
    model = Nnx(Spec(lambda m, x: m.sow(nnx.Intermediate, "seen", x) * 0 + x))
    forward = nnx.jit(lambda m, x: m(x))
    jhooks.register_forward_hook(model, add_one)
    for _ in range(2):
        assert forward(model, 1.0) == 2
        nnx.pop(model, nnx.Intermediate)
        model.eval()
        assert jax.jit(lambda m, x: m(x))(model, 1.0) == 2


def test_mapping_over_a_hooked_and_an_unhooked_nnx_model_names_the_way_out():
    model = Nnx(scale())
    average = nnx.clone(model)
    with jhooks.register_forward_hook(model, negate):
        with pytest.raises(ValueError, match="register the hook on the model's class"):
            jax.tree.map(jnp.add, model, average)
        hooked_copy = nnx.clone(model)
    assert jax.tree.map(jnp.add, hooked_copy, average)(1.0) == 6
    with jhooks.register_forward_hook(Nnx, negate):
        assert jax.tree.map(jnp.add, model, average)(1.0) == -6


class Picklable(nnx.Module):
    def __call__(self, x):
        return x


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_deep_copies_and_pickles_of_an_nnx_model_are_unhooked(duplicate):
    model = Picklable()
    jhooks.register_forward_hook(model, lambda m, args, out: -out)
    assert b"jhooks" not in pickle.dumps(model)
    assert (model(1), duplicate(model)(1), copy.copy(model)(1)) == (-1, 1, -1)


def test_a_handle_keeps_no_model_alive_and_outlives_it(library):
    net = Net(library, chain(a=scale()))
    handle = net.on("full_backward", lambda m, gi, go: (-gi[0],), at="**")
    assert jax.grad(net)(1.0) == 3
    model = weakref.ref(net.model)
    del net
    gc.collect()
    assert model() is None
    handle.remove()
    handle.remove()
    assert jhooks.list_hooks() == []


def test_with_removes_the_hook_on_an_error(library):
    net = Net(library, scale())
    with pytest.raises(KeyError), net.on("forward", negate):
        raise KeyError
    assert net(1.0) == 3


def test_named_modules_gives_the_paths_of_the_parameter_tree(library):
    net = Net(library, BLOCK)
    listed = jhooks.named_modules(net.model, jnp.ones(()))
    assert [path for path, _ in listed] == ["", "attn", "mlp", "mlp.fc"]
    assert listed[0][1] is net.model
    assert listed[1][1].spec is BLOCK.children["attn"]


def test_named_modules_sees_into_a_warm_nn_jit():
    TwoBlocks().init(jax.random.key(0), 1.0)
    for _ in range(2):
        paths = [path for path, _ in jhooks.named_modules(TwoBlocks(), 1.0)]
        assert paths == ["", "first", "first.inner", "second", "second.inner"]


def test_list_hooks_describes_each_hook(library):
    net = Net(library, BLOCK)
    handle = net.on("forward", negate, at="mlp.*")
    name = net.cls.__name__
    assert repr(jhooks.list_hooks()[0]).startswith("forward hook negate (small_hooks.py:")
    assert repr(jhooks.list_hooks()[0]).endswith(f" on {name} at 'mlp.*': not matched yet")
    net(1.0)
    handle.disable()
    assert repr(handle).endswith(": matched, disabled>")
    jhooks.remove_all_hooks()
    assert jhooks.list_hooks() == []


@pytest.mark.parametrize("overrides", [False, True])
def test_a_subclass_of_a_lifted_class_is_hooked_once(overrides):
    class Inheriting(nn.remat(Double)):
        pass

    class Overriding(nn.remat(Double)):
        def __call__(self, x):
            return super().__call__(x)

    cls = Overriding if overrides else Inheriting
    for model in (cls(), nn.Sequential([cls()])):
        for target in (cls, Double):
            with jhooks.register_forward_hook(target, add_one):
                assert model.apply({}, 1.0) == 3


def test_a_linen_module_built_in_a_hook_is_not_adopted():
    def probe(module, args):
        return nn.Sequential([jnp.negative]).apply({}, args[0])

    jhooks.register_forward_pre_hook(TwoBlocks(), probe)
    assert plain(TwoBlocks().apply({}, 1.0)) == (-2, -2)


def test_a_callable_subclass_of_nnx_list_is_hooked():
    class Layers(nnx.List):
        def __call__(self, x):
            return self[0](x)

    model = Layers([nnx.Sequential(jnp.square)])
    assert paths_reached(warm(lambda x: model(x), 1.0), model, at="**") == ["0", ""]


def test_an_nnx_model_may_stack_its_layers_and_return_copies_of_itself():
    layer = scale()

    def body(m, x):
        stack = jax.tree.map(lambda *ws: jnp.stack(ws), m.a, m.b)
        x = jax.lax.scan(lambda x, layer: (layer(x), None), x, stack)[0]
        return jax.tree.map(jnp.negative, m), m.head(x)

    model = Nnx(Spec(body, a=layer, b=layer, head=scale()))
    jhooks.register_forward_hook(Nnx, add_one, at="head")
    _, ys = jax.lax.scan(lambda model, _: model(1.0), model, length=2)
    assert ys.tolist() == [28, -26]


def test_an_nnx_model_may_hold_a_dict_that_is_no_pytree():
    model = Nnx(scale())
    vars(model)["labels"] = {0: "cat", "other": 1}  # JAX cannot sort these keys.
    jhooks.register_forward_hook(model, add_one)
    assert model(1.0) == 4


def test_functions_that_an_nnx_class_merely_holds_are_left_alone():
    def identity(x):
        return x

    jhooks.register_module_forward_hook(add_one)

    @dataclasses.dataclass
    class Model(nnx.Module):
        activation: object = identity

        def version():
            return 7

        def __call__(self, x):
            return self.activation(x)

    assert (Model().activation, Model.version(), Model()(1)) == (identity, 7, 2)


@BY_INSTANCE_AND_CLASS
def test_an_nnx_module_that_is_no_pytree(by):
    class Model(nnx.Module, pytree=False):
        def __init__(self):
            self.layers = [Nnx(scale()), Nnx(scale())]

        def __call__(self, x):
            return self.layers[1](self.layers[0](x))

    model, step = Model(), nnx.jit(jax.grad(lambda x, model: model(x)))
    step(1.0, model)
    jhooks.register_full_backward_hook(by(model), lambda m, gi, go: (gi[0] + 1,), at="layers.1")
    assert step(1.0, model) == 12
    assert jhooks.capture(step, model)(1.0, model)[1]["output"]["layers.0"] == 3


def test_a_rule_of_nn_custom_vjp_that_is_traced_after_the_call_keeps_its_path():
    def body(module, x):
        f = lambda m, x: m.a(x)  # noqa: E731
        return nn.custom_vjp(f, lambda m, x: nn.vjp(f, m, x), lambda back, g: back(g))(module, x)

    net = Net("linen", chain(outer=Spec(body, a=scale())))
    step = warm(jax.grad(jax.jit(net.forward), 1), net.params, 1.0)
    net.on("full_backward", lambda m, gi, go: (gi[0] + 1,), at="outer.a")
    assert step() == 4


def test_removing_the_hooks_of_one_target(library):
    net, other, tx = (
        Net(library, scale()),
        Net(library, scale()),
        jhooks.hooked_optimizer(optax.sgd(1)),
    )
    both = warm(lambda x: (net(x), other(x)), 1.0)
    for target, amount in [(net.model, 1), (other.model, 10), (net.cls, 100)]:
        jhooks.register_forward_hook(target, lambda m, args, out, k=amount: out + k)
    jhooks.register_module_forward_hook(lambda m, args, out: out + 1000)
    jhooks.register_parametrization(net.model, lambda w: 2 * w)
    jhooks.register_step_pre_hook(tx, lambda grads, state, params: grads)
    assert plain(both()) == (1107, 1113)
    jhooks.remove_all_hooks(net.model)
    assert plain(both()) == (1103, 1113)
    jhooks.remove_all_hooks(net.cls), jhooks.remove_all_hooks(tx)
    assert (plain(both()), len(jhooks.list_hooks())) == ((1003, 1013), 2)
    with pytest.raises(jhooks.HookError, match="Expected a Flax module"):
        jhooks.remove_all_hooks(net.params)
    assert len(jhooks.list_hooks()) == 2

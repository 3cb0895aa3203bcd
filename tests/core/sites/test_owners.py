"""A hook, a state and a key each belong to one model."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookError
from tests.nets import EAGER, ONE, Linen, Net, Nnx, Spec, chain, plain, scale, warm
from tests.small_hooks import add_one, add_up, count

TWO = chain(a=scale(2.0), b=scale(3.0))
VARIABLES = {"params": TWO.values()}
JIT_AND_EAGER = pytest.mark.parametrize("run", [jax.jit, lambda fn: fn, EAGER])


class Pair(nn.Module):
    left: nn.Module
    right: nn.Module

    def __call__(self, x):
        return self.left(x), self.right(x)


# Linen targets with a name.


@JIT_AND_EAGER
def test_a_named_linen_target_reaches_only_that_name(run):
    models = [Linen(TWO, name=name) for name in ("student", "teacher", None)]
    step = run(lambda x: [model.apply(VARIABLES, x) for model in models])
    step(ONE)
    with jhooks.register_forward_hook(Linen(TWO, name="student"), add_one, at="a"):
        assert step(ONE) == [9, 6, 6]
    with jhooks.register_forward_hook(Linen(TWO), add_one, at="a"):
        assert step(ONE) == [9, 9, 9]


@pytest.mark.all_cases
@pytest.mark.parametrize("cls", [Linen, nn.remat(Linen), nn.jit(Linen)])
@pytest.mark.parametrize("parent", [Pair, nn.remat(Pair), nn.jit(Pair)])
def test_a_named_linen_target_is_reached_after_a_parent_has_renamed_it(cls, parent):
    student, teacher = cls(TWO, name="student"), cls(TWO, name="teacher")
    variables = {"params": {"left": TWO.values(), "right": TWO.values()}}
    step = warm(parent(teacher, student).apply, variables, ONE)
    with jhooks.register_forward_hook(student, add_one, at="a"):
        assert step() == (6, 9)
        assert student.copy(name="other").apply(VARIABLES, ONE) == 6


def test_each_of_the_named_modules_of_a_linen_model_is_a_target_of_its_own():
    model = Linen(chain(a=(layer := scale(2.0)), b=layer))
    step = warm(model.apply, {"params": model.spec.values()}, ONE)
    with jhooks.register_forward_hook(dict(jhooks.named_modules(model, ONE))["b"], add_one):
        assert step() == 5


def test_the_tools_and_removal_go_by_a_linen_name_too():
    student, teacher = Linen(TWO, name="student"), Linen(TWO, name="teacher")
    both = jax.jit(lambda x: student.apply(VARIABLES, x) + teacher.apply(VARIABLES, 10 * x))
    assert plain(dict(jhooks.capture(both, teacher, at="a")(ONE)[1]["output"])) == {"a": 20}
    jhooks.register_forward_hook(student, add_one)
    jhooks.register_forward_hook(teacher, add_one)
    jhooks.remove_all_hooks(teacher)
    assert both(ONE) == 67


# The state of a hook on an object.


def with_part(library):
    """A model's part, and functions that call it inside the model and alone."""
    part = chain(fc=scale(2.0))
    net = Net(library, chain(head=scale(3.0), body=part))
    if library == "linen":
        target = Linen(part)
        return target, net, lambda x: target.apply({"params": part.values()}, x)
    return net.model.body, net, lambda x: nnx.clone(net.model.body)(x)


@JIT_AND_EAGER
@pytest.mark.parametrize("order", [1, -1], ids=["whole first", "part first"])
def test_a_hook_on_an_object_has_one_state_however_that_is_called(library, run, order):
    target, whole, alone = with_part(library)
    steps = [run(lambda x: whole(x)), run(alone)][::order]
    with jhooks.register_forward_hook(target, add_up, at=["", "fc"], state=0.0) as handle:
        for step in steps * 2:
            step(ONE)
    assert handle.state == {"fc": 16, "": 16}
    assert list(jhooks.capture(whole, target, at=["", "fc"])(ONE)[1]["output"]) == ["fc", ""]


def test_a_linen_object_in_two_wrappers_has_one_state():
    class Other(Pair):
        pass

    shared, filler = Linen(TWO), Linen(Spec(lambda m, x: x))
    with jhooks.register_forward_hook(shared, count, at="a", state=0) as handle:
        jax.jit(Pair(shared, filler).apply)({"params": {"left": TWO.values()}}, ONE)
        jax.jit(Other(filler, shared).apply)({"params": {"right": TWO.values()}}, ONE)
        jax.jit(Other(shared, filler).apply)({"params": {"left": TWO.values()}}, ONE)
    assert handle.state == {"a": 3}


def test_so_has_a_named_one_that_each_wrapper_builds():
    class Train(nn.Module):
        @nn.compact
        def __call__(self, x):
            return Linen(TWO, name="net")(x)

    class Eval(Train):
        pass

    with jhooks.register_forward_hook(Linen(TWO, name="net"), count, at="a", state=0) as handle:
        for cls in (Train, Eval):
            jax.jit(cls().apply)({"params": {"net": TWO.values()}}, ONE)
    assert handle.state == {"a": 2}


def test_a_clone_that_the_user_makes_of_a_linen_target_has_its_own_state():
    layer = Linen(TWO)
    variables = {"params": {"left": TWO.values(), "right": TWO.values()}}
    with jhooks.register_forward_hook(layer, count, at="a", state=0) as handle:
        jax.jit(Pair(layer, layer.clone()).apply)(variables, ONE)
    assert handle.state == {"left.a": 1, "right.a": 1}


def test_a_saved_state_is_refused_if_it_does_not_say_which_equal_layer_it_is_of():
    layer = scale(2.0)
    net = Net("linen", Spec(lambda m, name: getattr(m, name)(ONE), a=layer, b=layer))
    with jhooks.register_forward_hook(Linen(layer), count, state=0) as handle:
        handle.state = {"": 5}  # As saved when only one of them had run.
        net("b")
        with pytest.raises(HookError, match=r"one of \['b', 'a'\]"):
            net("a")
        handle.state = {"a": 5}
        net("a")
        with pytest.raises(HookError, match="its target equals several modules"):
            handle.state = {"": 5}
    assert handle.state == {"a": 6, "b": 0}


def test_equal_linen_layers_of_one_model_keep_their_states_apart():
    layer = scale(2.0)
    net = Net("linen", chain(a=layer, b=layer))
    step = warm(net, ONE)
    with jhooks.register_forward_hook(Linen(layer), add_up, state=0.0) as handle:
        handle.state = {"a": 10.0, "b": 20.0}
        step()
        assert handle.state == {"a": 12, "b": 24}
        handle.state = handle.state
        step()
        assert handle.state == {"a": 14, "b": 28}
        with pytest.raises(HookError, match="which of those is being called alone"):
            Linen(layer).apply({"params": layer.values()}, ONE)


# The state of a hook on a class.


class OtherLinen(Linen):
    pass


class OtherNnx(Nnx):
    pass


def linen_runner(model, variables=VARIABLES):
    return lambda x: model.apply(variables, x)


def with_one_body():
    first, second = Nnx(TWO), Nnx(TWO)
    second.b = first.b
    return first, second


WIDE = chain(a=scale([2.0, 2.0]), b=scale(3.0))
TWO_MODELS = {
    "linen classes": lambda: (Linen, linen_runner(Linen(TWO)), linen_runner(OtherLinen(TWO))),
    "linen names": lambda: (Linen, *(linen_runner(Linen(TWO, name=name)) for name in "st")),
    "linen sizes": lambda: (
        Linen,
        linen_runner(Linen(TWO)),
        linen_runner(Linen(WIDE), {"params": WIDE.values()}),
    ),
    "nnx classes": lambda: (Nnx, Nnx(TWO), OtherNnx(TWO)),
    "nnx heads on one body": lambda: (Nnx, *with_one_body()),
    "nnx twins": lambda: (Nnx, Nnx(TWO), Nnx(TWO)),
}


@pytest.mark.all_cases
@pytest.mark.parametrize("models", TWO_MODELS.values(), ids=TWO_MODELS.keys())
@JIT_AND_EAGER
def test_two_models_do_not_share_the_state_of_a_hook_on_their_class(models, run):
    cls, first, second = models()
    steps = [run(lambda x: first(x)), run(lambda x: second(x))]
    with jhooks.register_forward_hook(cls, count, at="a", state=0) as handle:
        steps[0](ONE)
        with pytest.raises(HookError, match="has met two models.*Register a hook on each"):
            steps[1](ONE)
        assert handle.state == {"a": 1}

        handle.state = handle.state  # As in a resume, after the model has been built again.
        steps[1](ONE)
        assert handle.state == {"a": 2}


def test_nor_that_of_a_global_backward_hook(library):
    nets = [Net(library, TWO), Net(library, WIDE)]
    step = warm(jax.grad(lambda x: nets[0](x) + nets[1](x).sum()), ONE)
    with pytest.raises(HookError, match="has met two models"):
        with jhooks.register_module_full_backward_pre_hook(count, state=0):
            step()


def test_a_linen_switch_makes_no_other_model():
    class Switched(nn.Module):
        train: bool

        @nn.compact
        def __call__(self, x):
            return nn.Dense(1, name="fc")(nn.Dropout(0.0, deterministic=not self.train)(x))

    variables = Switched(False).init(jax.random.key(0), jnp.ones(1))
    with jhooks.register_forward_hook(nn.Dense, count, state=0) as handle:
        for train in (True, False):
            jax.jit(Switched(train).apply)(variables, jnp.ones(1))
    assert handle.state == {"fc": 2}


def test_nor_does_what_a_training_run_does_to_an_nnx_model():
    model = Nnx(TWO)
    graphdef, state = nnx.split(model)
    with jhooks.register_forward_hook(Nnx, count, at="a", state=0) as handle:
        nnx.jit(lambda model: model(ONE))(model)
        model.eval()
        model.note = model.a.note = "new attributes"
        model(ONE)
        jax.jit(lambda state: nnx.merge(graphdef, state)(ONE))(state)
        model = jax.jit(lambda model: model)(model)
        nnx.grad(lambda model: model(ONE))(model)
    assert handle.state == {"a": 4}


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
@pytest.mark.parametrize("run", [nnx.jit, lambda fn: fn])
def test_nor_do_sow_and_pop(run):
    def sowing(module, x):
        module.sow(nnx.Intermediate, "seen", x)
        return x

    model = Nnx(Spec(sowing))
    with jhooks.register_forward_hook(Nnx, count, state=0) as handle:
        for size in (1, 2, 3):
            run(lambda model, x: model(x))(model, jnp.ones(size))
            if size == 2:
                nnx.pop(model, nnx.Intermediate)
    assert handle.state == {"": 3}


def test_nor_does_building_an_nnx_model_anew_in_each_trace():
    bridge = nnx.bridge.to_linen(Nnx, TWO, skip_rng=True)
    variables = bridge.init(jax.random.key(0), ONE)
    for forward in (lambda x: Nnx(TWO)(x), lambda x: bridge.apply(variables, x)):
        with jhooks.register_forward_hook(Nnx, count, at="a", state=0) as handle:
            for size in (1, 2):
                jax.jit(forward)(jnp.ones(size))
        assert handle.state == {"a": 2}


# The tools.


@pytest.mark.all_cases
@pytest.mark.parametrize("make_other", [lambda model: Nnx(TWO), nnx.clone], ids=["twin", "clone"])
def test_a_capture_whose_target_jit_has_copied_refuses_a_second_model(make_other):
    student = Nnx(TWO)
    teacher = make_other(student)
    forward = jax.jit(lambda model, x: model(x))

    def both(student, teacher):
        return forward(student, ONE) + forward(teacher, 10 * ONE)

    with pytest.raises(HookError, match="several models of the class Nnx"):
        jax.jit(jhooks.capture(both, student, at="a"))(student, teacher)
    _, got = jhooks.capture(jax.jit(both), student, at="a")(student, teacher)
    assert plain(dict(got["output"])) == {"a": 2}

    # One that is only carried along, as an average of the weights is, does no harm.
    step = jax.jit(jhooks.capture(lambda model, average: model(ONE), student, at="a"))
    assert plain(dict(step(student, teacher)[1]["output"])) == {"a": 2}


def test_a_capture_refuses_twins_that_it_meets_by_their_earlier_graphdefs():
    student, teacher = Nnx(TWO), Nnx(TWO)
    splits = [nnx.split(student), nnx.split(teacher)]
    with pytest.raises(HookError, match="several models of the class Nnx"):
        jhooks.capture(lambda: [nnx.merge(*split)(ONE) for split in splits], student, at="a")()


@pytest.mark.needs("sweep")
def test_a_sweep_does_not_edit_two_models_as_one_site(library):
    first, second = Net(library, TWO), Net(library, WIDE)

    def both(x):
        return first(x) + second(10 * x).sum()

    with pytest.raises(HookError, match="would be edited together.*at='a#1'"):
        jhooks.sweep(both, None, lambda out, _: 0 * out, at="a")(ONE)
    results = jhooks.sweep(both, None, lambda out, _: 0 * out, at=["a#0", "a#1"])(ONE)
    assert plain(dict(results)) == {"a#0": 120, "a#1": 6}

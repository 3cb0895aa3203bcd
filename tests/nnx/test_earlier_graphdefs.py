"""A copy of an NNX target is hooked or refused. Another model is neither."""

import jax
import pytest
from flax import nnx

import jhooks
from jhooks import HookError
from tests.nets import EAGER, ONE, Nnx, chain, scale, warm
from tests.small_hooks import add_one, double

TWO = chain(a=scale(2.0), b=scale(3.0))
MISSED = "would not fire in this copy of Nnx.*Split the model again"


def by_split(model, **options):
    graphdef, state = nnx.split(model, **options)
    return lambda x: nnx.merge(graphdef, state)(x)


def by_cached_partial(model):
    return nnx.cached_partial(nnx.jit(lambda model, x: model(x)), model)


def by_split_and_transform(model):
    graphdef, state = nnx.split(model)
    return lambda x: nnx.remat(lambda model, x: model(x))(nnx.merge(graphdef, state), x)


def by_split_of_part(model):
    return by_split(model.a)


def by_split_before_a_new_attribute(model):
    forward = by_split(model)
    model.a.note = "later"
    return forward


ROUTES = [
    by_split,
    lambda model: by_split(model, graph=False),
    by_cached_partial,
    by_split_and_transform,
    by_split_of_part,
    by_split_before_a_new_attribute,
]


@pytest.mark.all_cases
@pytest.mark.parametrize("route", ROUTES)
def test_a_step_from_an_earlier_graphdef_is_refused_at_its_first_call(route):
    model = Nnx(TWO)
    forward = route(model)
    before = forward(ONE)
    with pytest.raises(HookError, match=f"add_one .* on 'a' {MISSED}"):
        with jhooks.register_forward_hook(model, add_one, at="a"):
            forward(ONE)
    assert forward(ONE) == before


@pytest.mark.parametrize("run", [jax.jit, EAGER])
@pytest.mark.parametrize(
    "register",
    [
        lambda model: jhooks.register_full_backward_hook(model, lambda m, gi, go: gi, at="a"),
        lambda model: jhooks.register_parametrization(model, double, at="a.w"),
        lambda model: jhooks.register_forward_hook(model, add_one, at="**:multiply"),
        lambda model: jhooks.remat(model, at="a"),
    ],
)
def test_so_it_is_for_each_kind_of_hook(run, register):
    model = Nnx(TWO)
    step = run(jax.grad(by_split(model)))
    step(ONE)
    with pytest.raises(HookError, match=MISSED), register(model):
        step(ONE)


@pytest.mark.parametrize("inside", [lambda model: model, nnx.Sequential])
def test_also_if_the_target_itself_has_gained_an_attribute_since(inside):
    model = Nnx(TWO)
    forward = by_split(inside(model))
    model.note = "later"
    with pytest.raises(HookError, match=f"on the root module {MISSED}"):
        with jhooks.register_forward_hook(model, add_one):
            jax.jit(forward)(ONE)


def test_a_graphdef_is_earlier_for_one_hook_and_not_for_another():
    model = Nnx(TWO)
    with jhooks.register_forward_hook(model, add_one, at="a"):
        step = warm(by_split(model), ONE)
        assert step() == 9
        with pytest.raises(HookError, match=f"on 'b' {MISSED}"):
            with jhooks.register_forward_hook(model, add_one, at="b"):
                step()
        assert step() == 9


WAYS_TO_RUN = [
    lambda model: model(ONE),
    nnx.jit(lambda model: model(ONE)),
    jax.jit(lambda model: nnx.remat(lambda model: model(ONE))(model)),
    lambda model: nnx.clone(model)(ONE),
    lambda model: jax.jit(by_split(model))(ONE),
    lambda model: jax.jit(by_split(model, graph=False))(ONE),
]


@pytest.mark.all_cases
@pytest.mark.parametrize("run", WAYS_TO_RUN)
def test_an_earlier_clone_and_a_twin_are_other_models(run):
    model = Nnx(TWO)
    others = [nnx.clone(model), Nnx(TWO)]
    assert [run(x) for x in (model, *others)] == [6, 6, 6]
    with jhooks.register_forward_hook(model, add_one, at="a"):
        for _ in range(2):
            assert [run(x) for x in (*others, model)] == [6, 6, 9]
    assert len({jax.tree.structure(x) for x in (model, *others)}) == 1


def test_so_is_a_clone_that_is_made_while_the_hook_is_disabled():
    model, forward = Nnx(TWO), nnx.jit(lambda model: model(ONE))
    with jhooks.register_forward_hook(model, add_one, at="a") as handle:
        forward(model)
        handle.disable()
        reference, merged = nnx.clone(model), nnx.merge(*nnx.split(model))
        handle.enable()
        assert (forward(reference), reference(ONE), forward(model)) == (6, 6, 9)
        with pytest.raises(HookError, match=MISSED):  # It may well be meant as the model itself.
            merged(ONE)


def test_an_earlier_graphdef_may_be_used_where_the_hook_has_no_part():
    model = Nnx(TWO)
    graphdef, state = nnx.split(model)
    with jhooks.register_forward_hook(model, add_one, at="a") as handle:
        assert model(ONE) == 9
        assert nnx.merge(graphdef, state).b(ONE) == 3
        assert jhooks.state_dict(nnx.merge(graphdef, state)).keys() == {"a.w", "b.w"}
        handle.disable()
        assert nnx.merge(graphdef, state)(ONE) == 6


def test_a_hook_on_one_copy_inside_a_step_leaves_the_next_copy_alone():
    graphdef, state = nnx.split(Nnx(TWO))

    @jax.jit
    def step(state):
        student = nnx.merge(graphdef, state)
        with jhooks.register_forward_hook(student, add_one, at="a"):
            return student(ONE), nnx.merge(graphdef, state)(ONE)

    assert step(state) == (9, 6)

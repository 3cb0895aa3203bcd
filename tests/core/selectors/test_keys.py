"""A call has one name and one number, whichever tool asks and however the model is run."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import DOUBLE, EAGER, ONE, Net, Spec, close, plain, scale, warm
from tests.small_hooks import KEY, add_one, count, draw

RELUS = Spec(lambda m, x: jax.nn.relu(jax.nn.relu(m.p("w") * x)), w=2.0)
TWICE = Spec(lambda m, x: jhooks.point(m.a(jhooks.point(m.a(x), "p")), "p"), a=RELUS)
EACH_WAY = pytest.mark.parametrize("run", [jax.jit, lambda fn: fn, EAGER])


@pytest.mark.all_cases
@pytest.mark.parametrize(
    ("at", "want"),
    [
        (["a#0", "a#1"], ["a#0", "a#1"]),
        (["a", "a#1"], ["a", "a"]),
        ("a:relu#1", ["a:relu#1"] * 2),
        ("a#1:relu", ["a#1:relu"] * 2),
        (["a#0:relu#1", "a#1:relu#0"], ["a#0:relu#1", "a#1:relu#0"]),
    ],
)
@pytest.mark.parametrize("run", [jax.jit, EAGER])
def test_current_path_has_the_numbers_that_selected_the_call(library, run, at, want):
    net, forward_paths, backward_paths = Net(library, TWICE), [], []
    step = run(jax.grad(lambda x: net(x)))
    step(ONE)
    for kind, paths in [("forward", forward_paths), ("full_backward", backward_paths)]:
        net.on(kind, lambda *_, paths=paths: paths.append(jhooks.current_path()), at=at, host=True)
    step(ONE)
    jhooks.flush()
    assert forward_paths == backward_paths[::-1] == want


@pytest.mark.parametrize("at", [["a#1"], ["a#0", "a#1"], ["a#0:relu#1", "a#1:relu#1"], ["p#1"]])
def test_so_it_has_in_a_reduce_also_if_the_calls_share_a_trace(library, at):
    net = Net(library, Spec(lambda m, x: jhooks.point(m.a(x), "p"), a=RELUS))
    forward = jax.jit(lambda x: net(x))
    numbers = {path: i for i, path in enumerate(at)}
    run = jhooks.capture(
        lambda x: forward(forward(x)), at=at, reduce=lambda x: numbers[jhooks.current_path()]
    )
    for _ in range(2):
        assert plain(dict(run(ONE)[1]["output"])) == numbers


@pytest.mark.needs("sweep")
def test_and_in_the_edit_of_a_sweep(library):
    net, shifts = Net(library, TWICE), {"a#0": 10, "a#1": 100, "p#0": 1000}
    edit = lambda out, _: out + shifts[jhooks.current_path()]  # noqa: E731
    results = jhooks.sweep(net, net.model, edit, at=list(shifts))(ONE)
    assert plain(dict(results)) == {"a#0": 24, "a#1": 104, "p#0": 2004}


@EACH_WAY
def test_the_key_of_a_call_does_not_depend_on_which_others_are_selected(library, run):
    net = Net(library, TWICE)
    step = run(lambda x: net(x))

    def noise(at):
        with net.on("forward", lambda *args: (None, draw()), at=at, state=0.0) as handle:
            step(ONE)
        return handle.state

    every = noise([f"a#{i}:relu#{j}" for i in range(2) for j in range(2)])
    assert len(set(map(float, every.values()))) == 4
    assert noise("a#1:relu#1") == {"a#1:relu#1": every["a#1:relu#1"]}
    assert noise("a:relu#1") == {"a:relu#1": every["a#1:relu#1"]}


def sharing_a_trace(library, transform):
    lifted = getattr(nn if library == "linen" else nnx, transform)(lambda layer, x: layer(x))
    return Net(library, Spec(lambda m, x, y: lifted(m.a, x) + lifted(m.a, y), a=scale()))


@pytest.mark.parametrize("transform", ["jit", "remat"])
@pytest.mark.parametrize("outer", [jax.jit, lambda fn: fn])
def test_a_backward_hook_has_the_key_of_its_call_though_jax_could_reuse_a_trace(
    library, transform, outer
):
    unrolled = Net(library, Spec(lambda m, x, y: m.a(x) + m.a(y), a=scale()))
    with unrolled.on("full_backward", lambda *_: (draw(),), at="a"):
        want = jax.grad(unrolled, (0, 1))(ONE, ONE)
    assert want[0] != want[1]

    net = sharing_a_trace(library, transform)
    step = outer(jax.grad(lambda x, y: net(x, y), (0, 1)))
    step(ONE, ONE)
    with net.on("full_backward", lambda *_: (draw(),), at="a"):
        close([step(ONE, ONE), step(ONE, ONE)], [want, want])


def test_a_backward_hook_that_draws_no_key_lets_jax_reuse_traces(library):
    net, traces = sharing_a_trace(library, "jit"), []
    net.on("forward", lambda *_: traces.append(None), at="a", host=False)
    net.on("full_backward", lambda m, gi, go: (2 * gi[0],), at="a")
    step = jax.grad(lambda x: net(x, x))
    assert [step(ONE), step(ONE)] == [12, 12]
    traces.clear()
    assert step(ONE) == 12
    assert traces == []


def test_one_that_begins_to_draw_after_that_is_refused(library):
    net = sharing_a_trace(library, "jit")

    def hook(module, grad_input, grad_output):
        return (jax.random.normal(jhooks.site_key(KEY), (2,)),) if grad_input[0].ndim else None

    step = jax.grad(lambda x: net(x, x).sum())
    net.on("full_backward", hook, at="a", host=False)
    step(ONE)
    with pytest.raises(jhooks.HookError, match="Ask each time that the hook runs"):
        step(jnp.ones(2))


DIVIDING = Spec(lambda m, x: m.a(x / 4) / 2, a=scale(8.0))
NUMPY_OR_JAX = pytest.mark.parametrize("array", [np.ones, jnp.ones])


@EACH_WAY
@NUMPY_OR_JAX
def test_an_operator_has_the_same_number_for_numpy_and_jax_arrays(library, run, array):
    net, batch = Net(library, DIVIDING), array(1, np.float32)
    rows = jhooks.summary(net, net.model, operators=True)(batch)
    paths = [row.path for row in rows if "divide" in row.path]
    assert paths == [":true_divide#0", ":true_divide#1"]
    _, got = jhooks.capture(net, net.model, at=paths)(batch)
    assert plain(list(got["output"].values())) == [[0.25], [1]]
    with net.on("forward", add_one, at=paths[0]):
        assert run(lambda x: net(x))(batch) == run(lambda: net(batch))() == 5


@NUMPY_OR_JAX
def test_a_summary_numbers_the_operators_on_linen_parameters_as_jit_does(array):
    net = Net("linen", Spec(lambda m, x: m.p("w") / 2 + x / 4, w=[1.0]))
    rows = jhooks.summary(net.forward, operators=True)({"w": array(1, np.float32)}, ONE)
    assert [row.path for row in rows if "divide" in row.path] == [
        ":true_divide#0",
        ":true_divide#1",
    ]


def test_a_colon_in_a_name_is_no_function_to_any_tool(library):
    layer = {"enc:fc": DOUBLE}
    net = Net(library, Spec(lambda m, x: getattr(m, "enc:fc")(getattr(m, "enc:fc")(x)), **layer))
    keys = ["enc:fc#0", "enc:fc#1"]
    assert [row.path for row in jhooks.summary(net)(ONE)] == [*keys, ""]
    step = warm(net, ONE)
    with net.on("forward", count, at=keys, state=0) as handle:
        step()
    assert handle.state == dict.fromkeys(keys, 1)

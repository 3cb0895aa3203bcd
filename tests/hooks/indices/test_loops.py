"""Hooks and capture in `while_loop`, as in generation, and in nested scans."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jhooks
from tests.nets import WITH_AND_WITHOUT_JIT, Net, Spec, chain, close, plain, scale, warm

NAN = np.nan


def stack(library):
    """Two scanned layers, each of which doubles."""
    scan = lambda m, x: jax.lax.scan(lambda x, _: (m.a(x), None), x, length=2)[0]  # noqa: E731
    if library == "linen":
        step = nn.scan(lambda m, x, _: (m.a(x), None), variable_broadcast="params", length=2)
        scan = lambda m, x: step(m, x, None)[0]  # noqa: E731
    return Net(library, Spec(scan, a=scale(2.0)))


def repeat(f, count, x):
    return jax.lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


def same(got, want):
    np.testing.assert_array_equal(got, np.float32(want), strict=True)


@pytest.mark.parametrize(
    ("count", "want"), [(0, [NAN] * 3), (2, [3, 9, NAN]), (3, [3, 9, 27]), (5, [3, 9, 27])]
)
def test_max_iterations_gives_an_entry_for_each(library, count, want):
    net = Net(library, chain(a=scale()))
    generate = jax.jit(lambda count: repeat(net, count, 1.0))
    generate(count)
    result, got = jax.jit(jhooks.capture(generate, net.model, at="a", max_iterations=3))(count)
    same(got["output"]["a"], want)
    assert plain((result, got.runs["output"]["a"])) == (3**count, count)
    for shown in (str(got), got._repr_html_(), str(pickle.loads(pickle.dumps(got)))):
        assert ("2 of 5 iterations dropped" in shown) == ("dropped" in shown) == (count == 5)


@pytest.mark.parametrize("count", [1, 4])
def test_without_it_the_table_says_that_only_the_last_is_kept(library, count):
    net = Net(library, scale())
    _, got = jhooks.capture(lambda: repeat(net, count, 1.0), net.model)()
    assert got["output"][""] == 3**count
    assert ("3 of 4 iterations dropped" in str(got)) == ("dropped" in str(got)) == (count == 4)


def test_it_nests_with_scans_vmaps_and_reduce(library):
    net, paths = stack(library), set()

    def reduce(x):
        paths.add(jhooks.current_path())
        return x + 1000 * jhooks.scan_index()

    def generate(x):
        return repeat(jax.vmap(net), 2, x * jnp.float32([1, 10]))

    capture = jhooks.capture(jax.vmap(generate), net.model, at="a", max_iterations=3, reduce=reduce)
    _, got = jax.jit(capture)(jnp.float32([1, -1, 0, 2]))
    layers = np.float32([[2, 4], [8, 16], [NAN, NAN]])
    want = np.einsum("b,tv,tl->btvl", [1, -1, 0, 2], [[1, 10]] * 3, layers) + np.float32([0, 1000])
    same(got["output"]["a"], want)
    assert (plain(got.runs["output"]["a"]), paths) == ([[[2, 2]] * 2] * 4, {"a"})


def test_loops_in_loops_and_branches(library):
    net = Net(library, scale(2.0))

    def inner(x):
        return repeat(lambda x: jax.lax.cond(x == 4, lambda x: x + 1, net, x), 2, x)

    _, got = jhooks.capture(lambda: repeat(inner, 3, 1.0), net.model, max_iterations=2)()
    same(got["output"][""], [[2, 4], [NAN, 10]])
    assert got.runs["output"][""] == 5
    assert "2 of 5 iterations dropped" in str(got)


def test_loop_index_counts_through_scans_and_has_a_default(library):
    net, seen = stack(library), []
    generate = warm(lambda x: repeat(net, 2, net(x)), 1.0)

    def steer(module, args, out):
        return out + (jhooks.loop_index(default=-5) + 10 * jhooks.scan_index())

    def observe(module, args, out):
        seen.append((jhooks.loop_index(default="prefill"), jhooks.scan_index(), float(out)))

    with net.on("forward", steer, at="a"), net.on("forward", observe, at="a", host=True):
        assert generate() == 37
    steps = [("prefill", 0, -3), ("prefill", 1, -1), (0, 0, -2), (0, 1, 6), (1, 0, 13), (1, 1, 37)]
    assert seen == steps


@WITH_AND_WITHOUT_JIT
def test_outside_a_loop_it_needs_a_default(library, transform):
    net = Net(library, scale())
    with net.on("forward", lambda m, args, out: out + jhooks.loop_index()):
        assert transform(lambda: repeat(net, 2, 1.0))() == 10
        with pytest.raises(jhooks.HookError, match="default"):
            transform(lambda: net(1.0))()


def test_each_example_of_a_vmapped_loop_has_its_own_count(library):
    net = Net(library, scale(1.0))
    generate = warm(jax.vmap(lambda count: repeat(net, count, 0.0)), jnp.array([1, 4]))
    with net.on("forward", lambda m, args, out: out + jhooks.loop_index()):
        assert plain(generate()) == [0, 6]


@pytest.mark.parametrize("kind", ["forward", "full_backward_pre"])
def test_scan_index_counts_outwards(library, kind):
    net, seen = stack(library), []
    tokens = lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=3)[0]  # noqa: E731
    step = warm(jax.value_and_grad(tokens), 1.0)

    def edit(module, *values):
        is_here = (jhooks.scan_index(level=1) == 2) & (jhooks.scan_index() == 0)
        return jax.tree.map(lambda x: jnp.where(is_here, -x, x), values[-1])

    observe = lambda *_: seen.append((jhooks.scan_index(1), jhooks.scan_index(0)))  # noqa: E731
    with net.on(kind, edit, at="a"), net.on(kind, observe, at="a", host=True):
        assert plain(step()) == (-64 if kind == "forward" else 64, -64)
    assert seen == list(np.ndindex(3, 2))[:: 1 if kind == "forward" else -1]
    with net.on("forward", lambda m, args, out: out + jhooks.scan_index(2), at="a"):
        with pytest.raises(jhooks.HookError, match="no scan to count"):
            step()


@pytest.mark.needs("sweep")
def test_a_sweep_over_layers_and_tokens(library):
    net = stack(library)
    add = lambda out, token: out + (jhooks.loop_index(default=-1) == token)  # noqa: E731

    def generate(x):  # Its condition depends on the edit.
        return jax.lax.while_loop(lambda x: x < 64.5, net, net(x))

    results = jhooks.sweep(generate, net.model, add, at="a", over=[-1, 0, 1])(jnp.float32(1))
    close(results["a"], np.float32([[96, 72, 66], [80, 68, 65]]))


@pytest.mark.parametrize("bad", [0, -1, 2.5])
def test_max_iterations_is_a_positive_integer(bad):
    with pytest.raises(jhooks.HookError, match="positive integer"):
        jhooks.capture(abs, max_iterations=bad)


def test_a_loop_that_is_unrolled_by_disable_jit_is_refused(library):
    net = Net(library, scale())
    with net.on("forward", lambda m, args, out: out + jhooks.loop_index(0)), jax.disable_jit():
        assert net(1.0) == 3
        with pytest.raises(jhooks.HookError, match="disable_jit"):
            repeat(net, 2, 1.0)


def printed_numbers(shown):
    """The mean, minimum and maximum in the first row of a table."""
    return [float(cell) for cell in str(shown).splitlines()[2].split()[-3:]]


@pytest.mark.parametrize("debug_nans", [False, True])
def test_printed_statistics_leave_out_fillers(library, debug_nans):
    net = Net(library, scale())
    capture = jhooks.capture(lambda x: repeat(net, 2, x), net.model, max_iterations=4)
    with jax.debug_nans(debug_nans):
        _, got = jax.jit(capture)(jnp.ones(2))
    for shown in (got, got["output"], pickle.loads(pickle.dumps(got))):
        assert printed_numbers(shown) == [6, 3, 9]


def test_a_real_nan_is_printed_beside_fillers(library):
    net = Net(library, Spec(lambda m, x: jnp.log(x)))
    _, got = jhooks.capture(lambda x: repeat(net, 2, x), net.model, max_iterations=4)(0.5)
    assert np.isnan(printed_numbers(got)).all()


def test_printed_rows_leave_out_what_did_not_run(library):
    net = Net(library, scale())

    def some(xs):
        return jax.lax.map(lambda x: jax.lax.cond(x > 0, net, jnp.negative, x), xs)

    assert printed_numbers(jhooks.capture(some, net.model)(jnp.float32([1, -1, 3]))[1]) == [6, 3, 9]
    assert "did not run" in str(jhooks.capture(some, net.model)(-jnp.ones(2))[1])
    text = str(jhooks.capture(some, net.model, reduce=jhooks.stats)(jnp.float32([1, -1, 3]))[1])
    assert [line.split()[1] for line in text.splitlines()[2:]] == ["(root)[0]", "(root)[2]"]


def test_summary_lists_the_sites_of_a_vmapped_while_loop_and_its_condition(library):
    net = Net(library, chain(a=scale()))
    limit = lambda x: jhooks.point(x, "limit") < 10  # noqa: E731
    fn = jax.vmap(lambda x: jax.lax.while_loop(limit, net, x))
    rows = jhooks.summary(fn, net.model)(jnp.ones(3))
    shapes = [(row.path, row.output.shape) for row in rows if row.path != "a.p()"]  # NNX's helper.
    assert shapes == [(path, (3,)) for path in ("limit", "a", "")]


def test_a_scan_of_symbolic_length(library):
    net = Net(library, scale())
    capture = jhooks.capture(lambda xs: jax.lax.map(net, xs), net.model)
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
    with net.on("forward", lambda m, args, out: out + jhooks.scan_index()):
        exported = jax.export.export(jax.jit(lambda xs: capture(xs)[1]["output"][""]))(any_length)
    same(exported.call(jnp.ones(3)), [3, 4, 5])

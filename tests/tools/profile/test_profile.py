"""Where `profile` books the time, and what it leaves alone. No test depends on a speed."""

import collections
import re
import tempfile
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jhooks
from tests.models import Training, X, numbers
from tests.nets import Log, Net, Spec, chain, close, dense, mesh, plain, run_python, scale, warm

CALLS = "**.__call__()"  # The models here have a further method, which reads a parameter.
WIDE = np.ones((64, 64), np.float32)


def layers(library, *names):
    return Net(library, chain(**{name: dense(i, 64) for i, name in enumerate(names)}))


def gradient(net):
    return jax.jit(jax.grad(lambda params, x: net.forward(params, x).sum()))


def by_path(step, model, *args, **options):
    jax.tree.map(np.asarray, step(*args))  # This warms the caches.
    table = jhooks.profile(step, model, at=CALLS, runs=1, **options)(*args)
    return {row.path: row for row in table}


@pytest.fixture
def one_second_each(monkeypatch):
    """Replaces the profiler's clock, so that times can be worked out by hand.

    Each product takes a second, after the one before it on its device. All else takes no time,
    apart from the loops, which span everything.
    """
    read = jax.profiler.ProfileData.from_file

    def from_file(path):
        clocks, events = collections.Counter(), []
        for event in (e for p in read(path).planes for line in p.lines for e in line.events):
            stats = {name: x for name, x in event.stats if not name.startswith("_")}
            if "hlo_op" in stats:
                device = stats["device_ordinal"]
                start = clocks[device]
                clocks[device] += 10**9 * bool(re.match("dot|ynn", stats["hlo_op"]))
                span = (
                    (0, 10**12) if stats["hlo_op"].startswith("while") else (start, clocks[device])
                )
                events.append(
                    types.SimpleNamespace(stats=stats.items(), start_ns=span[0], end_ns=span[1])
                )
        line = types.SimpleNamespace(events=events)
        return types.SimpleNamespace(planes=[types.SimpleNamespace(name="cpu", lines=[line])])

    if jax.default_backend() != "cpu":
        pytest.skip("It knows the names of a CPU's products.")
    monkeypatch.setattr(jax.profiler, "ProfileData", types.SimpleNamespace(from_file=from_file))


def times(rows):
    return {path: (round(x.forward_time, 6), round(x.backward_time, 6)) for path, x in rows.items()}


def squared(net):
    """Its loss needs the last layer's output, and its update has a product of its own."""

    def step(params, x):
        grads = jax.grad(lambda params: jnp.square(net.forward(params, x)).mean())(params)
        return grads, jnp.sin(x) @ x

    return jax.jit(step)


def test_each_product_counts_for_its_module_and_its_pass(library, one_second_each):
    net = Net(library, chain(a=dense(0, 64), block=chain(b=dense(1, 64), c=dense(2, 64))))
    step = squared(net)
    assert times(by_path(step, net.model, net.params, WIDE)) == {
        "a": (1, 1),
        "block.b": (1, 2),
        "block.c": (1, 2),
        "block": (2, 4),
        "": (3, 5),
    }
    with jhooks.remat(net.model, at="block"):
        rows = times(by_path(step, net.model, net.params, WIDE, depth=1))
    # In JAX 0.10 the compiler for CPUs merges the recomputation with the forward pass.
    assert rows["block"] == (2, 4 if jax.__version_info__ < (0, 11) else 5)
    assert list(rows) == ["a", "block", ""]

    table = jhooks.profile(step, net.model, at="block", runs=2)(net.params, WIDE)
    assert [row.path for row in table] == ["block"]
    assert (table.other_time, table.total_time) == pytest.approx((3, 9))


def test_a_loop_counts_its_iterations_and_not_itself(library, one_second_each):
    def looped(m, x):
        m.fc.p("w")  # Linen sets a module up at its first use, which must be outside transforms.
        return jax.lax.scan(lambda x, _: (m.fc(x), None), x, length=3)[0]

    net = Net(library, Spec(looped, fc=dense(0, 64)))
    step = jax.jit(lambda params, xs: jax.lax.map(lambda x: squared(net)(params, x), xs))
    rows = by_path(step, net.model, net.params, np.stack([WIDE, WIDE]))
    assert times(rows) == {"fc": (6, 12), "": (6, 12)}


def test_two_calls_of_one_jitted_model_are_apart(library, one_second_each):
    net = Net(library, dense(0, 64))
    loss = lambda params, x: jnp.square(net.jitted(params, net.jitted(params, x))).mean()  # noqa: E731
    rows = by_path(jax.jit(jax.grad(loss)), net.model, net.params, WIDE)
    assert times(rows) == {"#0": (1, 1), "#1": (1, 2)}


@pytest.mark.parametrize("how", ["arguments", "in_shardings", "explicit", "shard_map", "pmap"])
def test_devices_run_side_by_side(library, one_second_each, how):
    net, devices = layers(library, "a", "b"), mesh(explicit=how == "explicit")
    sharding = jax.NamedSharding(devices, jax.P("d"))
    x = np.ones((64 * devices.size, 64), np.float32)
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    step = jax.jit(net.forward)
    if how == "in_shardings":
        step = jax.jit(net.forward, in_shardings=(None, sharding))
    elif how == "pmap":
        step, x = jax.pmap(net.forward, in_axes=(None, 0)), x.reshape(-1, 64, 64)
    else:
        x = jax.device_put(x, sharding)
        step = (
            jax.jit(jax.shard_map(net.forward, mesh=devices, **specs))
            if how == "shard_map"
            else step
        )
    with jax.set_mesh(devices if how == "explicit" else None):
        assert times(by_path(step, net.model, net.params, x)) == {
            "a": (1, 0),
            "b": (1, 0),
            "": (2, 0),
        }


def test_a_program_with_other_scopes_is_not_taken_from_a_cache(library, one_second_each):
    def forward(m, x):
        return m.b(m.a(x))

    product = Spec(lambda m, x: x @ x)
    identity = Spec(lambda m, x: x)
    for a, b, want in [(product, identity, [1, 0]), (identity, product, [0, 1])]:
        net = Net(library, Spec(forward, a=a, b=b))
        rows = by_path(jax.jit(net), net.model, WIDE)
        assert [rows["a"].forward_time, rows["b"].forward_time] == pytest.approx(want)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_it_has_the_summarys_rows_and_leaves_a_donated_state(library, dtype):
    training = Training(library, dtype=dtype)
    jit = nnx.jit if library == "nnx" else jax.jit
    step = jit(training.step, static_argnums=2, donate_argnums=0)
    state, _ = step(training.state, X, 2)
    model = state[0] if library == "nnx" else training.model
    before = plain(numbers(state))

    table = jhooks.profile(step, model, runs=2)(state, X, 2)
    assert plain(numbers(state)) == before
    for row, listed in zip(table, jhooks.summary(step, model, at="**")(state, X, 2), strict=True):
        assert (row.path, row.saved, row.flops) == (listed.path, listed.saved, listed.flops)
    root = table[-1]
    assert min(root.forward_time, root.backward_time, table.other_time) > 0
    assert root.forward_time + root.backward_time + table.other_time == pytest.approx(
        table.total_time
    )
    assert sum(row.backward_time for row in table[:-1]) <= root.backward_time * (1 + 1e-9)
    step(state, X, 2)


def test_it_compiles_the_users_program_with_its_donation(library, monkeypatch):
    net = layers(library, "a", "b")

    def update(params, x):
        return jax.tree.map(jnp.subtract, params, gradient(net)(params, x))

    step = jax.jit(update, donate_argnums=0)
    want = step.lower(net.params, WIDE).compile()
    compiled, compile_ = [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda x: compiled.append(compile_(x)) or compiled[-1]
    )
    jhooks.profile(step, net.model, runs=1)(net.params, WIDE)
    (got,) = compiled
    assert got.cost_analysis()["flops"] == want.cost_analysis()["flops"]
    for size in ("alias_size_in_bytes", "argument_size_in_bytes", "temp_size_in_bytes"):
        assert getattr(got.memory_analysis(), size) == getattr(want.memory_analysis(), size) > 0


@pytest.mark.needs("watch")
def test_hooks_run_and_keep_their_state(net):
    step, log, calls = gradient(net), Log(), jax.new_ref(jnp.int32(0))

    def count(module, args, output):
        calls[...] += 1

    handle = net.on("forward", lambda m, args, y, n: (None, n + 1), at="a", state=0)
    net.on("forward", count, at="b", host=False)
    net.on("full_backward", log.hook("b"), at="b", host=True)
    with jhooks.watch(net.model) as run:
        step(net.params, 1.0)
        jhooks.profile(step, net.model, runs=2)(net.params, 1.0)
        assert (plain(handle.state), run.step, int(calls[...])) == ({"a": 1}, 1, 1)
        assert log.read() == ["b"] * 4  # The step, the run that warms up, and two more.
        step(net.params, 1.0)
    assert (plain(handle.state), run.step, int(calls[...])) == ({"a": 2}, 2, 2)


def test_a_function_that_is_not_jitted_and_closes_over_its_model(library):
    net = layers(library, "a", "b")
    table = jhooks.profile(lambda: net(WIDE), at=CALLS, runs=1)()
    assert [row.path for row in table] == ["a", "b", ""]
    assert all(row.forward_time > 0 == row.backward_time for row in table)


def test_it_prints_equal_layers_as_their_mean_and_draws_them(library, one_second_each, optional):
    net = layers(library, "first", "h0", "h1")
    table = jhooks.profile(squared(net), net.model, at=CALLS, runs=1)(net.params, WIDE)
    header, _, *lines = [re.split(" {2,}", line) for line in str(table).splitlines()]
    assert header == [
        "path",
        "type",
        "forward ms",
        "backward ms",
        "of a run",
        "GFLOP",
        "saved MB",
        "count",
    ]
    assert lines[1][::2] == ["h0", "1,000.000", "33.3%", "0.016"] and lines[1][-1] == "x2"
    assert lines[3] == ["One run: 9,000.000 ms, of which 1,000.000 ms (11.1%) lie outside the rows"]
    assert table._repr_html_().count("<tr>") == 4

    optional("matplotlib")
    time, memory = table.plot().axes
    assert [x.get_text() for x in time.get_yticklabels()] == [
        "first",
        "h0 (x2)",
        "(root)",
        "(other)",
    ]
    close([bar.get_width() for bar in time.patches], [1e3, 1e3, 3e3, 1e3, 2e3, 5e3, 1e3])
    close([bar.get_width() * 1e6 for bar in memory.patches], [0, WIDE.nbytes, 2 * WIDE.nbytes])


def test_overlapping_instructions_share_their_time_and_end_with_their_last_thread(
    library, monkeypatch
):
    read = jax.profiler.ProfileData.from_file

    def event(start, end, **stats):
        return types.SimpleNamespace(stats=stats.items(), start_ns=start * 1e9, end_ns=end * 1e9)

    def from_file(path):
        real = (e for p in read(path).planes for line in p.lines for e in line.events)
        stats = [dict(e.stats) for e in sorted(real, key=lambda e: e.start_ns)]
        first, second = (
            {key: x[key] for key in ("hlo_op", "hlo_module")} for x in stats if "hlo_op" in x
        )
        line = types.SimpleNamespace(
            events=[event(0, 4, **first), event(2, 3, _p=7, **second), event(9, 9, _c=7)]
        )
        return types.SimpleNamespace(planes=[types.SimpleNamespace(name="cpu", lines=[line])])

    monkeypatch.setattr(jax.profiler, "ProfileData", types.SimpleNamespace(from_file=from_file))
    net = layers(library, "a", "b")
    assert times(by_path(net.jitted, net.model, net.params, WIDE)) == {
        "a": (3.5, 0),
        "b": (5.5, 0),
        "": (9, 0),
    }


def test_it_leaves_no_files(net, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    jhooks.profile(warm(net.forward, net.params, X), net.model, runs=1)()
    assert list(tmp_path.iterdir()) == []


def test_a_profiler_that_is_running_is_named_and_left_running(net, tmp_path):
    measure = jhooks.profile(net.jitted, net.model, runs=1)
    with jax.profiler.trace(tmp_path), pytest.raises(jhooks.HookError, match="stop_trace"):
        measure(net.params, X)
    assert list(tmp_path.rglob("*.xplane.pb"))
    assert measure(net.params, X).total_time > 0


def test_an_error_in_a_run_stops_the_profiler(net):
    calls = []

    def fail_later(module, args, output):
        calls.append(1)
        assert len(calls) != 2, "the second run"

    with net.on("forward", fail_later, at="a", host=True):
        with pytest.raises(Exception, match="the second run"):
            jhooks.profile(net.jitted, net.model)(net.params, X)
    assert jhooks.profile(net.jitted, net.model, runs=1)(net.params, X).total_time > 0


def test_a_profiler_without_events_is_an_error(net, monkeypatch):
    nothing = types.SimpleNamespace(from_file=lambda path: types.SimpleNamespace(planes=[]))
    monkeypatch.setattr(jax.profiler, "ProfileData", nothing)
    with pytest.raises(jhooks.HookError, match="no events.*jhooks.summary"):
        jhooks.profile(net.jitted, net.model, runs=1)(net.params, X)


def test_bad_input_is_refused(library):
    net = Net(library, chain(a=scale()))
    with pytest.raises(jhooks.HookError, match="`runs` must be a positive integer"):
        jhooks.profile(net.jitted, net.model, runs=0)
    with pytest.raises(jhooks.HookError, match="`depth`"):
        jhooks.profile(net.jitted, net.model, depth=-1)
    with pytest.raises(jhooks.HookError, match="'b'"):
        jhooks.profile(net.jitted, net.model, at="b")(net.params, X)
    measure = jhooks.profile(net.jitted, net.model)
    with pytest.raises(jhooks.HookError, match="real arrays.*summary"):
        measure(net.params, jax.ShapeDtypeStruct((2,), np.float32))
    with pytest.raises(jhooks.HookError, match="outside jit"):
        jax.jit(measure)(net.params, X)
    with pytest.raises(jhooks.HookError, match="returns no array"):
        jhooks.profile(lambda x: [net(x)].clear(), net.model)(X)
    with pytest.raises(jhooks.HookError, match="Pass the jitted function"):
        jhooks.profile(net.jitted.lower(net.params, X).compile(), net.model)
    with_options = jax.jit(net.forward, compiler_options={"xla_embed_ir_in_executable": True})
    with pytest.raises(jhooks.HookError, match="compiler_options.*XLA_FLAGS"):
        jhooks.profile(with_options, net.model)(net.params, X)


@pytest.mark.full
def test_it_works_where_warnings_are_errors():
    script = """
        import warnings, jax, jhooks
        from flax import nnx
        model = nnx.Sequential(jax.numpy.tanh)
        step = jax.jit(lambda x: model(x))
        warnings.simplefilter("error")
        print(len(jhooks.profile(step, model)(jax.numpy.ones(9))))
    """
    assert run_python(script).stdout.strip() == "1"

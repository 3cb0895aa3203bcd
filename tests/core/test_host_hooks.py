import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx
from jax.interpreters import mlir

import jhooks
from jhooks import HookWarning
from tests.models import Training, X
from tests.nets import WITH_AND_WITHOUT_JIT, Log, Net, Spec, chain, close, mesh, plain, scale, warm


def test_a_host_hook_gets_numpy_arrays_and_a_stand_in_at_every_step(library):
    run, seen = Training(library), []
    step = (jax.jit if library == "linen" else nnx.jit)(run.step, static_argnums=2)
    step(run.state, X, 2)
    hook = lambda *args: seen.append(args)  # noqa: E731
    with jhooks.register_forward_hook(run.model, hook, at="norm", host=True, with_kwargs=True):
        for x in (X, 2 * X):
            step(run.state, x, 2)
    assert len(seen) == 2
    for module, (x,), kwargs, out in seen:
        assert type(module) is (nn.BatchNorm if library == "linen" else nnx.BatchNorm)
        assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(vars(module)))
        assert kwargs == {"use_running_average": False}
        assert type(out) is np.ndarray
        assert out.shape == x.shape == (8, 4)
    assert not np.allclose(seen[0][1][0], seen[1][1][0])


def test_independent_calls_arrive_in_program_order_across_steps(library):
    def body(module, x):
        return [getattr(module, f"m{i}")(x[: 10 ** (5 - i % 6)].cumsum()[-1]) for i in range(12)]

    net, log = Net(library, Spec(body, **{f"m{i}": scale() for i in range(12)})), Log()
    step = warm(net, jnp.ones(100_000))
    net.on("forward", lambda *_: log.append(jhooks.current_path()), at="*", host=True)
    for _ in range(20):
        step()
    assert log.read() == [f"m{i}" for i in range(12)] * 20


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_a_sharded_step_fires_once_with_whole_arrays(library, explicit):
    net, log = Net(library, chain(a=scale(), b=scale())), Log()
    net.params, whole = jax.device_get(net.params), np.arange(8.0, dtype=np.float32)
    with jax.set_mesh(mesh(explicit)):
        step = warm(jax.grad(lambda x: net(x).sum()), jax.device_put(whole, jax.P("d")))
        net.on("forward", lambda m, args, out: log.append(out), at="*", host=True)
        net.on("full_backward", lambda m, gi, go: log.append(gi[0]), at="a", host=True)
        step(), step()
    close(log.read(), [3 * whole, 9 * whole, np.full(8, 9)] * 2)


@pytest.mark.parametrize("how", ["eager", "jit", "partly manual"])
def test_shard_map_fires_once_with_an_axis_for_the_devices(library, how):
    net, log, devices = Net(library, scale()), Log(), mesh()
    net.params = jax.device_get(net.params)
    if how == "partly manual" and devices.size > 1:
        devices = jax.make_mesh((devices.size // 2, 2), ("d", "m"), devices.axis_types * 2)
    specs = {"in_specs": jax.P("d"), "out_specs": jax.P("d"), "axis_names": {"d"}}
    f = jax.shard_map(lambda x: net(x), mesh=devices, **specs)
    net.on("forward", lambda m, args, out: log.append(out), host=True)
    if len(devices.shape) > 1 and jax.__version_info__ < (0, 12, 1):
        with pytest.raises(jhooks.HookError, match="needs jax 0.12.1"):
            jax.jit(f)(jnp.arange(8.0))
        return
    (f if how == "eager" else jax.jit(f))(jnp.arange(8.0))
    close(log.read(), 3 * np.arange(8).reshape(devices.shape["d"], -1))


def test_loops_fire_each_iteration_and_cond_only_its_branch(library):
    net, log = Net(library, scale()), Log()

    def program(x):
        x = jax.lax.while_loop(lambda x: x < 5, net, x)
        return jax.lax.cond(x > 100, net, lambda x: x, x)

    step = warm(program, 1.0)
    net.on("forward_pre", log.hook(), host=True)
    step()
    assert log.read() == [((1,),), ((3,),)]


def test_a_call_that_ignores_its_loop_fires_in_each_iteration(library):
    net, log = Net(library, scale()), Log()
    loss = lambda x: jax.lax.scan(lambda h, _: (h * net(x), None), 1.0, length=3)[0]  # noqa: E731
    step = warm(jax.grad(loss), 1.0)
    net.on("forward", lambda *_: log.append(jhooks.scan_index()), host=True)
    step()
    assert log.read() == [0, 1, 2]


def test_rng_keys_and_bfloat16_arrive(library):
    net, log, key = Net(library, Spec(lambda m, key, x: x)), Log(), jax.random.key(7)
    net.on("forward_pre", lambda m, args: log.extend(args), host=True)
    jax.jit(net)(key, jnp.ones(2, jnp.bfloat16))
    got_key, x = log.read()
    assert got_key == key
    assert (x.dtype, plain(x)) == (jnp.bfloat16, [1, 1])


def test_a_host_hook_registered_in_a_trace_belongs_to_its_program(library):
    net, log = Net(library, scale()), Log()

    @jax.jit
    def step(x):
        with net.on("forward", log.hook(), host=True):
            return net(x)

    step(1.0), step(2.0), net(5.0)
    assert log.read() == [((1,), 3), ((2,), 6)]


def test_a_host_hook_can_remove_itself(library):
    net, log = Net(library, scale()), Log()
    step = warm(net, 1.0)
    handle = net.on("forward", lambda *_: log.append(handle.remove()), host=True)
    for _ in range(2):
        step()
        jhooks.flush()
    assert log == [None]


@pytest.mark.parametrize("error", [KeyError("first"), KeyboardInterrupt()])
@pytest.mark.parametrize("how", ["flush", "remove"])
def test_the_first_exception_reaches_the_user_as_itself(library, error, how):
    net, errors = Net(library, scale()), iter([error, ValueError("second")])
    step = warm(lambda x: net(net(x)), 1.0)

    def fail(*_):
        raise next(errors)

    handle = net.on("forward", fail, host=True)
    assert step() == 9
    with pytest.raises(type(error)) as caught:
        jhooks.flush() if how == "flush" else handle.remove()
    assert caught.value is error
    jhooks.flush()


def test_a_host_hook_may_run_on_a_thread_that_is_in_a_transform(library):
    net, log = Net(library, scale()), Log()
    net.params, one = jax.device_get(net.params), jax.make_mesh((1,), ("d",))
    net.on("forward", lambda m, args, out: log.append(out), host=True)
    jax.shard_map(lambda x: net(x), mesh=one, in_specs=jax.P(), out_specs=jax.P())(np.float32(1))
    assert plain(log.read()) == [[3]]


def test_a_host_hook_computes_on_the_cpu_whatever_the_default(library):
    net, log = Net(library, scale()), Log()
    net.params = jax.device_get(net.params)
    net.on("forward", lambda m, args, out: log.append(jnp.sin(out).devices()), host=True)
    for context, value in ((jax.default_device, jax.devices()[-1]), (jax.set_mesh, mesh())):
        with context(value):
            net(jnp.ones(())), jax.jit(net)(1.0)
    assert log.read() == [{jax.devices("cpu")[0]}] * 4


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_a_step_with_host_hooks_lowers_for_accelerators(library, platform, monkeypatch):
    # Lowering asks the backend only to keep the callback, so none is needed here.
    monkeypatch.setattr(mlir.ModuleContext, "get_backend", lambda *_, **__: jax.devices()[0].client)
    run = Training(library)
    jhooks.register_forward_hook(type(run.model), lambda *_: None, at="fc", host=True)
    jhooks.register_full_backward_hook(type(run.model), lambda *_: None, at="out", host=True)
    traced = jax.jit(run.step, static_argnums=2).trace(run.state, X, 2)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert text.count({"cuda": "python_gpu_callback", "tpu": '"stablehlo.recv"'}[platform]) == 2


@WITH_AND_WITHOUT_JIT
@pytest.mark.parametrize(
    "edit",
    [lambda out: out["y"].__imul__(0), lambda out: out.update(y=0)],
    ids=["array", "container"],
)
def test_a_host_hook_that_edits_in_place_warns_once(library, transform, edit):
    net = Net(library, Spec(lambda m, x: {"y": 2 * x}))
    forward = transform(lambda x: net(x)["y"])
    forward(jnp.ones(2))
    with pytest.warns(HookWarning, match="on the root module changed .* in place") as caught:
        with net.on("forward", lambda m, args, out: (edit(out), None)[1], host=True):
            assert plain([forward(jnp.ones(2)), forward(jnp.ones(2))]) == [[2, 2]] * 2
    assert len(caught) == 1


def test_a_host_hook_that_reads_nan_does_not_warn(library):
    net, log = Net(library, scale()), Log()
    net.on("forward", lambda m, args, out: log.append(out.flags.writeable), host=True)
    jax.jit(net)(jnp.full((2, 3), jnp.nan).T)
    assert log.read() == [True]


@pytest.mark.parametrize("how", ["remove", "disable", "remove all"])
@pytest.mark.parametrize(("kind", "want"), [("forward", [2]), ("full_backward", [2, 4, 8, 16])])
def test_a_host_hook_that_removes_itself_in_a_scan_fires_as_in_a_loop(library, how, kind, want):
    net, log = Net(library, scale(2.0)), Log()

    def once(module, first, second):
        log.append(second if kind == "forward" else first[0])
        jhooks.remove_all_hooks() if how == "remove all" else getattr(handle, how)()

    stack = lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=4)[0]  # noqa: E731
    for step in (
        warm(jax.grad(stack), 1.0),
        lambda: jax.grad(lambda x: net(net(net(net(x)))))(1.0),
    ):
        handle = net.on(kind, once, host=True)
        step()
        assert log.read() == want
        if how == "disable":
            handle.enable()
            step()
            assert log.read() == want
        handle.remove()


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_reduce_runs_on_the_device(library, kind):
    net, log, paths = Net(library, chain(a=scale())), Log(), set()
    step = jax.jit(jax.vmap(jax.grad(lambda x: net(x).sum())))
    step(x := jnp.ones((2, 77)))

    def total(x):
        paths.add(jhooks.current_path())
        return {"sum": x.sum()}

    with net.on(kind, log.hook(), at="a", host=True, reduce=total):
        step(x)
        lines = step.lower(x).as_text().splitlines()
    one, three = {"sum": [77, 77]}, {"sum": [231, 231]}
    want = {"forward": ((one,), three), "full_backward": ((three,), (one,))}
    assert (log.read(), paths) == ([want.get(kind, ((one,),))], {"a"})
    assert not any("77x" in line for line in lines if "custom_call" in line)


def test_reduce_on_points_and_optimizers():
    tx, seen = jhooks.hooked_optimizer(optax.sgd(1.0)), []
    options = {"host": True, "reduce": jnp.size}

    @jax.jit
    def step(params):
        grads = jax.grad(lambda p: jhooks.point(p["w"], "p").sum())(params)
        return tx.update(grads, tx.init(params))

    jhooks.register_value_hook("p", seen.append, **options)
    jhooks.register_hook("p", seen.append, **options)
    jhooks.register_param_grad_hook(tx, seen.append, **options)
    jhooks.register_step_post_hook(tx, lambda updates, *_: seen.append(updates["w"]), **options)
    step({"w": jnp.ones(5)})
    jhooks.flush()
    assert seen == [5] * 4
    with pytest.raises(jhooks.HookError, match="Pass host=True"):
        jhooks.register_hook("p", seen.append, reduce=jnp.sum)
    with pytest.raises(jhooks.HookError, match="function of one array"):
        jhooks.register_hook("p", seen.append, host=True, reduce="sum")


@pytest.mark.parametrize("how", ["activations", "results"])
def test_a_host_hook_in_a_step_that_offloads_is_refused(library, how):
    net = Net(library, Spec(lambda m, x: jnp.sin(x @ m.p("w")), w=np.eye(2)))
    if how == "activations":
        policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
        forward = jax.checkpoint(net.forward, policy=policy)
        step = jax.jit(jax.grad(lambda *args: forward(*args).sum()))
    else:
        on_host = jax.NamedSharding(mesh(), jax.P(), memory_kind="pinned_host")
        step = jax.jit(net.forward, out_shardings=on_host)
    step.lower(net.params, jnp.ones(2))
    net.on("forward", lambda m, args, out: None, host=True)
    with pytest.raises(jhooks.HookError, match="Forward hook .* a step that offloads.*watch"):
        step.lower(net.params, jnp.ones(2))

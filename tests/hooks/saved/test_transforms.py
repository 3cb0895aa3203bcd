"""Saved-tensor hooks under each transform, and beside other hooks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.hooks.saved.pairs import BFLOAT16, DOUBLING, IDENTITY, INT8, Spy, kept_bytes, layer
from tests.models import X
from tests.nets import Log, Net, Spec, chain, close, dense, mesh, warm

register = jhooks.register_saved_tensors_hooks
LAYERS = 3
KERNELS = np.random.default_rng(1).normal(size=(LAYERS, 3, 3)).astype(np.float32) / 2


class LinenLayer(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jax.nn.silu(nn.Dense(3, use_bias=False, name="fc")(x))


class LinenStack(nn.Module):
    remat: bool

    @nn.compact
    def __call__(self, x):
        cls = nn.remat(LinenLayer) if self.remat else LinenLayer
        over_layers = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        scan = nn.scan(lambda layer, x, _: (layer(x), None), length=LAYERS, **over_layers)
        return scan(cls(name="layers"), x, None)[0]


class NnxLayer(nnx.Module):
    def __init__(self, rngs):
        self.fc = nnx.Linear(3, 3, use_bias=False, rngs=rngs)

    def __call__(self, x):
        return jax.nn.silu(self.fc(x))


class NnxStack(nnx.Module):
    def __init__(self, remat):
        self.remat = remat
        self.layers = nnx.vmap(lambda key: NnxLayer(nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), LAYERS)
        )

    def __call__(self, x):
        def step(layer, x):
            return layer(x)

        step = nnx.remat(step) if self.remat else step
        return nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(self.layers, x)


def stack(library, remat=False):
    """A model of scanned layers, and its loss as a function of their kernels and its input."""
    model = LinenStack(remat) if library == "linen" else NnxStack(remat)

    def loss(kernels, x):
        params = {"layers": {"fc": {"kernel": kernels}}}
        if library == "linen":
            return model.apply({"params": params}, x).sum()
        return nnx.merge(nnx.graphdef(model), params)(x).sum()

    return model, loss


def by_hand(pair, x=X, recomputes=False):
    """The gradient for the kernels, if the inputs of products and SiLUs go through `pair`."""

    def trip(x):
        return pair[1](pair[0](jnp.asarray(x)))

    inputs = [x]
    for kernel in KERNELS:
        inputs.append(jax.nn.silu(inputs[-1] @ kernel))
    grad, grads = jnp.ones_like(x), []
    for x, kernel in reversed(list(zip(inputs, KERNELS, strict=False))):
        product = trip(x) @ kernel if recomputes else trip(x @ kernel)
        (grad,) = jax.vjp(jax.nn.silu, product)[1](grad)
        grads.append(trip(x).T @ grad)
        grad = grad @ kernel.T
    return jnp.stack(grads[::-1])


@pytest.mark.parametrize("at", ["", "layers"])
@pytest.mark.parametrize("pair", [BFLOAT16, INT8], ids=["bfloat16", "int8"])
def test_a_scan_packs_each_layer_before_it_is_stacked(library, at, pair):
    model, loss = stack(library)
    step = warm(jax.grad(loss), KERNELS, X)
    with register(model, *pair, at=at):
        close(step(), by_hand(pair))
        per_array = 2 * X.size if pair is BFLOAT16 else X.size + 4
        assert kept_bytes(loss, KERNELS, X) == KERNELS.nbytes + 2 * LAYERS * per_array


@pytest.mark.parametrize("how", ["in the model", "a hook"])
@pytest.mark.parametrize("is_observed", [False, True])
def test_a_remat_keeps_its_input_packed(library, how, is_observed):
    model, loss = stack(library, remat=how == "in the model")
    step, log = warm(jax.grad(loss), KERNELS, X), Log()
    if how == "a hook":
        jhooks.remat(model, at="layers")
    if is_observed:
        note = lambda *_: log.append(jhooks.scan_index())  # noqa: E731
        jhooks.register_forward_hook(model, note, at="layers.fc", host=True)
    with register(model, *BFLOAT16, at="layers" if how == "a hook" else ""):
        close(step(), by_hand(BFLOAT16, recomputes=True))
        assert log.read() == [0, 1, 2] * is_observed
        assert kept_bytes(loss, KERNELS, X) == KERNELS.nbytes + LAYERS * 2 * X.size


def test_what_a_remats_policy_saves_is_packed_too(library):
    net = Net(library, Spec(lambda m, x: jnp.sin(m.fc(x)), fc=dense(0)))
    step = warm(jax.grad(lambda x: net(x).sum()), X)
    jhooks.remat(net.model, policy=jax.checkpoint_policies.dots_saveable)
    kernel = net.params["fc"]["w"]
    with register(net.model, *DOUBLING):
        close(step(), np.cos(2 * X @ kernel) @ kernel.T)
    with register(net.model, *BFLOAT16):
        assert kept_bytes(net.forward, net.params, X) == kernel.nbytes + 2 * 2 * X.size


def test_inside_a_remat_nothing_more_is_kept(library):
    model, loss = stack(library, remat=True)
    step, before = warm(jax.grad(loss), KERNELS, X), kept_bytes(loss, KERNELS, X)
    want = step()
    with register(model, *IDENTITY, at="layers.fc"):
        close(step(), want)
        assert kept_bytes(loss, KERNELS, X) == before


@pytest.mark.parametrize("how", ["scan", "grad of scan", "vmap", "grad of vmap"])
def test_microbatches(library, how):
    model, loss = stack(library)
    batches = X.reshape(2, 4, 3)

    def accumulate(kernels):
        over = jax.lax.map if "scan" in how else lambda f, xs: jax.vmap(f)(xs)
        if how.startswith("grad"):
            return jax.grad(lambda k: over(lambda x: loss(k, x), batches).sum())(kernels)
        return over(lambda x: jax.grad(loss)(kernels, x), batches).sum(0)

    step = warm(accumulate, KERNELS)
    with register(model, *INT8, at="layers"):
        close(step(), sum(by_hand(INT8, x) for x in batches))


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "grad of shard_map", "pmap"])
@pytest.mark.parametrize("remat", [False, True], ids=["kept", "remat"])
def test_four_devices(library, how, remat):
    model, loss = stack(library, remat)
    devices = mesh(explicit=how == "explicit")
    specs = {"mesh": devices, "in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P()}

    def total(kernels, x):
        return jax.lax.psum(loss(kernels, x), "d")

    step = {
        "shard_map": jax.shard_map(jax.grad(total), **specs),
        "grad of shard_map": jax.grad(jax.shard_map(total, **specs)),
        "pmap": lambda k, x: jax.pmap(jax.grad(loss), in_axes=(None, 0))(k, x.reshape(4, 2, 3)).sum(
            0
        ),
    }.get(how, jax.grad(loss))
    x = X if how == "pmap" else jax.device_put(X, jax.NamedSharding(devices, jax.P("d")))
    want = by_hand(BFLOAT16, recomputes=remat)
    with jax.set_mesh(devices if how == "explicit" else None):
        step = jax.jit(step) if how != "pmap" else step
        step(KERNELS, x)
        with register(model, *BFLOAT16):
            got = step(KERNELS, x)
    close(got, want)


def test_a_cond_a_jit_and_a_custom_vjp_inside_the_call(library):
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))

    def looped(x):
        return jax.lax.fori_loop(0, 1, lambda _, x: sine(x), x)

    net = Net(library, Spec(lambda m, x: jax.lax.cond(x > 0, jax.jit(looped), sine, x)))
    step = jax.jit(jax.grad(net))
    step(1.0)
    with register(net.model, *DOUBLING):
        close([step(1.0), step(-0.5)], list(np.cos([2, -1])))


@pytest.mark.parametrize("outer", [jax.jacrev, jax.jacfwd])
@pytest.mark.parametrize("remat", [False, True], ids=["kept", "remat"])
def test_a_second_derivative_is_right_or_refused(library, outer, remat):
    model, loss = stack(library, remat)
    step = warm(outer(jax.grad(lambda x: loss(KERNELS, x))), X[0])
    want, spy = step(), Spy()
    with register(model, spy.pack, spy.unpack):
        close(step(), want)
    for pair in (INT8, (jax.lax.stop_gradient, lambda x: x)):
        with register(model, *pair), pytest.raises(jhooks.HookError, match="second derivative"):
            step()


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "plain"])
def test_forward_mode_is_refused_by_name(library, transform):
    net = Net(library, chain(a=layer(0)))
    step = transform(jax.jacfwd(net))
    step(X[0])
    with register(net.model, *IDENTITY, at="a"):
        with pytest.raises(jhooks.HookError, match="saved-tensor hooks on 'a' needs reverse mode"):
            step(X[0])


@pytest.mark.parametrize(
    "ask",
    [jhooks.scan_index, lambda: jax.random.uniform(jhooks.site_key(jax.random.key(0)))],
    ids=["scan_index", "site_key"],
)
def test_pack_is_refused_the_index_of_its_layer(library, ask):
    model, loss = stack(library)
    step = warm(jax.grad(loss), KERNELS, X)
    with register(model, lambda x: x + ask(), lambda x: x, at="layers.fc"):
        with pytest.raises(jhooks.HookError, match="Pack hook.*iteration of a loop"):
            step()


@pytest.mark.parametrize("remat", [False, True], ids=["kept", "remat"])
def test_the_pair_may_close_over_values_of_the_step(library, remat):
    model, loss = stack(library, remat)

    @jax.jit
    def step(shift, factor):
        with register(model, lambda x: x + shift, lambda x: x * factor):
            return jax.grad(loss)(KERNELS, X)

    for shift, factor in [(0.0, 1.0), (0.25, 0.5)]:
        pair = functools.partial(jnp.add, shift), functools.partial(jnp.multiply, factor)
        close(step(shift, factor), by_hand(pair, recomputes=remat))


@pytest.mark.parametrize("remat", [False, True], ids=["kept", "remat"])
def test_the_pair_may_read_a_key_or_a_ref(library, remat):
    model, loss = stack(library, remat)
    factor = jax.new_ref(jnp.float32(1))

    def noisy(key, x):
        return x + jax.random.uniform(key, x.shape) / 8

    @jax.jit
    def step(key):
        with register(model, functools.partial(noisy, key), lambda x: x * factor[...]):
            return jax.grad(loss)(KERNELS, X)

    for seed in (1, 2):
        key, factor[...] = jax.random.key(seed), jnp.float32(seed)
        pair = functools.partial(noisy, key), functools.partial(jnp.multiply, seed)
        close(step(key), by_hand(pair, recomputes=remat))


def test_unpack_may_write_a_ref_and_pack_may_not(library):
    model, loss = stack(library)
    step, count = warm(jax.grad(loss), KERNELS, X), jax.new_ref(jnp.int32(0))

    def counted(x):
        count[...] += 1
        return x

    with register(model, lambda x: x, counted, at="layers.fc"):
        close([step(), step()], [by_hand(IDENTITY)] * 2)
    assert count[...] == 2 * LAYERS
    with register(model, counted, lambda x: x, at="layers.fc"):
        with pytest.raises(jhooks.HookError, match="Pack hook counted.*writes a ref"):
            step()


def test_the_pair_may_close_over_a_value_of_a_jit_that_ends_before_the_gradient(library):
    model, loss = stack(library)

    @jax.jit
    def hooked_loss(kernels, shift):
        with register(model, lambda x: x * shift, lambda x: x):
            return loss(kernels, X)

    close(jax.grad(hooked_loss)(KERNELS, 2.0), by_hand(DOUBLING))


def test_a_scans_stacked_output_may_get_no_gradient(library):
    def body(m, x):
        x, stacked = jax.lax.scan(lambda x, _: (jnp.sin(x), x * x), x, length=2)
        return 2 * x.sum(), stacked.mean()

    net = Net(library, Spec(body))
    step = warm(jax.grad(net, has_aux=True), X)
    want = step()
    with register(net.model, *IDENTITY):
        close(step(), want)


@pytest.mark.needs("watch")
@pytest.mark.parametrize("remat", [False, True], ids=["kept", "remat"])
def test_state_a_watch_and_a_capture_inside_are_as_without_them(library, remat):
    def train(pair):
        model, loss = stack(library, remat)
        step = jax.jit(jax.grad(loss))
        step(KERNELS, X)
        if pair:
            register(model, *pair, at=["", "layers"])

        def add_up(module, grad_input, grad_output, total):
            return None, total + grad_output[0].sum()

        handle = jhooks.register_full_backward_hook(model, add_up, at="layers.fc", state=0.0)
        with jhooks.watch(model, values=("output", "grad_output", "param_grad")) as run:
            grads = [step(KERNELS, x) for x in (X, 2 * X)]
        state = handle.state
        _, got = jhooks.capture(step, model, values=("input", "grad_input"))(KERNELS, X)
        jhooks.remove_all_hooks()
        return grads, state, dict(run.history), run.step, got

    close(train(None), train(IDENTITY))


@pytest.mark.needs("eager")
def test_under_eager(library):
    model, loss = stack(library)
    step, seen = jhooks.eager(jax.grad(loss), model), []
    step(KERNELS, X)
    jhooks.register_forward_hook(
        model, lambda m, args, y: seen.append(float(y[0, 0])), at="layers.fc"
    )
    with register(model, *BFLOAT16, at="layers"):
        close(step(KERNELS, X), by_hand(BFLOAT16))
    assert len(seen) == LAYERS


@pytest.mark.full
@pytest.mark.parametrize(("pair", "limit"), [(BFLOAT16, 0.75), (INT8, 0.5)], ids=["bf16", "int8"])
def test_xla_needs_less_memory(library, pair, limit):
    wide = Spec(lambda m, x: jax.nn.gelu(m.fc(x)), fc=dense(0, size=32))
    net = Net(library, chain(**{f"layer{i}": wide for i in range(12)}))
    step = jax.jit(jax.grad(lambda params, x: net.forward(params, x).sum()))

    def memory():
        compiled = step.lower(net.params, np.ones((4096, 32), np.float32)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    before = memory()
    with register(net.model, *pair):
        assert memory() <= limit * before

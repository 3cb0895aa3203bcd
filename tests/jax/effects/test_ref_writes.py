"""A ref that a hook writes is written once, or there is a warning."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import WITH_AND_WITHOUT_JIT, Net, Spec, chain, scale, warm

REPEATED = "runs a write to a ref, which remat would repeat"


def counting(count):
    def hook(module, args, out):
        count[...] += 1

    return hook


def scanned(fn):
    return lambda x: jax.lax.scan(lambda x, _: (fn(x), None), x, length=2)[0]


@pytest.mark.parametrize(
    "nest",
    [
        jax.checkpoint,
        lambda f: jax.checkpoint(jax.jit(f)),
        lambda f: jax.jit(jax.checkpoint(f)),
        lambda f: scanned(jax.checkpoint(f)),
        lambda f: jax.checkpoint(scanned(f)),
    ],
)
def test_a_write_that_remat_repeats_is_refused(library, nest):
    net, count = Net(library, chain(a=scale())), jax.new_ref(jnp.float32(0))
    step = warm(jax.grad(nest(lambda x: jnp.sin(net(x)))), 1.0)
    with pytest.raises(jhooks.HookError, match=f"on 'a' {REPEATED}"):
        with net.on("forward", counting(count), at="a"):
            step()


@pytest.mark.parametrize(
    ("nest", "want"),
    [
        (jax.checkpoint, 1),
        (lambda f: jax.grad(scanned(f)), 2),
        (lambda f: jax.checkpoint(jax.grad(f)), 1),
        (lambda f: jax.grad(jax.checkpoint(f, policy=lambda *_, **__: True)), 1),
    ],
)
def test_a_write_that_happens_once_does_not_warn(library, nest, want):
    net, count = Net(library, chain(a=scale())), jax.new_ref(jnp.float32(0))
    step = warm(nest(lambda x: jnp.sin(net(x))), 1.0)
    with net.on("forward", counting(count), at="a"):
        step()
    assert count[...] == want


def test_reads_and_backward_hooks_do_not_warn_under_remat(library):
    net, gain, kept = Net(library, scale()), jax.new_ref(jnp.float32(2)), jax.new_ref(0.0)
    step = warm(jax.grad(jax.checkpoint(lambda x: net(x) ** 2)), 1.0)

    def keep(module, grad_output):
        kept[...] += grad_output[0]

    with net.on("forward", lambda m, args, out: gain[...] * out), net.on("full_backward_pre", keep):
        assert (step(), kept[...]) == (72, 12)


def test_a_ref_that_the_hook_makes_itself_does_not_warn(library):
    net = Net(library, scale())

    def double(module, args, out):
        scratch = jax.new_ref(jnp.float32(1))
        scratch[...] += 1
        return scratch[...] * out

    with net.on("forward", double):
        assert jax.jit(jax.grad(jax.checkpoint(lambda x: net(x) ** 2)))(1.0) == 72


def test_jhooks_remat_refuses_the_models_own_ref(library):
    count = jax.new_ref(jnp.float32(0))
    net = Net(library, Spec(lambda m, x: counting(count)(m, (), x) or jnp.sin(x)))
    step = warm(jax.grad(net), 1.0)
    with pytest.raises(jhooks.HookError, match=f"The remat on the root module {REPEATED}"):
        with jhooks.remat(net.model):
            step()


class Cell(nn.Module):
    def __call__(self, x, _):
        return jhooks.point(2 * x, "state"), None


@WITH_AND_WITHOUT_JIT
@pytest.mark.parametrize("site", ["module", "point"])
def test_the_trial_of_linens_scan_writes_nothing(transform, site):
    count, total = jax.new_ref(jnp.float32(0)), jax.new_ref(jnp.float32(0))
    forward = transform(lambda x: nn.scan(Cell, length=3)().apply({}, x, None))
    forward(1.0)

    def note(state):
        count[...] += 1
        total[...] += state

    if site == "module":
        jhooks.register_forward_hook(Cell, lambda m, args, out: note(out[0]), host=False)
    else:
        jhooks.register_value_hook("state", note, host=False)
    forward(1.0)
    assert (count[...], total[...]) == (3, 2 + 4 + 8)


@pytest.mark.parametrize(("nest", "want"), [(lambda f: f, 5), (jax.jit, None), (scanned, None)])
def test_a_backward_hook_may_write_a_ref_that_belongs_to_the_step(library, nest, want):
    net = Net(library, scale())

    @jax.jit
    def step(x, weight):
        total = jax.new_ref(jnp.float32(0))

        def keep(module, grad_output):
            total[...] += weight * grad_output[0]

        with net.on("full_backward_pre", keep):
            jax.grad(nest(lambda x: net(x)))(x)
        return total[...]

    if want is None:
        with pytest.raises(jhooks.HookError, match="Make the ref outside the step"):
            step(1.0, 5.0)
    else:
        assert step(1.0, 5.0) == want


def test_a_hook_changes_nothing_else_in_the_trial_of_linens_scan():
    count = jax.new_ref(jnp.float32(0))

    class Counting(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            self.variable("consts", "size", lambda: 3)
            count[...] += 1
            return x, None

    model = nn.scan(Counting, variable_broadcast="consts", length=2)()

    def outcome():
        count[...] = 0.0
        variables = model.init(jax.random.key(0), 1.0, None)
        return type(variables["consts"]["size"]), float(count[...])

    want = outcome()
    with jhooks.register_forward_wrapper(Counting, lambda m, forward, args, _: forward(*args)):
        assert outcome() == want


def test_find_nonfinite_sees_and_undoes_a_write_to_a_ref_that_the_model_shares():
    divisor = jax.new_ref(jnp.float32(0))
    model = nnx.Sequential(lambda x: x / model.divisor[...])
    model.divisor = nnx.data(divisor)

    def fn(x):
        divisor[...] = 5.0
        return model(x)

    assert jhooks.find_nonfinite(fn, model)(1.0) is None
    assert divisor[...] == 0


def test_the_trial_writes_nothing_for_an_nnx_module_behind_a_bridge():
    class Double(nnx.Module):
        def __call__(self, x):
            return 2 * x

    class Bridged(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nnx.bridge.to_linen(Double, skip_rng=True)(x), None

    model = nn.scan(Bridged, length=3, variable_broadcast=True)()
    forward = warm(model.apply, model.init(jax.random.key(0), 1.0, None), 1.0, None)
    count = jax.new_ref(jnp.float32(0))
    with jhooks.register_forward_hook(Double, counting(count), host=False):
        forward()
    assert count[...] == 3

"""`scan_index` gives the layer of a scanned stack, in each direction."""

import jax
import jax.numpy as jnp
import pytest

import jhooks
from jhooks import HookError, scan_index
from tests.nets import WITH_AND_WITHOUT_JIT, Net, plain, scale, warm
from tests.stacks import EACH_STACK


@pytest.mark.parametrize("remat", [False, True])
@EACH_STACK
def test_scan_index_steers_one_layer_in_each_direction(stack, remat):
    model, forward = stack(remat)
    step = warm(jax.value_and_grad(forward), 1.0)
    with jhooks.register_forward_hook(model, lambda m, a, out: out + 100 * (scan_index() == 1)):
        assert plain(step()) == ((6 + 100) * 5, 30)
    with jhooks.register_full_backward_hook(
        model, lambda m, gi, go: (gi[0] + (scan_index() == 2),)
    ):
        assert plain(step()) == (30, (5 + 1) * 6)


@EACH_STACK
def test_scan_index_in_a_backward_hook_that_ends_with_its_trace(stack):
    model, forward = stack(remat=True)

    def loss(x, layer):
        hook = lambda m, go: (go[0] + (scan_index() == layer),)  # noqa: E731
        with jhooks.register_full_backward_pre_hook(model, hook):
            return forward(x)

    grads = jax.jit(jax.vmap(jax.grad(loss), (None, 0)))(1.0, jnp.arange(3))
    assert grads.tolist() == [32, 36, 60]


def test_scan_index_counts_the_innermost_scan_and_works_under_capture(library):
    net = Net(library, scale())
    inner = lambda x: jax.lax.scan(lambda x, _: (net(x), None), x, length=2)[0]  # noqa: E731
    outer = lambda x: jax.lax.scan(lambda x, _: (jax.jit(inner)(x), None), x, length=3)[0]  # noqa: E731
    net.on("forward", lambda m, args, out: 1.0 * scan_index())
    assert jhooks.capture(outer)(1.0)[1]["output"][""].tolist() == [[0, 1]] * 3


@WITH_AND_WITHOUT_JIT
def test_scan_index_elsewhere_is_an_error(library, transform):
    with pytest.raises(HookError, match="outside a hook"):
        scan_index()
    net = Net(library, scale())
    net.on("forward", lambda m, args, out: out + scan_index())
    with pytest.raises(HookError, match="no scan"):
        transform(lambda x: net(x))(1.0)

"""Hooks and captures leak no memory, no tracer and no model."""

import gc
import itertools
import sys
import weakref

import jax
import numpy as np
import pytest
from flax import nnx

import jhooks
from tests.models import Training, X, numbers
from tests.nets import ENDURANCE, FOUR_KINDS, Net, chain, close, collect, scale


def growth(cycle):
    """How many more memory blocks and arrays are held after 2,000 cycles or more than before."""

    def held():
        collect()
        return np.array([sys.getallocatedblocks(), len(jax.live_arrays())])

    for _ in range(200):
        cycle()
    before = held()
    for _ in range(2_000 * ENDURANCE):
        cycle()
    return held() - before


@pytest.mark.full
def test_memory_is_flat_over_eager_cycles(library):
    net, targets = (
        Net(library, scale()),
        itertools.cycle([lambda net: net.model, lambda net: net.cls]),
    )

    def cycle():
        with jhooks.register_forward_hook(next(targets)(net), lambda m, args, out: -out):
            assert net(1.0) == -3

    blocks, arrays = growth(cycle)
    assert blocks < 500  # One leaked object in each cycle would be 2,000.
    assert arrays <= 0


def test_memory_is_flat_over_toggled_and_captured_steps(library):
    net = Net(library, chain(a=scale()))
    step = jax.jit(jhooks.capture(jax.grad(net), net.model, values=FOUR_KINDS))
    handle = net.on("full_backward", lambda m, gi, go: (-gi[0],), at="a")
    toggles = itertools.cycle([(handle.enable, -3), (handle.disable, 3)])

    def cycle():
        toggle, want = next(toggles)
        toggle()
        assert float(step(1.0)[0]) == want

    blocks, arrays = growth(cycle)
    assert blocks < 500
    assert arrays <= 0


def hook_everything(run):
    jhooks.register_forward_pre_hook(run.model, lambda m, args: args, at="**")
    jhooks.register_forward_hook(type(run.model), lambda m, args, out: out * 1, at="fc")
    jhooks.register_full_backward_pre_hook(run.model, lambda m, go: go, at="**")
    jhooks.register_module_full_backward_hook(lambda m, gi, go: gi)
    jhooks.register_module_full_backward_hook(lambda *_: None, host=True)


def test_no_tracer_leaks(library):
    reference, run = Training(library), Training(library)
    want = reference.step(reference.state, X, 2)
    hook_everything(run)
    step = jhooks.capture(run.step, run.model, values=FOUR_KINDS)
    with jax.checking_leaks():
        result, _ = (jax.jit if library == "linen" else nnx.jit)(step, static_argnums=2)(
            run.state, X, 2
        )
    close(numbers(result), numbers(want))


def test_a_compiled_step_and_live_hooks_keep_no_model_or_array(library):
    run = Training(library)
    hook_everything(run)
    step = jax.jit(jhooks.capture(run.step, values=FOUR_KINDS), static_argnums=2)
    find = jhooks.find_nonfinite(run.step)
    step(run.state, X, 2), find(run.state, X, 2)
    refs = [weakref.ref(x) for x in jax.tree.leaves(run.state)]
    refs += [weakref.ref(run.model)] * (library == "nnx")  # A TrainState's apply_fn is static.
    del run
    gc.collect()
    assert [ref() for ref in refs] == [None] * len(refs)

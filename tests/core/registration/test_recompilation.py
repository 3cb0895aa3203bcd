"""Changes take effect on warm functions, cost no needless compile, and leave nothing behind."""

import concurrent.futures
import functools
import sys
import threading

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import Net, Nnx, Spec, chain, plain, run_python, scale, warm


def add(amount):
    return lambda module, args, out: out + amount


def elsewhere(fn):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result()


@pytest.fixture(params=["linen", "nnx closure", "nnx.jit", "nnx pytree"])
def warmed(request):
    net = Net("linen" if request.param == "linen" else "nnx", chain(a=scale()))
    if request.param in ("linen", "nnx closure"):
        return net, warm(net, 1.0)
    jit = nnx.jit if request.param == "nnx.jit" else jax.jit
    forward = functools.partial(jit(lambda m, x: m(x)), net.model, 1.0)
    forward()
    return net, forward


@pytest.mark.all_cases
@pytest.mark.parametrize("changer", [lambda f: f(), elsewhere], ids=["here", "elsewhere"])
@pytest.mark.parametrize("caller", [lambda f: f(), elsewhere], ids=["here", "elsewhere"])
def test_changes_take_effect_and_only_adding_compiles(warmed, compiles, changer, caller):
    net, forward = warmed
    handle = changer(lambda: net.on("forward", add(1), at="a"))
    assert float(caller(forward)) == 4
    compiles.clear()
    for change, want in [(handle.disable, 3), (handle.enable, 4)] * 2 + [(handle.remove, 3)]:
        changer(change)
        assert float(caller(forward)) == want
    assert compiles == []


def test_removing_the_newer_of_two_hooks_compiles_nothing(warmed, compiles):
    net, forward = warmed
    net.on("forward", add(1))
    forward()
    with net.on("forward", add(10)):
        assert float(forward()) == 14
        compiles.clear()
    assert float(forward()) == 4
    assert compiles == []


def test_a_disabled_hook_keeps_its_place_in_the_order(warmed):
    net, forward = warmed
    first = net.on("forward", add(1))
    net.on("forward", lambda m, args, out: 10 * out)
    first.disable()
    assert forward() == 30
    first.enable()
    assert forward() == 40


def test_registering_again_reads_the_closure_again(warmed):
    net, forward = warmed
    hook = lambda module, args, out: out + amount  # noqa: E731
    for amount in (1, 2, 3):
        with net.on("forward", hook):
            assert forward() == 3 + amount


@pytest.mark.parametrize("used_first", [False, True])
def test_toggling_follows_an_nnx_model_that_each_step_returns_anew(used_first):
    step = jax.jit(lambda model: (model, model(1.0)))
    model, _ = step(Nnx(scale()))
    handle = jhooks.register_forward_hook(model, add(1))
    if used_first:
        model, _ = step(model)
    for change, want in [(handle.disable, 3), (handle.enable, 4)] * 2 + [(handle.remove, 3)]:
        change()
        for _ in range(2):
            model, y = step(model)
            assert y == want


def test_eager_registrations_do_not_recompile_eager_operations(library, compiles):
    net = Net(library, scale())
    for amount in range(20):
        with net.on("forward", add(1.0 * amount)):
            assert float(net(np.float32(1))) == 3 + amount
        if amount == 0:
            compiles.clear()
    assert compiles == []


def test_a_program_staged_beside_an_unrelated_hook_is_not_reused_for_the_next(library):
    net = Net(library, scale())
    forward = warm(net, 1.0)
    jhooks.register_hook("unrelated", lambda g: g)
    forward()
    jhooks.remove_all_hooks()
    net.on("forward", add(1))
    assert forward() == 4


@pytest.mark.parametrize("how", ["with", "left", "raised"])
@pytest.mark.parametrize("outer", [jax.jit, jax.value_and_grad, jax.vmap])
def test_a_hook_registered_in_a_trace_ends_with_it(library, how, outer, compiles):
    net = Net(library, scale())
    inner, x = jax.jit(lambda x: net(x).sum()), jnp.ones(1)
    inner(x)

    def traced(x):
        handle = net.on("forward", lambda m, args, out: out + x)
        assert elsewhere(lambda: float(net(1.0))) == 3
        y = inner(x)
        if how == "with":
            handle.remove()
        if how == "raised":
            raise KeyError
        return y

    if how == "raised":
        with pytest.raises(KeyError):
            outer(traced)(x)
    else:
        assert jax.tree.leaves(outer(traced)(x))[0] == 4
    compiles.clear()
    assert (float(inner(x)), jhooks.list_hooks(), compiles) == (3, [], [])


@pytest.mark.parametrize("change", ["add", "disable"])
def test_a_trace_that_overlaps_a_change_is_not_reused(library, change):
    net, tracing, changed = Net(library, scale()), threading.Event(), threading.Event()

    @jax.jit
    def slow(x):
        tracing.set()
        assert changed.wait(30)
        return net(x)

    handle = net.on("forward", add(1)) if change == "disable" else None
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(slow, 1.0)
        assert tracing.wait(30)
        handle = handle.disable() or handle if handle else net.on("forward", add(1))
        changed.set()
        running.result()
    handle.enable() if change == "disable" else handle.remove()
    assert slow(1.0) == (4 if change == "disable" else 3)


def test_an_nnx_hook_added_during_another_threads_step_is_not_overwritten():
    model, tracing, changed = Nnx(scale()), threading.Event(), threading.Event()

    @nnx.jit
    def step(model):
        tracing.set()
        assert changed.wait(30)
        return model(1.0)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        running = pool.submit(step, model)
        assert tracing.wait(30)
        jhooks.register_forward_hook(model, add(1))
        changed.set()
        running.result()
    assert step(model) == 4


def test_an_ahead_of_time_function_keeps_the_hooks_it_was_traced_with(library):
    net = Net(library, scale())
    before = net.jitted.lower(net.params, 1.0).compile()
    with net.on("forward", add(1)):
        during = net.jitted.lower(net.params, 1.0).compile()
        with pytest.warns(jhooks.HookWarning, match="is not part of this one"):
            assert before(net.params, 1.0) == 3
    with pytest.warns(jhooks.HookWarning, match="is still part of this one"):
        assert during(net.params, 1.0) == 4


def flax_attributes():
    def family(cls):
        return [cls, *(c for sub in cls.__subclasses__() for c in family(sub))]

    modules = [m for name, m in sys.modules.items() if name.startswith("flax.")]
    owners = [*family(nnx.Module), *family(nn.Module), *modules]
    return {
        (id(owner), name): id(value)
        for owner in owners
        for name, value in vars(owner).items()
        if not name.startswith(("__warning", "__annot", "__slotnames"))
    }


def test_removal_leaves_the_program_the_model_and_flax_as_they_were(library):
    net = Net(library, chain(a=scale(), b=scale()))

    def lowered():
        return jax.jit(jax.grad(lambda p, x: net.forward(p, x))).lower(net.params, 1.0).as_text()

    def model():
        modules = [net.model] if library == "linen" else [net.model, net.model.a, net.model.b]
        return [{name: id(value) for name, value in vars(m).items()} for m in modules]

    program, attributes, before = lowered(), flax_attributes(), model()
    net.on("forward", add(1), at="a")
    jhooks.register_module_full_backward_pre_hook(lambda m, go: (2 * go[0],))
    assert lowered() != program
    assert flax_attributes() != attributes
    jhooks.remove_all_hooks()
    assert lowered() == program
    assert model() == before
    assert flax_attributes().items() >= attributes.items()
    assert not {"__init_subclass__", "__setattr__", "__delattr__"} & set(vars(nnx.Module))


@pytest.mark.full
def test_importing_patches_nothing():
    script = """
import sys
from flax import linen, nnx
from jax.extend.core.primitives import scan_p
owners = [m for n, m in sys.modules.items() if n.startswith("flax")]
owners += [nnx.Module, nnx.Linear, linen.Module, scan_p]
before = [dict(vars(owner)) for owner in owners]
import jhooks
for owner, old in zip(owners, before):
    assert old.keys() == vars(owner).keys() and all(vars(owner)[k] is old[k] for k in old), owner
assert "torch" not in sys.modules
"""
    run_python(script)


def test_hooks_change_no_name_state_or_checkpoint(library):
    net = Net(library, Spec(lambda m, x: m.a(x), a=scale(), w=2.0))

    def checkpoint():
        if library == "linen":
            return flax.serialization.to_bytes(net.model.init(jax.random.key(0), 1.0))
        state = nnx.state(net.model)
        return jax.tree.structure(state), plain(nnx.to_pure_dict(state)), repr(net.model)

    before = checkpoint()
    net.on("forward", add(1), at="**")
    net.on("full_backward", lambda m, gi, go: gi, at="**")
    jax.grad(net)(1.0)
    assert checkpoint() == before


def test_a_step_that_toggles_a_hook_itself_compiles_once(library, compiles):
    net = Net(library, scale())
    handle = jhooks.register_forward_hook(net.cls, add(1))

    @jax.jit
    def step(x):
        handle.disable()
        unhooked = net(x)
        handle.enable()
        return unhooked, net(x)

    compiles.clear()
    assert [plain(step(1.0)) for _ in range(3)] == [(3, 4)] * 3
    assert len(compiles) == 1


def test_a_step_that_suspends_a_hook_still_notices_the_next(library):
    net = Net(library, scale())
    handle = jhooks.register_forward_hook(net.cls, add(1))

    @jax.jit
    def step(x):
        handle.disable()
        y = net(x)
        handle.enable()
        return y

    assert step(1.0) == 3
    jhooks.register_forward_hook(net.cls, add(10))
    assert step(1.0) == 13


@pytest.mark.parametrize("change", ["add", "disable"])
def test_a_change_in_the_middle_of_a_call_is_not_taken_for_a_bad_path(library, change):
    def register():
        return jhooks.register_forward_hook(net.cls, add(1), at="a")

    def body(module, x):
        while pending:
            pending.pop()()
        return module.a(x)

    net = Net(library, Spec(body, a=scale()))
    jhooks.register_forward_hook(net.cls, add(0))
    handle = register() if change == "disable" else None
    pending = [handle.disable if handle else register]
    net(1.0)  # A HookWarning would be an error here.
    if handle:
        handle.enable()
    assert net(1.0) == 4

"""The patches that are never undone: who installs them, and what they leave alone."""

import sys

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters import batching

import jhooks
from jhooks._jax import LastingPatches, compat
from jhooks._jax.programs import jaxprs
from tests.nets import Net, scale
from tests.small_hooks import add_one

pytestmark = pytest.mark.all_cases


def count(module, args, output, calls):
    return None, calls + 1


def install_them_all(net):
    ref = jax.new_ref(1.0)
    with (
        net.on("forward", count, state=0),
        net.on("forward", lambda m, args, out: None, host=True),
        net.on("full_backward_pre", lambda m, go: (ref[...] * go[0],)),
    ):
        jax.jit(jax.grad(net))(1.0)


def test_a_test_starts_without_them_and_a_plain_hook_installs_none(net):
    assert LastingPatches.installed == []
    with net.on("forward", add_one):
        assert jax.jit(net)(1.0) == 7
    assert LastingPatches.installed == []
    install_them_all(net)
    assert len(LastingPatches.installed) == 5


def test_they_can_be_undone(net):
    def patched():
        scan_p = jax.lax.scan_p
        return vars(scan_p).get("bind"), batching.fancy_primitive_batchers[jax.lax.cond_p]

    before = patched()
    install_them_all(net)
    assert all(new is not old for new, old in zip(patched(), before, strict=True))
    for patches in LastingPatches.installed[::-1]:
        patches.uninstall()
    assert patched() == before


def step(x):
    return jnp.sin(x) + 1


LOOPS = {
    "scan": lambda x, body=lambda x, _: (step(x), None): jax.lax.scan(body, x, length=2)[0],
    "while": lambda x, goes_on=lambda x: x < 1.5: jax.lax.while_loop(goes_on, step, x),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_an_unhooked_loop_is_not_searched_at_each_call(loop, monkeypatch):
    x = jnp.float32(0)
    want = loop(x)
    install_them_all(Net("linen", scale()))
    loop(x)

    searched = []

    def subprograms(value, usual=jaxprs.subprograms):
        searched.append(value)
        return usual(value)

    monkeypatch.setattr(jaxprs, "subprograms", subprograms)
    assert loop(x) == want
    # The parameters of the loop itself are looked at, and those of none of its equations.
    assert len([value for value in searched if isinstance(value, dict)]) == 1


def test_a_program_without_state_is_lowered_with_whatever_jax_passes(monkeypatch):
    module, _, name = compat.discharge_refs.path.partition(":")
    monkeypatch.setattr(f"{module}.{name}", lambda *args, **kwargs: (args, kwargs))
    jhooks.register_value_hook("x", lambda x, calls: (None, calls + 1), state=0).remove()
    patched = getattr(sys.modules[module], name)
    try:
        assert patched.__module__.startswith("jhooks")
        assert patched(1, 2, new_option=3) == ((1, 2), {"new_option": 3})
    finally:
        for patches in LastingPatches.installed[::-1]:
            patches.uninstall()

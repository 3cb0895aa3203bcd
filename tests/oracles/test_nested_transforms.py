"""Hooks and capture under random nestings of transforms, against the program unrolled by hand.

Even seeds are in Linen, and odd ones in NNX.
"""

import collections
import functools
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import Net, close
from tests.oracles.nested import (
    MODULE_HOOKS,
    POINT_HOOKS,
    Hook,
    Node,
    Program,
    X,
    edit,
    recall,
    remember,
    spec,
    transformed,
)
from tests.oracles.seeds import for_each_seed
from tests.oracles.unrolled import Unrolled


def register(net, hook, observe):
    options = {"host": hook.host, "state": np.zeros(2, np.float32) if hook.has_state else None}

    def on_values(*values):
        if hook.has_state:
            *values, state = values
            return recall(edit(hook.kind, *values), state), remember(state, values)
        return observe(*values) if hook.host else edit(hook.kind, *values)

    if hook.kind in POINT_HOOKS:
        add = jhooks.register_hook if hook.kind == "tensor" else jhooks.register_value_hook
        return add("point", on_values, **options)
    target = net.cls if hook.by_class else net.model
    if hook.kind == "parametrization":
        at = "**" if hook.path is None else f"{hook.path}.w"
        return jhooks.register_parametrization(net.model, lambda w: edit(hook.kind, w), at=at)

    def fn(module, *values):
        return on_values(*values)

    if hook.path is None and hook.kind in MODULE_HOOKS:
        return getattr(jhooks, f"register_module_{hook.kind}_hook")(fn, **options)
    at = "**" if hook.path is None else hook.path
    if hook.by_class and hook.path is not None:
        path, _, function = hook.path.partition(":")
        module = functools.reduce(lambda s, name: s.children[name], path[::2], net.model.spec)
        at = lambda path, m: m.spec is module  # noqa: E731
        at = jhooks.calls(jnp.sin, at) if function else at
    if hook.kind == "remat":
        return jhooks.remat(target, at=at)
    if hook.kind == "saved":
        return jhooks.register_saved_tensors_hooks(target, lambda x: x[None], lambda x: x[0], at=at)
    if hook.kind == "wrapper":
        return jhooks.register_forward_wrapper(target, fn, at=at)
    return getattr(jhooks, f"register_{hook.kind}_hook")(target, fn, at=at, **options)


def rows(calls):
    """Every vector seen, one array for each argument. Sorted, since vmap changes the order."""
    columns = zip(*calls, strict=True)
    return [np.sort(np.concatenate([np.reshape(x, (-1, 2)) for x in xs]), 0) for xs in columns]


@pytest.mark.all_cases
@for_each_seed(quick=4, full=30)
def test_a_nesting_gives_the_values_of_its_unrolled_form(seed):
    compare(seed, Program.random(seed))


@pytest.mark.all_cases
@for_each_seed(quick=2, full=30)
def test_a_nesting_gives_the_states_of_its_unrolled_form(seed):
    compare(seed, Program.random(seed, with_state=True))


@pytest.mark.all_cases
@for_each_seed(quick=1, full=30)
def test_a_nesting_gives_the_same_with_saved_tensor_hooks(seed):
    compare(seed, Program.random(seed, with_state=seed % 3 == 0).with_saved_tensor_hooks(seed))


@pytest.mark.all_cases
@pytest.mark.needs("eager")
@for_each_seed(quick=2, full=30)
def test_a_nesting_gives_the_same_under_eager(seed):
    program = Program.random(seed)
    if seed % 3 == 2:
        program = program.with_saved_tensor_hooks(seed)
    outer = tuple(name for name in program.outer if name != "shard_map")
    hooks = program.hooks
    if outer.count("grad") + 2 * outer.count("hvp") > 1:
        # `eager` refuses a second derivative through the edits of these, so they only look.
        refused = {"forward_pre", "forward", "value", "full_backward"}
        hooks = tuple(replace(hook, host=hook.host or hook.kind in refused) for hook in hooks)
    compare(seed, replace(program, outer=outer, hooks=hooks), is_eager=True)


def test_a_backward_hook_in_remats_around_a_custom_vjp_around_a_remat():
    inner = Node("scan", -1.2, (Node("remat", 0.7, (Node("leaf", 1.1),)),))
    hooks = (Hook("full_backward", None, by_class=False, host=False),)
    for seed in (0, 1):
        compare(seed, Program(inner, ("grad", "remat", "remat", "custom_vjp"), hooks, ()))
        jhooks.remove_all_hooks()


def compare(seed, program, is_eager=False):
    library = ("linen", "nnx")[seed % 2]
    print(library, program)
    net, oracle = Net(library, spec(program.model, library)), Unrolled(program)
    net.params = jax.device_get(net.params)
    want, seen = oracle(net.params, X), collections.defaultdict(list)

    f = net.forward
    for name in reversed(program.outer):
        f = functools.partial(transformed, name, f)
    if program.captured:
        f = jhooks.capture(f, net.model, at=["**", "**:sin"], values=program.captured)
    step = jhooks.eager(f) if is_eager else jax.jit(f)
    if seed < 100 or seed % 5 == 0:  # It is a third of the time, so a long run does it less often.
        (step if is_eager else step.trace)(net.params, X)  # The hooks then meet warm caches.

    def observe(i, *values):
        seen[i, jhooks.current_path()].append(jax.tree.leaves(values))

    handles = [
        register(net, hook, functools.partial(observe, i)) for i, hook in enumerate(program.hooks)
    ]
    result = step(net.params, X)
    jhooks.flush()
    if program.captured:
        result, got = result
        for kind, values in got.items():
            for name, value in values.items():
                seen[kind, re.sub(r"[#@]\d+", "", name)].append(jax.tree.leaves(value))

    close(result, want, 1e-3)
    assert seen.keys() == oracle.seen.keys()
    for key, calls in seen.items():
        close(rows(calls), rows(oracle.seen[key]), 1e-3)
    states = {i: handles[i].state for i, hook in enumerate(program.hooks) if hook.has_state}
    states = {i: by_path for i, by_path in states.items() if by_path}
    assert jax.tree.structure(states) == jax.tree.structure(oracle.states())
    if states:
        close(states, oracle.states(), 1e-3)
    if seed % 250 == 249:
        jax.clear_caches()  # A long run would otherwise keep every program.

"""Every tool gives a site the same key and the same values, which are the unrolled program's."""

import random
import re

import jax
import numpy as np
import pytest
from jax.extend import core

import jhooks
from tests.nets import close
from tests.oracles.random_runs import FUNCTIONS, Unrolled, build, draw
from tests.oracles.seeds import for_each_seed
from tests.small_hooks import draw as draw_noise


def listed_rows(fn, model, args):
    """The rows of a summary, without the operators that only serve to build the models."""
    rows = jhooks.summary(fn, model, operators=True)(*args)
    ending = re.compile(rf":({'|'.join(FUNCTIONS)})(#\d+)?$")
    return [row for row in rows if row.kind != "function" or ending.search(row.path)]


def stacked(visits, values):
    """`values`, one for each visit, with an axis for each loop."""
    return np.reshape(values, [index + 1 for index, _ in visits[-1].loops])


def check_key(key, site):
    """The numbers are checked by the values."""
    _, path, name = site
    found = re.fullmatch(r"([\w.]*?)(?:\.?(\w+)\(\))?(?:#\d+)?(?::(\w+)(?:#\d+)?)?", key)
    assert found[1] == path
    assert name in ("point", found[3] or found[2] or "__call__")


def check_sweep(program, fn, model, args, key, site, visits):
    results = jhooks.sweep(fn, model, lambda out, _: out + 1, at=key)(*args)

    def edited(visit):
        return Unrolled(program, lambda *where: where == (site, visit.loops)).output

    assert list(results) == [key]
    close(results[key], stacked(visits, list(map(edited, visits))))


def remembered(run, model, args, key, is_point):
    """The state of a hook that adds up its outputs and its random numbers, and those numbers."""
    paths = set()
    noises = []

    def add_up(*values):
        *_, output, (total, noise_total) = values
        paths.add(jhooks.current_path())
        noises.append(draw_noise())
        return None, (total + output, noise_total + noises[-1])

    options = {"state": (0.0, 0.0), "host": False}
    if is_point:
        handle = jhooks.register_value_hook(key, add_up, **options)
    else:
        handle = jhooks.register_forward_hook(model, add_up, at=key, **options)
    with handle:
        run(*args)
    assert paths == {key}
    assert list(handle.state) == [key]
    return handle.state[key], noises


def check_state(program, fn, model, args, key, is_point, visits):
    want = np.zeros([index + 1 for index, is_layer in visits[-1].loops if is_layer])
    for visit in visits:
        want[tuple(index for index, is_layer in visit.loops if is_layer)] += visit.value

    (total, noise), _ = remembered(fn, model, args, key, is_point)
    (eager_total, eager_noise), noises = remembered(jhooks.eager(fn), model, args, key, is_point)
    close([total, eager_total], [want, want])
    close(eager_noise, noise)
    assert len(noises) == len(visits)
    if has_one_run(program, is_point):
        assert len(set(map(float, noises))) == len(noises)


def has_one_run(program, is_point):
    """A hook counts calls within each run of a model, and a tool within its whole function."""
    return program.company is None or (program.company in ("twin", "clone") and not is_point)


# The advice is true when it is given: a part has run by another method, and is called alone later.
@pytest.mark.filterwarnings("ignore:.*has not fired. so far.*has the methods")
@pytest.mark.all_cases
@pytest.mark.needs("eager", "sweep")
@for_each_seed(quick=3, full=24)
def test_the_tools_agree_with_the_unrolled_program(seed):
    rng = random.Random(seed)
    program = draw(seed)
    model, fn, args = build(program)
    unrolled = Unrolled(program)
    close(fn(*args), unrolled.output)  # This warms the caches too.

    rows = listed_rows(fn, model, args)
    sites = dict(zip([row.path for row in rows], unrolled.visits, strict=True))
    _, got = jhooks.capture(fn, model, at=list(sites))(*args)
    assert list(got["output"]) == list(sites)
    for row, (site, visits) in zip(rows, unrolled.visits.items(), strict=True):
        check_key(row.path, site)
        want = stacked(visits, [visit.value for visit in visits])
        close(got["output"][row.path], want)
        assert row.output == jax.ShapeDtypeStruct(want.shape, np.float32)

    key, site = rng.choice(list(sites.items()))
    check_sweep(program, fn, model, args, key, site, unrolled.visits[site])

    if has_one_run(program, is_point=site[-1] == "point"):
        visits = unrolled.visits[site]
    else:  # All the calls of a module's method share one state.
        key, site = rng.choice(
            [(k, s) for k, s in sites.items() if s[-1] in ("__call__", "encode")]
        )
        key = key.partition("#")[0]
        visits = [v for other, own in unrolled.visits.items() if other[1:] == site[1:] for v in own]
    check_state(program, fn, model, args, key, site[-1] == "point", visits)


def pullback_bytes(fn, *args):
    """Without the arguments, which NNX's transforms hand on under new names."""
    program = jax.make_jaxpr(lambda *args: jax.tree.leaves(jax.vjp(fn, *args)[1]))(*args)
    given = jax.tree.leaves(args)
    values = core.jaxpr_as_fun(program)(*given)
    pairs = zip(program.jaxpr.outvars, values, strict=True)
    kept = {var: x for var, x in pairs if isinstance(var, core.Var)}
    scalars = [float(w) for w in given[:-1] if not w.ndim]
    for var in (*program.jaxpr.invars, *program.jaxpr.constvars):
        kept.pop(var, None)
    return sum(x.nbytes for x in kept.values() if x.ndim or float(x) not in scalars)


@pytest.mark.all_cases
@for_each_seed(quick=0, full=24)
def test_a_profile_has_the_summarys_rows_and_what_the_pullback_holds(seed):
    model, fn, args = build(draw(seed)._replace(company=None, has_batches=False, is_jitted=True))
    step = jax.jit(jax.grad(fn, (0, 2)))
    step(*args)

    table = jhooks.profile(step, model, runs=1)(*args)
    listed = jhooks.summary(step, model, at="**")(*args)
    assert [(row.path, row.saved) for row in table] == [(row.path, row.saved) for row in listed]
    root = table[-1]
    assert root.saved == pullback_bytes(fn, *args)
    close(root.forward_time + root.backward_time + table.other_time, table.total_time, 1e-9)
    for row in table:
        assert row.forward_time <= root.forward_time * (1 + 1e-9)
        assert row.backward_time <= root.backward_time * (1 + 1e-9)
        assert row.saved <= root.saved and row.backward_flops <= root.backward_flops

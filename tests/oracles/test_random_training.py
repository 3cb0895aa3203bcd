"""In random training loops, a watch has the steps and statistics that are worked out by hand."""

import collections
import random
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jhooks
from tests.nets import close, mesh, statistics
from tests.oracles import random_runs
from tests.oracles.random_runs import OTHER, Linen, Nnx, Unrolled, parameters
from tests.oracles.seeds import for_each_seed

DECAY = 0.9  # Each update scales every parameter by this, so NumPy need not differentiate.
MICROBATCHES = 2
NUDGE = 1e-5  # Of the finite differences, which are taken in float64.


class Training(NamedTuple):
    """A way of training a random model.

    Attributes:
        accumulation: How a step goes over its microbatches.
        updates: How one call makes several updates, if it does.
        devices: How four devices share the examples, if they do.
        has_teacher: Whether a second model, which is not trained, runs in each step.
    """

    program: random_runs.Program
    accumulation: str
    updates: str | None
    devices: str | None
    has_teacher: bool
    evaluates: bool
    every: int
    start: int


def draw(seed):
    rng = random.Random(seed)
    program = random_runs.draw(seed)._replace(company=None, has_batches=False)
    return Training(
        program,
        accumulation=rng.choice(["scan", "grad of scan", "vmap", "while", "python"]),
        updates=rng.choice([None, None, "scan", "while"]),
        devices=rng.choice([None, None, "sharded", "shard_map", "pmap"]),
        has_teacher=rng.random() < 0.4,
        evaluates=rng.random() < 0.5,
        every=rng.choice([1, 2, 3]),
        start=rng.choice([0, 5]),
    )


def models(node):
    """The target, its parameters, and the functions that run it and its teacher."""
    scaled = jax.tree.map(lambda w: OTHER * w, parameters(node))
    if node.library == "linen":
        student, teacher = Linen(node, name="student"), Linen(node, name="teacher")
        forward = lambda params, x: student.apply({"params": params}, x)  # noqa: E731
        return student, parameters(node), forward, lambda x: teacher.apply({"params": scaled}, x)
    student, teacher = Nnx(node), Nnx(node)
    nnx.update(teacher, jax.tree.map(lambda w: OTHER * w, nnx.state(teacher)))

    def forward(params, x):
        return nnx.merge(nnx.graphdef(student), params, copy=True)(x)

    return student, nnx.state(student), forward, lambda x: nnx.clone(teacher)(x)


def repeated(how, count, body, carry, data):
    """`body(carry, data[i])` for each `i`."""
    if how == "while":
        bound = count + (data.sum() > 99)
        return jax.lax.fori_loop(0, bound, lambda i, carry: body(carry, data[i]), carry)
    return jax.lax.scan(lambda carry, x: (body(carry, x), None), carry, data)[0]


def trainer(training, forward, teach):
    """The compiled step and evaluation. Their data has the axes (update, microbatch, example)."""

    def loss(params, examples):
        total = jax.vmap(forward, (None, 0))(params, examples).sum()
        return total + jax.vmap(teach)(examples).sum() if training.has_teacher else total

    def gradient(params, batch):
        grad = jax.grad(loss)
        add = lambda total, x: jax.tree.map(jnp.add, total, grad(params, x))  # noqa: E731
        match training.accumulation:
            case "grad of scan":
                return jax.grad(lambda p: jax.lax.map(lambda x: loss(p, x), batch).sum())(params)
            case "vmap":
                return jax.tree.map(lambda g: g.sum(0), jax.vmap(grad, (None, 0))(params, batch))
            case "python":
                return add(grad(params, batch[0]), batch[1])
        zeros = jax.tree.map(jnp.zeros_like, params)
        return repeated(training.accumulation, MICROBATCHES, add, zeros, batch)

    def update(params, batch):
        grads = gradient(params, batch)
        if training.devices in ("shard_map", "pmap"):
            grads = jax.lax.psum(grads, "d")
        return jax.tree.map(lambda w, grad: DECAY * w + 0 * grad, params, grads)

    def step(params, batches):
        if training.updates is None:
            return update(params, batches[0])
        return repeated(training.updates, len(batches), update, params, batches)

    evaluate = jax.jit(lambda params, batches: loss(params, batches[0, 0]))
    examples = jax.P(None, None, "d")
    if training.devices == "pmap":
        mapped = jax.pmap(step, "d", in_axes=(None, 2), out_axes=None)
        return lambda params, batches: mapped(params, batches[..., None]), evaluate
    if training.devices == "shard_map":
        specs = {"in_specs": (jax.P(), examples), "out_specs": jax.P(), "check_vma": False}
        return jax.jit(jax.shard_map(step, mesh=mesh(), **specs)), evaluate
    if training.devices == "sharded":
        shardings = [jax.NamedSharding(mesh(), spec) for spec in (jax.P(), examples)]
        return jax.jit(step, in_shardings=shardings), evaluate
    return jax.jit(step), evaluate


class Scaled(Unrolled):
    """One example, with every parameter scaled by `decay`."""

    def __init__(self, program, x, decay, edit=lambda site, loops: 0):
        self.visits = {}
        self.edit = edit
        self.loops = ()
        self.is_target = True
        self.output = self.once(program._replace(node=decayed(program.node, decay)), np.float64(x))


def decayed(node, decay):
    children = {name: decayed(child, decay) for name, child in node.children.items()}
    return type(node)(node.library, node.gain * decay, children, node.methods)


def by_hand(program, batch, decay, has_numbered_microbatches):
    """The outputs and gradients of each module's `__call__`, by kind, path, call and layer."""
    found = collections.defaultdict(list)
    for (microbatch, _), x in np.ndenumerate(batch):
        run = Scaled(program, x, decay)
        sites = [site for site in run.visits if site[2] == "__call__"]
        for site in sites:
            calls = [other for other in sites if other[1] == site[1]]
            number = calls.index(site) + has_numbered_microbatches * microbatch * len(calls)
            is_numbered = len(calls) > 1 or has_numbered_microbatches
            name = f"{site[1]}#{number}" if is_numbered else site[1] or "(root)"
            for visit in run.visits[site]:
                key = name + "".join(f"[{i}]" for i, is_layer in visit.loops if is_layer)
                where = site, visit.loops
                nudged = Scaled(program, x, decay, lambda *at, where=where: NUDGE * (at == where))
                found[f"output/{key}"].append(visit.value)
                found[f"grad_output/{key}"].append((nudged.output - run.output) / NUDGE)
    return {f"{key}/{name}": y for key, x in found.items() for name, y in statistics(x).items()}


@pytest.mark.all_cases
@pytest.mark.needs("watch")
@for_each_seed(quick=2, full=24)
def test_a_watch_has_the_steps_and_statistics_of_the_trainer(seed):
    training = draw(seed)
    model, initial, forward, teach = models(training.program.node)
    step, evaluate = trainer(training, forward, teach)
    updates = 1 if training.updates is None else 2
    shape = 3, updates, MICROBATCHES, mesh().size
    data = np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)

    def train():
        params = initial
        for batches in data:
            if training.evaluates:
                evaluate(params, 9 * batches)
            params = jax.device_get(step(params, batches))
        return params

    want = train()  # This warms the caches too.
    records, findings = {}, []
    options = {"every": training.every, "start": training.start}
    if seed % 3 == 1:  # A pair that loses nothing changes no number.
        jhooks.register_saved_tensors_hooks(model, lambda x: -x, lambda x: -x, at="**")
    with (
        jhooks.watch(
            model, log=lambda values, step: records.update({step: values}), **options
        ) as run,
        jhooks.detect_anomaly(model, on_anomaly=findings.append),
    ):
        if seed % 3 == 2:  # Its runs are no steps.
            table = jhooks.profile(step, model, runs=1)(initial, data[0])
            assert 0 <= table.other_time < table.total_time
        close(train(), want)

    batches = dict(enumerate(data.reshape(-1, *shape[2:]), training.start))
    assert list(records) == [step for step in batches if step % training.every == 0]
    assert run.step == training.start + len(batches) and not findings
    for number, values in records.items():
        decay = DECAY ** (number - training.start)
        want = by_hand(training.program, batches[number], decay, training.accumulation == "python")
        # A point belongs to no model, so the teacher's count too.
        got = {key: x for key, x in values.items() if not re.match(r"\w+/p\b", key)}
        assert sorted(got) == sorted(want)
        close(got, want, 1e-4)

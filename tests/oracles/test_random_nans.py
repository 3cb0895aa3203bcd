"""One NaN or Inf is planted in a random model, and both finders must name that place."""

import dataclasses
import random

import jax
import jax.numpy as jnp
from flax import linen as nn, nnx

import jhooks
from tests.oracles.seeds import for_each_seed

ITERATIONS = 3


@jax.custom_jvp
def with_slope(x, slope):
    return x


with_slope.defjvps(lambda tangent, _, x, slope: tangent * slope, None)


@dataclasses.dataclass(frozen=True)
class Plan:
    """A module, and how its parent calls it. Its own code may have the `fault`."""

    method: str
    lift: str
    children: tuple = ()
    fault: str | None = None


def compute(module, plan, w, lifted, state):
    """The state is the activation, a mask, a countdown to the fault, and whether that is a NaN."""
    x, mask, countdown, is_nan = state
    bad = jnp.where(is_nan, jnp.nan, jnp.inf)
    is_due = countdown == 0
    # A fault lies next to the module's exit, in its own pass. Elsewhere a child would receive it.
    if plan.fault == "gradient":
        x = with_slope(x, jnp.where(is_due, bad, 1))
    state = x, mask, countdown - bool(plan.fault), is_nan
    for i, child in enumerate(plan.children):

        def call(module, state, name=f"m{i}", method=child.method):
            return getattr(getattr(module, name), method)(state)

        state = lifted(child.lift, module, call, state)
    x, *rest = state
    if plan.fault == "parameter":
        w = with_slope(w, jnp.where(is_due, bad, 1))
    x = jnp.tanh(x * w) + jax.nn.softmax(x + mask)
    if plan.fault == "value":
        x = x + jnp.where(is_due, bad, 0)
    elif plan.fault == "tangent":
        x = with_slope(x, jnp.where(is_due, bad, 1))
    elif plan.fault == "second":
        x = x + (x - jax.lax.stop_gradient(x) + jnp.where(is_due, 0, 1)) ** 1.5
    return x, *rest


def in_jax(lift, call, state):
    if lift == "scan":
        return jax.lax.scan(lambda state, _: (call(state), None), state, length=ITERATIONS)[0]
    if lift == "while":
        return jax.lax.fori_loop(0, ITERATIONS + (state[2] > 999), lambda _, s: call(s), state)
    if lift == "python":
        for _ in range(ITERATIONS):
            state = call(state)
        return state
    if lift == "cond":
        return jax.lax.cond(state[2] < 999, call, lambda state: state, state)
    return {"remat": jax.checkpoint, "jit": jax.jit, "plain": lambda f: f}[lift](call)(state)


def in_linen(lift, module, call, state):
    if lift == "scan":
        scan = nn.scan(
            lambda module, state, _: (call(module, state), None),
            variable_broadcast="params",
            length=ITERATIONS,
        )
        return scan(module, state, None)[0]
    if lift == "while":
        _, state = nn.while_loop(
            lambda _, carry: carry[0] < ITERATIONS,
            lambda module, carry: (carry[0] + 1, call(module, carry[1])),
            module,
            (0, state),
        )
        return state
    if lift == "cond":
        return nn.cond(state[2] < 999, call, lambda _, state: state, module, state)
    if lift in ("remat", "jit"):
        return getattr(nn, lift)(lambda module, state: call(module, state))(module, state)
    return in_jax(lift, lambda state: call(module, state), state)


def in_nnx(lift, module, call, state):
    if lift in ("remat", "jit"):
        return getattr(nnx, lift)(lambda module, state: call(module, state))(
            nnx.clone(module), state
        )
    return in_jax(lift, lambda state: call(module, state), state)


class LinenTree(nn.Module):
    plan: Plan

    def setup(self):
        self.w = self.param("w", nn.initializers.ones, (3,))
        for i, child in enumerate(self.plan.children):
            setattr(self, f"m{i}", LinenTree(child))

    def __call__(self, state):
        return compute(self, self.plan, self.w, in_linen, state)

    def encode(self, state):
        return compute(self, self.plan, self.w, in_linen, state)


class NnxTree(nnx.Module):
    def __init__(self, plan):
        self.plan = plan
        self.w = nnx.Param(jnp.ones(3))
        for i, child in enumerate(plan.children):
            setattr(self, f"m{i}", NnxTree(child))

    def __call__(self, state):
        return compute(self, self.plan, self.w[...], in_nnx, state)

    def encode(self, state):
        return compute(self, self.plan, self.w[...], in_nnx, state)


def parameters(plan):
    below = {f"m{i}": parameters(child) for i, child in enumerate(plan.children)}
    return {"w": jnp.array([0.5, 1.0, 1.5]), **below}


def draw(rng, lifts, fault, depth):
    """A plan, the path of its fault, and the lifts on the way there."""
    method = rng.choice(["__call__", "__call__", "encode"])
    lift = rng.choice(lifts)
    count = rng.choice([0, 1, 2] if depth == 1 else [1, 2]) if depth else 0
    is_own = not count or (fault != "second" and rng.random() < 0.2)
    chosen = count if is_own else rng.randrange(count)
    drawn = [draw(rng, lifts, fault if i == chosen else None, depth - 1) for i in range(count)]
    children = tuple(plan for plan, _, _ in drawn)
    if chosen == count:
        return Plan(method, lift, children, fault), [], [lift]
    _, path, on_the_way = drawn[chosen]
    return Plan(method, lift, children), [f"m{chosen}", *path], [lift, *on_the_way]


def along_ones(fn):
    return lambda params: jax.jvp(fn, (params,), (jax.tree.map(jnp.ones_like, params),))[1]


def size_of(fn):
    return lambda params: sum(jnp.square(x).sum() for x in jax.tree.leaves(fn(params)))


DERIVATIVES = {
    "value": [(lambda f: f, "forward"), (jax.grad, "forward"), (along_ones, "forward")],
    "gradient": [(jax.grad, "backward"), (jax.jacrev, "backward")],
    "parameter": [(jax.grad, "backward")],
    "tangent": [(along_ones, "forward"), (jax.jacfwd, "forward")],
    "second": [
        (lambda f: jax.grad(size_of(jax.grad(f))), "backward"),
        (lambda f: along_ones(jax.grad(f)), "backward"),
        (lambda f: jax.grad(along_ones(f)), "backward"),
        (lambda f: along_ones(along_ones(f)), "forward"),
    ],
}


def pack_around(model, plan, path):
    """Registers saved-tensor hooks that lose nothing, and so must move no finding."""
    for name in path:
        plan = plan.children[int(name.removeprefix("m"))]
    pair = jnp.negative, jnp.negative
    jhooks.register_saved_tensors_hooks(model, *pair, at=".".join(path), method=plan.method)


@for_each_seed(quick=3, full=20, slow=[0])
def test_both_finders_name_the_planted_place(library, seed):
    rng = random.Random(seed)
    fault = list(DERIVATIVES)[seed % len(DERIVATIVES)]
    derive, phase = rng.choice(DERIVATIVES[fault])
    lifts = ["plain", "scan", "python", "cond", "remat", "jit"]
    if phase == "forward" and derive is not jax.grad:  # Reverse mode cannot take a while_loop.
        lifts.append("while")
    plan, path, on_the_way = draw(rng, lifts, fault, depth=rng.choice([1, 2]))
    is_mapped = rng.random() < 0.3
    model = LinenTree(plan) if library == "linen" else NnxTree(plan)

    def forward(params, state):
        if library == "linen":
            return model.apply({"params": params}, state, method=plan.method)
        return getattr(nnx.merge(nnx.graphdef(model), params), plan.method)(state)

    @jax.jit
    def step(params, countdown, is_nan):
        def example(params, x):
            state = x, jnp.array([0, 0, -jnp.inf], "float32"), countdown, is_nan
            return in_jax(plan.lift, lambda state: forward(params, state), state)[0]

        def loss(params):
            x = jnp.linspace(-1, 1, 6).reshape(2, 3) * params["w"]  # So that it has a gradient.
            y = jax.vmap(example, (None, 0))(params, x) if is_mapped else example(params, x[0])
            return 1024 * jnp.square(y).sum()  # As with loss scaling.

        return derive(loss)(params)

    loops = [(lift, rng.randrange(ITERATIONS)) for lift in on_the_way]
    loops = [(lift, i) for lift, i in loops if lift in ("scan", "while", "python")]
    countdown = 0
    for _, index in loops:
        countdown = countdown * ITERATIONS + index
    healthy = parameters(plan), jnp.int32(-1), rng.random() < 0.5
    broken = healthy[0], jnp.int32(countdown), healthy[2]
    assert jnp.isfinite(size_of(lambda args: step(*args))(healthy))
    assert not jnp.isfinite(size_of(lambda args: step(*args))(broken))

    if derive in (jax.grad, jax.jacrev) and rng.random() < 0.5:
        pack_around(model, plan, path[: rng.randint(0, len(path))])

    found = []
    with jhooks.detect_anomaly(model, on_anomaly=found.append):
        step(*healthy)
        jhooks.flush()
        assert not found
        step(*broken)
    find = jhooks.find_nonfinite(step, model)
    assert find(*healthy) is None
    found.append(find(*broken))

    indices = tuple(i for lift, i in loops if lift != "python")
    want = ".".join(path), phase, "module", indices
    assert [(x.path, x.phase, x.origin, x.indices) for x in found] == [want] * 2, found[0]

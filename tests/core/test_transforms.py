"""Editing hooks, capture and host hooks under each transform, against hand-written JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import Linen, Log, Net, Nnx, Spec, chain, close, dense, in_torch, mesh, plain, warm

SPEC = chain(a=dense(0), b=dense(1))
X = np.random.default_rng(2).normal(size=(4, 3)).astype(np.float32) / 2

# Nonlinear, so that a gradient summed too early or a hook run twice changes the result.
HOOKS = {
    "forward_pre": lambda m, args: args[0] * 0.9 + 0.1,
    "forward": lambda m, args, out: out / (1 + out * out) + 0.2 * args[0],
    "full_backward_pre": lambda m, go: (go[0] / (1 + go[0] * go[0]),),
    "full_backward": lambda m, gi, go: (gi[0] + 0.3 * gi[0] * go[0],),
}


@jax.custom_vjp
def hooked_layer(w, x):
    return HOOKS["forward"](None, (x,), x @ w)


def hooked_layer_backward(saved, g):
    (g,) = HOOKS["full_backward_pre"](None, (g,))
    dw, dx = jax.vjp(hooked_layer.fun, *saved)[1](g)
    return dw, HOOKS["full_backward"](None, (dx,), (g,))[0]


hooked_layer.defvjp(lambda w, x: (hooked_layer(w, x), (w, x)), hooked_layer_backward)


def by_hand(params, x):
    for name in "ab":
        x = hooked_layer(params[name]["w"], HOOKS["forward_pre"](None, (x,)))
    return x


def layers(params):
    return [jax.tree.map(lambda w, k=k: w * k, params) for k in (1.0, 0.5)]


def stacked(params):
    return jax.tree.map(lambda *ws: jnp.stack(ws), *layers(params))


def scanned(f, params, x):
    return jax.lax.scan(lambda x, p: (f(p, x), None), x, stacked(params))[0]


def sharded(f, params, x):
    specs = {"in_specs": (jax.P(), jax.P("d")), "out_specs": jax.P("d")}
    return jax.shard_map(f, mesh=mesh(), **specs)(params, x)


# What each transform means, in loops that PyTorch can run too. Each gives a list of outputs.
MEANINGS = {
    "once": lambda f, p, x: [f(p, x)],
    "stack": lambda f, p, x: [functools.reduce(lambda x, p: f(p, x), layers(p), x)],
    "ensemble": lambda f, p, x: [f(member, x) for member in layers(p)],
}


def linen_lifted(lift, is_stack=False):
    """Applies the model through a lifted class inside a parent, as real models do."""

    class Step(Linen):
        def __call__(self, x, _):
            return super().__call__(x), None

    class Parent(nn.Module):
        @nn.compact
        def __call__(self, x):
            if is_stack:
                return lift(Step)(SPEC, name="inner")(x, None)[0]
            return lift(Linen)(SPEC, name="inner")(x)

    return Parent()


LIFT = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


def nnx_grad(model, x):
    return nnx.value_and_grad(lambda m, x: (m(x) ** 2).sum(), argnums=(0, 1))(model, x)


# name: (meaning, transform)
PLAIN = {
    "eager": ("once", lambda f, p, x: f(p, x)),
    "jit": ("once", lambda f, p, x: f(p, x)),
    "nested jit": ("once", lambda f, p, x: jax.jit(jax.jit(f))(p, x)),
    "vmap data": ("once", lambda f, p, x: jax.vmap(f, (None, 0))(p, x)),
    "vmap of jit": ("once", lambda f, p, x: jax.vmap(jax.jit(f), (None, 0))(p, x)),
    "vmap params": ("ensemble", lambda f, p, x: jax.vmap(f, (0, None))(stacked(p), x)),
    "vmap params of jit": (
        "ensemble",
        lambda f, p, x: jax.vmap(jax.jit(f), (0, None))(stacked(p), x),
    ),
    "scan": ("stack", scanned),
    "remat": ("once", lambda f, p, x: jax.checkpoint(f)(p, x)),
    "scan of remat": ("stack", lambda f, p, x: scanned(jax.checkpoint(f), p, x)),
    "remat of scan": ("stack", lambda f, p, x: jax.checkpoint(lambda *a: scanned(f, *a))(p, x)),
    "cond": ("once", lambda f, p, x: jax.lax.cond(x.sum() < 99, f, lambda p, x: x, p, x)),
    "shard_map": ("once", sharded),
}
LINEN = {
    "nn.jit": ("once", linen_lifted(nn.jit)),
    "nn.remat": ("once", linen_lifted(nn.remat)),
    "nn.scan": ("stack", linen_lifted(lambda c: nn.scan(c, length=2, **LIFT), True)),
    "nn.scan of remat": (
        "stack",
        linen_lifted(lambda c: nn.scan(nn.remat(c), length=2, **LIFT), True),
    ),
    "nn.vmap": ("ensemble", linen_lifted(lambda c: nn.vmap(c, in_axes=None, axis_size=2, **LIFT))),
}
NNX = {
    "nnx.jit": ("once", nnx.jit(lambda m, x: m(x))),
    "nnx.remat": ("once", nnx.remat(lambda m, x: m(x))),
    "nnx.scan": ("stack", nnx.scan(lambda m, x: m(x), in_axes=(0, nnx.Carry), out_axes=nnx.Carry)),
    "nnx.vmap": ("ensemble", nnx.vmap(lambda m, x: m(x), in_axes=(0, None))),
}
CASES = [(library, name) for library in ("linen", "nnx") for name in PLAIN]
CASES += [("linen", name) for name in LINEN] + [("nnx", name) for name in NNX]


class Case:
    def __init__(self, library, name):
        self.name, self.prefix = name, "inner." if name in LINEN else ""
        net = Net(library, SPEC)
        self.meaning, how = (PLAIN | LINEN | NNX)[name]
        self.model, self.params = how if name in LINEN else net.model, net.params
        arrange = (lambda p: p) if self.meaning == "once" else stacked
        if name in LINEN:
            self.run = lambda p, x: how.apply({"params": {"inner": arrange(p)}}, x)
        elif name in NNX:
            self.run = lambda p, x: how(nnx.merge(nnx.graphdef(net.model), arrange(p)), x)
        else:
            self.run = functools.partial(how, net.forward)
        self.step = jax.value_and_grad(lambda p, x: (self.run(p, x) ** 2).sum(), (0, 1))

    def warm(self, fn):
        args = self.params, jnp.asarray(X)
        return (lambda: fn(*args)) if self.name == "eager" else warm(fn, *args)


@pytest.fixture(params=CASES, ids=" ".join)
def case(request):
    return Case(*request.param)


@functools.cache
def expected(meaning):
    def loss(p, x):
        return sum((y**2).sum() for y in MEANINGS[meaning](by_hand, p, x))

    return jax.jit(jax.value_and_grad(loss, (0, 1)))(SPEC.values(), X)


def hook_torch(model):
    for kind, hook in HOOKS.items():
        for child in model.children():
            getattr(child, f"register_{kind}_hook")(hook)
    return model


@pytest.mark.parametrize("meaning", MEANINGS)
def test_the_hand_written_values_are_pytorchs(torch, meaning):
    model = hook_torch(in_torch(torch, SPEC))
    params, x = dict(model.named_parameters()), torch.tensor(X, requires_grad=True)
    outputs = MEANINGS[meaning](lambda p, x: torch.func.functional_call(model, p, x), params, x)
    loss = sum((y**2).sum() for y in outputs)
    loss.backward()
    close([loss.detach(), *(p.grad for p in params.values()), x.grad], expected(meaning))


@pytest.mark.all_cases
@pytest.mark.parametrize("by", ["instance", pytest.param("class", marks=pytest.mark.full)])
def test_editing_hooks(case, by):
    step = case.warm(case.step)
    unhooked = step()
    target = case.model if by == "instance" else type(case.model)
    for kind, hook in HOOKS.items():
        at = [case.prefix + "a", case.prefix + "b"]
        getattr(jhooks, f"register_{kind}_hook")(target, hook, at=at)
    close(step(), expected(case.meaning))
    jhooks.remove_all_hooks()
    assert plain(step()) == plain(unhooked)


def test_editing_hooks_under_nnx_grad():
    model = Nnx(SPEC)
    step = nnx.jit(nnx_grad)
    step(model, X)
    for kind, hook in HOOKS.items():
        getattr(jhooks, f"register_{kind}_hook")(model, hook, at="*")
    close(step(model, X), expected("once"))


def test_editing_hooks_under_vmap_of_grad(library):
    net = Net(library, SPEC)
    grad = jax.grad(lambda p, x: (net.forward(p, x) ** 2).sum(), 1)
    step = warm(jax.vmap(grad, (None, 0)), net.params, X)
    for kind, hook in HOOKS.items():
        net.on(kind, hook, at="*")
    close(step(), expected("once")[1][1])


@pytest.mark.parametrize("power", [1, 2])
def test_grad_of_grad_matches_pytorch(library, torch, power):
    model, x = hook_torch(in_torch(torch, SPEC)), torch.tensor(X, requires_grad=True)
    (first,) = torch.autograd.grad((model(x) ** power).sum(), x, create_graph=True)
    (second,) = torch.autograd.grad((first**2).sum(), x)

    net = Net(library, SPEC)
    inner = jax.grad(lambda x: (net(x) ** power).sum())
    step = warm(jax.grad(lambda x: (inner(x) ** 2).sum()), X)
    for kind, hook in HOOKS.items():
        net.on(kind, hook, at="*")
    close(step(), second)


def test_a_module_hook_fires_only_in_the_pass_that_reaches_the_output(library):
    net = Net(library, Spec(lambda m, x: x**3))
    second = warm(jax.grad(jax.grad(net)), 2.0)
    net.on("full_backward", lambda m, gi, go: (2 * gi[0],))
    assert second() == 24  # The derivative of 2 * 3x^2, not doubled again.


@functools.cache
def expected_at_b(meaning):
    """The input, output and both gradients of layer b, with an axis for its calls."""

    def loss(nudges):
        seen, pending = [], iter(zip(*nudges, strict=True))

        def f(p, x):
            before, after = next(pending)
            h = x @ p["a"]["w"] + before
            seen.append((h, h @ p["b"]["w"] + after))
            return seen[-1][1]

        total = sum((y**2).sum() for y in MEANINGS[meaning](f, SPEC.values(), X))
        return total, [jnp.stack(values) for values in zip(*seen, strict=True)]

    zeros = jnp.zeros((1 if meaning == "once" else 2, *X.shape))
    grads, values = jax.grad(loss, has_aux=True)((zeros, zeros))
    want = dict(
        zip(["input", "output", "grad_input", "grad_output"], [*values, *grads], strict=True)
    )
    return {kind: x[0] if meaning == "once" else x for kind, x in want.items()}


@pytest.mark.all_cases
def test_capture(case):
    want = expected_at_b(case.meaning)
    unhooked = case.warm(case.step)()
    path = case.prefix + "b"
    result, got = case.warm(jhooks.capture(case.step, case.model, at=path, values=list(want)))()
    close(result, unhooked)
    for kind, value in want.items():
        assert list(got[kind]) == [path]
        if case.name == "shard_map":
            value = value.reshape(mesh().size, -1, 3)
        close(got[kind][path], value)


def test_host_hooks_fire_once_per_call_in_order(case):
    step, log = case.warm(case.step), Log()
    for kind in HOOKS:

        def hook(module, *values, kind=kind):
            log.append((kind, jhooks.current_path()[-1], values[-1]))

        getattr(jhooks, f"register_{kind}_hook")(case.model, hook, at=case.prefix + "*", host=True)
    forward = [(kind, path) for path in "ab" for kind in ("forward_pre", "forward")]
    backward = [(kind, path) for path in "ba" for kind in ("full_backward_pre", "full_backward")]
    calls = 2 if case.meaning == "stack" else 1
    want = expected_at_b(case.meaning)
    for _ in range(2):
        step()
        seen = log.read()
        assert [entry[:2] for entry in seen] == forward * calls + backward * calls
        outputs = np.stack([value for *key, value in seen if key == ["forward", "b"]])
        grads = np.stack([value[0] for *key, value in seen if key == ["full_backward", "b"]][::-1])
        close(outputs.reshape(want["output"].shape), want["output"])
        close(grads.reshape(want["output"].shape), want["grad_output"])

"""Random models and random histories of hooks, against PyTorch."""

import importlib

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings, strategies as st

import jhooks
from tests.nets import Net, Spec, close, eager, in_torch
from tests.oracles.seeds import seeds

KINDS = ["forward_pre", "forward", "full_backward_pre", "full_backward"]
X = np.float32([0.5, -1.0])


def bend(x):
    return x / (1 + x * x)


BODIES = {
    "chain": lambda m, x: m.b(m.a(x)),
    "reversed": lambda m, x: m.a(m.b(x) * m.p("w")),
    "residual": lambda m, x: x + m.b(m.a(x)),
    "branches": lambda m, x: m.a(x) * m.b(x),
    "twice": lambda m, x: m.a(m.b(m.a(x))),
    "unused": lambda m, x: (m.a(x), m.b(x))[1],
}
weights = st.sampled_from([-1.5, 0.5, 2.0])
trees = st.recursive(
    weights,
    lambda inner: st.tuples(st.sampled_from(sorted(BODIES)), weights, inner, inner),
    max_leaves=4,
)
register = st.tuples(
    st.just("register"),
    st.sampled_from(KINDS),
    st.one_of(st.none(), st.integers(0, 6), st.integers(0, 6)),  # Global, or which module.
    st.booleans(),  # Prepend.
    st.booleans(),  # Edit.
)
actions = st.one_of(
    register,
    register.map(tuple),
    st.tuples(st.just("pack"), st.integers(0, 6)),
    st.tuples(st.just("remove"), st.integers(0, 9)),
    st.tuples(st.just("call"), st.booleans()),  # Whether the input is differentiated.
)


def build(tree):
    if not isinstance(tree, tuple):
        return Spec(lambda m, x: bend(m.p("w") * x) + x / 2, w=tree)
    body, w, a, b = tree
    return Spec(BODIES[body], w=w, a=build(a), b=build(b))


def edit(kind, number):
    def change(x):
        return None if x is None else bend(x) + x / 2 + number / 8

    return {
        "forward_pre": lambda m, args: change(args[0]),
        "forward": lambda m, args, out: change(out) + args[0] / 4,
        "full_backward_pre": lambda m, go: (change(go[0]),),
        "full_backward": lambda m, gi, go: (change(gi[0]),),
    }[kind]


def observe(log, number):
    def hook(module, *values):
        leaves = jax.tree.leaves(values, is_leaf=lambda x: x is None)
        arrays = [
            np.asarray(getattr(x, "detach", lambda x=x: x)()) for x in leaves if x is not None
        ]
        log.append(((number, id(module.spec), [x is None for x in leaves]), arrays))

    return hook


class Ours:
    def __init__(self, library, spec, transform):
        self.net, self.log = Net(library, spec), []
        self.needs_host = transform is not eager

        def loss(params, x):
            y = self.net.forward(params, x)
            return y.sum(), y

        self.steps = [transform(jax.grad(loss, n, has_aux=True)) for n in ((0,), (0, 1))]

    def register(self, kind, path, prepend, hook, is_observer):
        host = is_observer if self.needs_host else None
        if path is None:
            return getattr(jhooks, f"register_module_{kind}_hook")(hook, host=host)
        return self.net.on(kind, hook, at=path, prepend=prepend, host=host)

    def call(self, through_input):
        result = self.steps[through_input](self.net.params, X)
        jhooks.flush()
        return result


class Theirs:
    def __init__(self, torch, spec):
        self.torch, self.model, self.log = torch, in_torch(torch, spec), []

    def register(self, kind, path, prepend, hook, is_observer):
        if path is None:
            modules = importlib.import_module("torch.nn.modules.module")
            return getattr(modules, f"register_module_{kind}_hook")(hook)
        module = self.model.get_submodule(path)
        return getattr(module, f"register_{kind}_hook")(hook, prepend=prepend)

    def call(self, through_input):
        x = self.torch.tensor(X, requires_grad=through_input)
        leaves = [p for _, p in sorted(self.model.named_parameters())] + [x] * through_input
        y = self.model(x)
        return self.torch.autograd.grad(y.sum(), leaves, materialize_grads=True), y.detach()


@pytest.mark.all_cases
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize(
    "transform",
    [
        pytest.param(lambda f: f, id="plain", marks=pytest.mark.full),
        pytest.param(jax.jit, id="jit"),
        pytest.param(eager, id="eager", marks=[pytest.mark.full, pytest.mark.needs("eager")]),
    ],
)
@seed(20260101)
@settings(
    max_examples=len(seeds(20)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(tree=trees, history=st.lists(actions, min_size=3, max_size=12), last=st.booleans())
def test_order_outputs_and_gradients_match_pytorch(torch, library, transform, tree, history, last):
    spec = build(tree)
    ours, theirs = sides = Ours(library, spec, transform), Theirs(torch, spec)
    paths, handles = [path for path, _ in theirs.model.named_modules()], []
    try:
        for number, (action, *details) in enumerate([*history, ("call", last)]):
            if action == "register":
                kind, where, prepend, edits = details
                path = None if where is None else paths[where % len(paths)]
                hooks = [edit(kind, number) if edits else observe(s.log, number) for s in sides]
                pairs = zip(sides, hooks, strict=True)
                handles.append([s.register(kind, path, prepend, h, not edits) for s, h in pairs])
            elif action == "pack":  # It loses nothing, so PyTorch needs none.
                at = paths[details[0] % len(paths)]
                jhooks.register_saved_tensors_hooks(
                    ours.net.model, lambda x: -x, lambda x: -x, at=at
                )
            elif action == "remove" and handles:
                for handle in handles[details[0] % len(handles)]:
                    handle.remove()
            elif action == "call":
                close(ours.call(*details), theirs.call(*details), 1e-4)
                assert [key for key, _ in ours.log] == [key for key, _ in theirs.log]
                close(*([0, [arrays for _, arrays in side.log]] for side in sides), 1e-4)
    finally:
        jhooks.remove_all_hooks()
        for _, handle in handles:
            handle.remove()

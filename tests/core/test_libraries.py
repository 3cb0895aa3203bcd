"""The core knows a module library only through `Library`, and loads one only when it is needed."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest

import jhooks
from jhooks._core import Call, Site
from jhooks._core.interceptor import Located, Locator, intercept
from jhooks._core.modules import libraries
from jhooks._core.modules.library_protocol import Library
from jhooks._core.modules.variable_tree import Node, VariableTree, slots_of
from jhooks._core.selectors.paths import join
from jhooks._core.sites import stack
from jhooks._core.sites.site import Packed
from jhooks._jax import Patches
from tests.nets import plain, run_python, warm

# A third module library, which knows nothing of jhooks.


class Toy:
    def __init__(self, w, **children):
        self.w, self.children = jnp.float32(w), children

    def __call__(self, x):
        for child in self.children.values():
            x = child(x)
        return self.w * x


# All that it takes to hook it.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ToyCall(Call):
    def arrays(self):
        return [self.module.w]

    def pack(self):
        return Packed(self.arrays(), lambda arrays: Toy(*arrays))

    def stand_in(self):
        return object.__new__(Toy)


class ToyLocator(Locator):
    def is_run(self, module):
        return True

    def locate(self, module, args, kwargs, view):
        parent, path = stack.innermost(ToyCall), ""
        if parent:
            (name,) = [name for name, child in parent.module.children.items() if child is module]
            path = join(parent.path, name)
        return Located(ToyCall(path, module, parent, module=module, method="__call__"))


def install(patches):
    body = Toy.__call__

    def intercepted(module, *args, **kwargs):
        return intercept(ToyLocator(), functools.partial(body, module), args, kwargs, module)

    patches.set(Toy, "__call__", intercepted)


def node_of(site):
    toy = site.subject
    node = Node(site, slots_of("w", lambda: toy.w, functools.partial(setattr, toy, "w")))
    for name, child in toy.children.items():
        node.add_child(name, node_of(Site(join(site.path, name), child, site)))
    return node


class Toys(Library):
    opaque_types = (Toy,)
    call_patches = (Patches(install),)

    def owns(self, cls):
        return issubclass(cls, Toy)

    def has_method(self, cls, name):
        return name == "__call__"

    def named_modules(self, model, args, kwargs):
        return [(node.site.path, node.site.subject) for node in node_of(Site("", model)).walk()]

    def variables(self, model, variables, with_modules):
        return VariableTree(node_of(Site("", model)))


LIBRARY = Toys()


@pytest.fixture
def toy(monkeypatch):
    monkeypatch.setitem(libraries.SOURCES, __name__, f"{__name__}:LIBRARY")
    return Toy(1, a=Toy(2), b=Toy(3, c=Toy(5)))


def test_a_third_library_gets_forward_hooks(toy):
    forward, unpatched = warm(lambda x: toy(x), 1.0), Toy.__call__
    with jhooks.register_forward_hook(toy, lambda m, args, out: out + 1, at="b.c"):
        assert forward() == 3 * (5 * 2 + 1)
    with jhooks.register_forward_pre_hook(Toy, lambda m, args: 2 * args[0]):
        assert forward() == 2**4 * 30
    with jhooks.register_module_forward_hook(lambda m, args, out: out / m.w):
        assert forward() == pytest.approx(1)
    assert (forward(), Toy.__call__) == (30, unpatched)


def test_a_third_library_gets_backward_hooks(toy):
    step = warm(jax.grad(lambda x: toy(x)), 1.0)
    jhooks.register_full_backward_hook(toy, lambda m, gi, go: (gi[0] + m.w,), at="b")
    assert step() == 2 * (3 * 5 + 3)
    jhooks.remove_all_hooks(toy)
    assert step() == 30


@pytest.mark.needs("sweep")
def test_a_third_library_gets_capture_and_the_tools(toy):
    forward = jax.jit(lambda x: toy(x))
    forward(1.0)
    _, got = jax.jit(jhooks.capture(forward, toy, at=["a", "b.*"], grad=True))(1.0)
    assert plain(dict(got["output"])) == {"a": 2, "b.c": 10}
    assert plain(dict(got["grad_output"])) == {"b.c": 3, "a": 15}
    swept = jhooks.sweep(forward, toy, lambda out, _: out + 1, at="*")(jnp.float32(1))
    assert plain(dict(swept)) == {"a": 45, "b": 31}
    assert [path for path, _ in jhooks.named_modules(toy)] == ["", "a", "b", "b.c"]


def test_a_third_library_gets_state_dicts(toy):
    def rename(module, state, prefix, *_):
        state[prefix + "w"] = state.pop(prefix + "weight")

    assert plain(jhooks.state_dict(toy)) == {"w": 1, "a.w": 2, "b.w": 3, "b.c.w": 5}
    with jhooks.register_load_state_dict_pre_hook(toy, rename, at="a"):
        jhooks.load_state_dict(toy, {"w": 1, "a.weight": 7, "b.w": 3, "b.c.w": 5})
    assert toy(1.0) == 7 * 3 * 5


def test_what_a_third_library_leaves_out_is_refused(toy):
    with pytest.raises(jhooks.HookError, match="parameters of this kind of module"):
        jhooks.register_parametrization(toy, abs)
    with (
        pytest.raises(jhooks.HookError, match="Toy cannot be put under a transform"),
        jhooks.remat(toy),
    ):
        jax.grad(lambda x: toy(x))(1.0)


@pytest.mark.usefixtures("toy")
def test_a_third_library_gets_the_calls_of_functions():
    model = Toy(2, a=Toy(3, relu=lambda x: jax.nn.relu(x)))
    forward = warm(lambda x: model(x), 1.0)
    with jhooks.register_forward_hook(model, lambda m, args, out: out + 1, at="a:relu"):
        assert forward() == 2 * 3 * (1 + 1)


@pytest.mark.full
def test_linen_hooks_work_when_nnx_cannot_be_imported():
    run_python("""
        import sys
        sys.modules["flax.nnx"] = None
        from jhooks._check.report import all_checks
        from jhooks._check.sample import Sample
        from jhooks._linen.sample import build
        import numpy as np

        sample = Sample(build)
        for check in all_checks():
            assert np.asarray(check.run(sample)).tolist() == check.expected, check.feature
    """)


@pytest.mark.full
def test_a_library_is_loaded_when_it_is_needed_and_a_global_hook_reaches_a_later_one():
    run_python("""
        import sys
        import jax, jhooks
        assert "flax" not in sys.modules

        from flax import linen as nn
        with jhooks.register_forward_hook(nn.Sequential, lambda m, args, out: out + 1):
            assert nn.Sequential([abs]).apply({}, 1.0) == 2
        assert "flax.nnx" not in sys.modules

        jhooks.register_module_forward_hook(lambda m, args, out: out + 1)
        from flax import nnx
        assert jax.jit(lambda x: nnx.Sequential(abs)(x))(1.0) == 2
    """)

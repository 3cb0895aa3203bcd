import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhooks
from tests.nets import WITH_AND_WITHOUT_JIT, Log, Net, Spec, chain, close, plain, scale, warm

TOTAL = Spec(lambda m, a, b, c=0.0: a + b + c)


def append_digit(digit):
    return lambda module, args, out: 10 * out + digit


def test_hooks_run_globals_first_then_prepended_newest_first_then_oldest_first(library):
    net = Net(library, scale())
    forward = warm(net, 0.0)
    net.on("forward", append_digit(5))
    net.on("forward", append_digit(4), prepend=True)
    jhooks.register_module_forward_hook(append_digit(1))
    jhooks.register_forward_hook(net.cls, append_digit(6))
    net.on("forward", append_digit(3), prepend=True)
    jhooks.register_module_forward_hook(append_digit(2))
    assert forward() == 123456


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_every_kind_has_the_same_order(library, kind):
    net, log = Net(library, scale()), Log()
    step = warm(jax.grad(net), 1.0)
    net.on(kind, log.hook("old"), host=True)
    net.on(kind, log.hook("prepended"), host=True, prepend=True)
    getattr(jhooks, f"register_module_{kind}_hook")(log.hook("global"), host=True)
    net.on(kind, log.hook("new"), host=True)
    step()
    assert log.read() == ["global", "prepended", "old", "new"]


def test_hooks_of_nested_modules_nest(library):
    net, log = Net(library, chain(a=scale(), b=scale())), Log()
    step = warm(jax.grad(net), 1.0)
    kinds = {"forward_pre": "pre", "forward": "fwd", "full_backward_pre": "bpre"}
    for kind, tag in (kinds | {"full_backward": "bwd"}).items():
        getattr(jhooks, f"register_module_{kind}_hook")(
            lambda *_, tag=tag: log.append(f"{jhooks.current_path() or 'p'}.{tag}"), host=True
        )
    step()
    assert " ".join(log.read()) == (
        "p.pre a.pre a.fwd b.pre b.fwd p.fwd p.bpre b.bpre b.bwd a.bpre a.bwd p.bwd"
    )


def test_children_do_not_inherit_a_hook(library):
    net = Net(library, chain(a=scale(), b=scale()))
    forward = warm(net, 1.0)
    net.on("forward", lambda m, args, out: out + 1)
    assert forward() == 10


def test_tutorial_forward_scripts(library):
    seen = []

    def body(module, a, b, c):
        seen.append(("body", a, b, c))
        return a + b + c

    def before(module, args):
        seen.append(("pre", *args))
        return args[0] + 10, args[1]

    def after(module, args, out):
        seen.append(("hook", *args, out))
        return out + 100

    net = Net(library, Spec(body))
    forward = warm(lambda a, b, c: net(a, b, c=c), 1.0, 2.0, 3.0)
    assert forward() == 6
    with net.on("forward_pre", before), net.on("forward", after):
        seen.clear()
        assert net(1, 2, c=3) == 116
        assert seen == [("pre", 1, 2), ("body", 11, 2, 3), ("hook", 11, 2, 16)]
        with pytest.warns(jhooks.HookWarning, match="keeps a tracer"):
            assert forward() == 116
    assert forward() == 6


@pytest.mark.parametrize(
    ("result", "received"),
    [(None, (1, 2)), (0, (0,)), ([5, 6], ([5, 6],)), ((5, 6), (5, 6)), ((), ())],
)
def test_what_a_pre_hook_returns_becomes_the_arguments(library, result, received):
    net = Net(library, Spec(lambda m, *args: args))
    net.on("forward_pre", lambda m, args: result)
    assert net(1, 2) == received


def test_zero_replaces_an_output(library):
    net = Net(library, scale())
    forward = warm(net, 1.0)
    net.on("forward", lambda m, args, out: 0)
    assert forward() == 0


def test_keyword_arguments_can_be_replaced_edited_in_place_and_read(library):
    net = Net(library, TOTAL)
    forward = warm(lambda x: net(x, x, c=x), 1.0)

    def in_place(module, args, kwargs):
        kwargs["c"] += 1

    net.on("forward_pre", lambda m, args, kw: (args, {"c": 10 * kw["c"]}), with_kwargs=True)
    net.on("forward_pre", in_place, with_kwargs=True)
    assert forward() == 13
    reader = net.on("forward", lambda m, args, kw, out: out * kw["c"], with_kwargs=True)
    assert forward() == 143
    reader.remove()
    assert forward() == 13


def test_global_hooks_can_edit_and_take_keywords(library):
    net = Net(library, TOTAL)
    forward = warm(lambda x: net(x, x, c=x), 1.0)
    double = lambda m, args, kw: ((2 * args[0], args[1]), kw)  # noqa: E731
    with (
        jhooks.register_module_forward_pre_hook(double, with_kwargs=True),
        jhooks.register_module_forward_hook(
            lambda m, a, kw, out: out - 9 * kw["c"], with_kwargs=True
        ),
    ):
        assert forward() == -5
    assert forward() == 3


def test_a_function_registered_twice_runs_twice(library):
    net, hook = Net(library, scale()), append_digit(7)
    forward = warm(net, 0.0)
    net.on("forward", hook)
    second = net.on("forward", hook)
    assert forward() == 77
    second.remove()
    assert forward() == 7


@pytest.mark.parametrize("kind", ["forward_pre", "forward"])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_removed_in_its_phase_still_runs_and_one_added_waits(library, kind, is_global):
    net, log = Net(library, scale()), Log()

    def register(hook):
        if is_global:
            return getattr(jhooks, f"register_module_{kind}_hook")(hook)
        return net.on(kind, hook)

    def first(*_):
        log.append("first")
        handles.pop().remove(), handles.pop().remove()
        register(log.hook("added"))

    handles = [register(first), register(log.hook("second"))]
    net(1.0)
    assert log.read() == ["first", "second"]
    net(1.0)
    assert log.read() == ["added"]


def test_a_hook_that_removes_itself_under_jit_acts_once(library):
    net = Net(library, scale())
    forward = warm(net, 1.0)

    def once(module, args, out):
        handle.remove()
        return -out

    handle = net.on("forward", once)
    assert [forward(), forward()] == [-3, 3]


@pytest.mark.parametrize("by", ["module", "class"])
def test_a_pre_hook_changes_the_forward_hooks_of_its_own_call(library, by):
    net = Net(library, scale())
    doomed = net.on("forward", append_digit(1))
    doomed_backward = net.on("full_backward", lambda m, gi, go: (2 * gi[0],))

    def rewire(module, args):
        doomed.remove(), doomed_backward.remove()
        jhooks.register_forward_hook(module if by == "module" else net.cls, append_digit(2))
        return args

    net.on("forward_pre", rewire)
    # The backward hooks were read before the pre-hooks, so the removed one still doubles 30.
    assert plain(jax.value_and_grad(net)(1.0)) == (32, 60)


@pytest.mark.parametrize("culprit", ["pre-hook", "body", "hook"])
@WITH_AND_WITHOUT_JIT
def test_always_call_hooks_run_once_on_an_error(library, culprit, transform):
    def fail_as(name, value):
        if name == culprit:
            raise ValueError(name)
        return value

    def record(name, result=None):
        def hook(module, args, *rest):
            seen.append((name, args[1], rest[-1]))
            return result

        return hook

    net, seen = Net(library, Spec(lambda m, x, tag: fail_as("body", "out"))), []
    net.on("forward_pre", lambda m, args: (args[0], "edited"))
    net.on("forward_pre", lambda m, args: fail_as("pre-hook", args))
    net.on("forward", lambda m, args, out: fail_as("hook", out))
    net.on("forward", record("ordinary"))
    net.on("forward", record("local"), always_call=True, host=False)
    jhooks.register_module_forward_hook(record("global", "new"), always_call=True, with_kwargs=True)
    with pytest.raises(ValueError, match=culprit):
        transform(lambda x: net(x, "given"))(1.0)
    output = "out" if culprit == "hook" else None
    assert seen == [("global", "edited", output), ("local", "edited", "new")]


def test_an_error_in_an_always_call_hook_becomes_a_warning(library):
    net, log = Net(library, Spec(lambda m, x: 1 // 0)), Log()
    handle = net.on("forward", lambda *_: handle.remove() or {}["key"], always_call=True)
    net.on("forward", log.hook("next"), always_call=True)
    with pytest.warns(jhooks.HookWarning, match="KeyError"), pytest.raises(ZeroDivisionError):
        net(1.0)
    assert log == ["next"]


def test_an_interrupt_skips_always_call_hooks(library):
    def interrupt(module, x):
        raise KeyboardInterrupt

    net, log = Net(library, Spec(interrupt)), Log()
    net.on("forward", log.hook("ran"), always_call=True)
    with pytest.raises(KeyboardInterrupt):
        net(1.0)
    assert log == []


def test_a_hook_reads_its_modules_parameters(library):
    net = Net(library, chain(a=scale(2.0), b=scale(5.0)))
    forward = warm(net.forward, net.params, 1.0)
    net.on("forward", lambda m, args, out: out + m.p("w"), at="*")
    assert forward() == 25


def test_forward_mode_passes_through_forward_hooks(library):
    net = Net(library, scale())
    derivatives = warm(lambda x: (jax.jacfwd(net)(x), jax.hessian(net)(x)), 2.0)
    net.on("forward", lambda m, args, out: out**2)
    assert plain(derivatives()) == (36, 18)


def test_one_can_differentiate_and_vmap_over_an_intervention(library, compiles):
    net = Net(library, chain(a=scale(), b=scale()))
    inner = jax.jit(net)
    inner(1.0)

    def steered(v):
        with net.on("forward", lambda m, args, out: out + v**2, at="a"):
            return inner(1.0)

    step = jax.jit(jax.vmap(jax.value_and_grad(steered)))
    close(step(jnp.arange(2.0)), (np.array([9, 12]), np.array([0, 6])))
    compiles.clear()
    close(step(np.float32([2, 3])), (np.array([21, 36]), np.array([12, 18])))
    assert float(inner(1.0)) == 9
    assert compiles == []

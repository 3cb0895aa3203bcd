"""Small tools and kinds of hook, built on the kernel's extension points and on no feature."""

import collections

import jax
import jax.numpy as jnp
import pytest

import jhooks
from jhooks._core import (
    Attachment,
    Hook,
    HostRunner,
    Kind,
    Listener,
    Need,
    Recorder,
    RemovableHandle,
    Runner,
    Selector,
    Site,
    Stage,
    Target,
    dispatch,
    listeners,
    run,
)
from jhooks._core.attachments import from_each_hook
from jhooks._core.gradients.gradient_steps import GradientStep
from jhooks._core.lifting import Lift
from jhooks._core.registration import registry, targets
from jhooks._core.sites import outermost
from jhooks._jax.effects import callbacks
from jhooks._jax.effects.emit import ToHost
from tests.nets import Net, Spec, chain, scale, warm
from tests.small_hooks import add_one

pytestmark = pytest.mark.all_cases


def register(kind, fn, model, at, **options):
    selector = targets.selector(at)
    target = targets.resolve(type(model), selector, "__call__")
    return RemovableHandle(Hook(kind, fn, target, selector, "__call__", **options))


# A tool: the largest magnitude of each output and gradient, sent to the host at each step.

PEAKS = Kind("peak meter", ("match", "site"), attach=from_each_hook, attaches_to_points=True)


class PeakRecorder(Recorder):
    wants_gradients = True

    def __init__(self, peaks, path):
        self.peaks, self.path = peaks, path

    def record(self, kind, value):
        if kind in ("output", "grad_output"):
            log = self.peaks[f"{kind}/{self.path}"]
            sink = ToHost("The peak meter", lambda arrays, loops: log.append(float(arrays[0])))
            callbacks.send([jnp.abs(value).max()], sink)


def measure_peaks(model, at):
    peaks = collections.defaultdict(list)

    def recorder(match, site):
        return PeakRecorder(peaks, str(match.own_key))

    return register(PEAKS, recorder, model, at, runner=HostRunner()), peaks


def test_a_tool_sees_every_step_as_the_users_hooks_leave_it(net):
    step = warm(jax.grad(net), 1.0)
    handle, peaks = measure_peaks(net.model, at="a")
    with handle:
        step()
        with net.on("forward", add_one, at="a"):
            with net.on("full_backward_pre", lambda m, go: (-10 * go[0],), at="a"):
                step()
    step()
    jhooks.flush()
    assert peaks == {"output/a": [2, 3], "grad_output/a": [3, 30]}


def test_it_reaches_points_functions_and_the_layers_of_a_scan(library):
    def body(module, x):
        def layer(x, _):
            return jhooks.point(jax.nn.relu(2 * x), "h"), None

        return jax.lax.scan(layer, x, length=2)[0]

    net = Net(library, Spec(body))
    step = warm(jax.grad(net), 1.0)
    handle, peaks = measure_peaks(net.model, at=["h", ":relu"])
    with handle:
        step()
    assert peaks["output/h"] == peaks["output/:relu"] == [2, 4]
    assert peaks["grad_output/h"] == peaks["grad_output/:relu"] == [1, 2]


# An attachment that changes the output and the gradient.


class Squaring(Attachment):
    wants_gradients = True
    editor = "The squaring"

    def __init__(self, stage):
        self.stage = stage

    def after(self, args, kwargs, output):
        return output**2

    def gradient_steps(self, kind, layouts, residuals):
        if kind is not Kind.BACKWARD:
            return []
        return [GradientStep(self.editor, lambda _, grads, __: [grads[0] ** 2], is_hoisted=False)]


SQUARING = Kind("squaring", ("match", "site"), attach=from_each_hook)


@pytest.mark.parametrize(
    ("stage", "want"),
    [(Stage.BEFORE_HOOKS, (3**2 + 1, 18**2 + 1)), (Stage.AFTER_HOOKS, (4**2, (24 + 1) ** 2))],
)
def test_an_attachment_has_its_turn_at_its_stage_in_both_passes(library, stage, want):
    net = Net(library, chain(a=scale()))
    step = warm(jax.value_and_grad(net), 1.0)
    register(SQUARING, lambda match, site: Squaring(stage), net.model, at="a")
    net.on("forward", add_one, at="a")
    net.on("full_backward", lambda m, gi, go: (gi[0] + 1,), at="a")
    assert step() == want


class Negating(Lift):
    def transform(self, fn):
        return lambda *args: jax.tree.map(jnp.negative, jax.jit(fn)(*args))


NEGATING = Kind(
    "negation", ("match",), attach=lambda _, matches: map(Negating, matches), needs=Need.LIFTS
)


def test_lifts_compose_with_each_other_and_lie_inside_the_wrappers(net):
    step = warm(jax.value_and_grad(net), 1.0)
    register(NEGATING, lambda match: None, net.model, at="a")
    jhooks.remat(net.model, at="a")
    jhooks.register_forward_wrapper(net.model, lambda m, f, args, kwargs: f(*args) + 1, at="a")
    assert step() == (3 * (-2 + 1), -6)


def test_forward_mode_cannot_bypass_its_gradient_step(net):
    register(SQUARING, lambda match, site: Squaring(Stage.HOOKS), net.model, at="a")
    with pytest.raises(TypeError, match="The squaring may change a gradient"):
        jax.jvp(net, (1.0,), (1.0,))


def test_what_a_runner_prepares_reaches_the_backward_pass(net):
    class WithInput(Runner):
        def prepare(self, match, weights=None):
            return inputs[-1]

        def run(self, match, prepared, module, args):
            return (prepared * args[0][0],)

    inputs = []

    def layer(x):
        inputs.append(x)
        return net(x)

    step = warm(jax.grad(jax.jit(layer)), 5.0)
    with register(Kind.BACKWARD_PRE, lambda m, go: None, net.model, "b", runner=WithInput()):
        assert step() == 5 * 3 * 2


@pytest.mark.parametrize("needs", [Need.NOTHING, Need.OUTERMOST_CALL])
def test_the_kernel_meets_a_need_only_if_it_is_stated(net, needs):
    forward, seen = warm(net, 1.0), []

    def note(match, site):
        seen.append(outermost.current() is not None)
        return Attachment()

    with register(SQUARING, note, net.model, "a", own_needs=needs):
        forward()
    assert seen == [bool(needs)]


def test_a_listener_sees_each_run_and_removal(net, request):
    seen = []

    class Tracer(Listener):
        def around_run(self, match, args, held, run):
            seen.append(match.path)
            return run()

        def after_removal(self, hooks):
            seen.append(len(hooks))

    forward = warm(net, 1.0)
    listeners.append(Tracer())
    request.addfinalizer(listeners.pop)
    with net.on("forward", add_one, at="*"):
        assert forward() == (2 + 1) * 3 + 1
    assert seen == ["a", "b", 1]


def test_a_new_kind_of_site_needs_no_edit_of_the_core():
    kind = Kind("batch hook", ("batch",))

    @jax.jit
    def load(batch):
        registry.consult(is_call=True)
        for name in batch:
            for match in dispatch(Site(name, parent=Site("", "loader")), kind):
                batch[name] = run(match, batch[name])
        return batch

    batch = {"image": 1.0, "label": 1.0}
    target = Target("the loader", None, accepts=lambda subject: subject == "loader")
    assert load(batch) == batch
    with RemovableHandle(Hook(kind, lambda x: -x, target, Selector.parse("im*"))):
        assert load(batch) == {"image": -1, "label": 1}
        assert repr(jhooks.list_hooks()[0]).endswith("on the loader at 'im*': matched")
    assert load(batch) == batch

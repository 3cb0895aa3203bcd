"""`at="table.encode()"`, a list of methods, and functions by their namespace."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx

import jhooks
from jhooks import HookError, HookWarning
from tests.nets import BY_INSTANCE_AND_CLASS, EAGER, Net, Spec, close, plain, warm
from tests.small_hooks import add_one


class LinenTable(nn.Module):
    def setup(self):
        self.w = self.param("w", lambda key: jnp.float32(2))

    def encode(self, x):
        return self.w * jax.nn.relu(x)

    def decode(self, x):
        return 5 * self.w * jax.nn.relu(x)


class LinenTied(nn.Module):
    def setup(self):
        self.table = LinenTable()

    def __call__(self, x):
        return self.head(self.table.encode(x))

    def head(self, x):
        return self.table.decode(x)


class NnxTable(nnx.Module):
    def __init__(self):
        self.w = nnx.Param(jnp.float32(2))

    def encode(self, x):
        return self.w * jax.nn.relu(x)

    def decode(self, x):
        return 5 * self.w * jax.nn.relu(x)


class NnxTied(nnx.Module):
    def __init__(self):
        self.table = NnxTable()

    def __call__(self, x):
        return self.head(self.table.encode(x))

    def head(self, x):
        return self.table.decode(x)


@pytest.fixture
def tied(library):
    """A model that multiplies by 2 and then by 10, and a function that runs it."""
    if library == "linen":
        model = LinenTied()
        variables = model.init(jax.random.key(0), 1.0)
        return model, lambda x: model.apply(variables, x)
    model = NnxTied()
    return model, lambda x: model(x)


@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"at": "table.encode()"}, 30),
        ({"at": "**.decode()"}, 21),
        ({"at": "head()"}, 21),
        ({"at": ["table/encode()", "head()", ""]}, 32),
        ({"at": "table", "method": ["encode", "decode"]}, 31),
        ({"method": ["__call__", "head"]}, 22),
        ({"at": "table.decode():relu"}, 30),
        ({"at": "table:relu", "method": ["encode"]}, 40),
        ({"at": jhooks.calls(jax.nn.relu, at="**.encode()")}, 40),
    ],
    ids=str,
)
def test_a_hook_on_methods(tied, by, options, want):
    model, forward = tied
    step = warm(forward, 1.0)
    with jhooks.register_forward_hook(by(model), add_one, **options):
        assert step() == want
    assert step() == 20


def test_one_capture_has_both_uses_of_a_tied_table(tied):
    model, forward = tied
    capture = jhooks.capture(forward, model, method=["__call__", "encode", "decode"], grad=True)
    _, got = jax.jit(capture)(1.0)
    assert plain(dict(got["output"])) == {"table.encode()": 2, "table.decode()": 20, "": 20}
    assert got["grad_output"]["table.encode()"] == 10
    assert got.stack("output", "table.*").tolist() == [2, 20]


def test_a_single_method_keeps_its_plain_keys(tied):
    model, forward = tied
    _, got = jhooks.capture(forward, model, method="encode")(1.0)
    assert list(got["output"]) == ["table"]
    _, got = jhooks.capture(forward, model, at="table:relu")(1.0)
    assert list(got["output"]) == ["table#0:relu", "table#1:relu"]


def test_each_method_has_a_path_and_a_state_of_its_own(tied):
    model, forward = tied
    step = warm(forward, 1.0)
    total = lambda module, args, out, state: (None, state + out)  # noqa: E731
    options = {"at": "table", "method": ["encode", "decode"], "state": jnp.float32(0)}
    with jhooks.register_forward_hook(model, total, **options) as handle:
        step(), step()
        assert jhooks.list_hooks()[0].method == "encode, decode"
    assert plain(handle.state) == {"table.encode()": 4, "table.decode()": 40}


def test_a_global_hook_takes_a_list_of_methods(tied):
    step = warm(tied[1], 1.0)
    with jhooks.register_module_forward_hook(add_one, method=("encode", "head")):
        assert step() == 31


@pytest.mark.needs("sweep", "watch")
def test_the_tools_take_methods(tied):
    model, forward = tied
    at = ["table.encode()", "table.decode()"]
    swept = jhooks.sweep(forward, model, lambda out, _: out + 1, at=at)(1.0)
    assert plain(dict(swept)) == {"table.encode()": 30, "table.decode()": 21}

    step = warm(forward, 1.0)
    with jhooks.watch(model, at=at, values=["output", "param"], reduce=jnp.mean) as run:
        step()
    assert {key: x.tolist() for key, x in run.history.items()} == {
        "output/table.encode()": [2],
        "output/table.decode()": [20],
        "param/table.w": [2],
    }


def test_a_summary_lists_every_method(tied):
    rows = jhooks.summary(tied[1], tied[0])(jnp.float32(1))
    assert [(row.path, row.params) for row in rows] == [
        ("table.encode():relu", 0),
        ("table.encode()", 1),
        ("table.decode():relu", 0),
        ("table.decode()", 1),
        ("head()", 1),
        ("", 1),
    ]


def test_a_number_that_two_methods_share_is_refused(tied):
    model, forward = tied
    with pytest.raises(HookError, match=r"Name the method, as in 'table.decode\(\)#0:relu'"):
        with jhooks.register_forward_hook(model, add_one, at="table#0:relu"):
            forward(1.0)


@pytest.mark.parametrize("use", ["hook", "capture"])
@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": "table.encdoe()"}, r"closest paths are 'table.encode\(\)'"),
        ({"at": "tabel.decode()"}, r"closest paths are 'table.decode\(\)'"),
        ({"at": "table"}, r"at='table.(en|de)code\(\)'"),
        ({"at": "haed()"}, r"no method 'haed'.*\['head'"),
        ({"at": "**", "method": ["encode", "decdoe"]}, "with the method 'decdoe'"),
        ({"method": []}, "`method` must be"),
        ({"method": ["encode", "*"]}, "`method` must be"),
    ],
    ids=str,
)
def test_a_wrong_method_is_named(tied, use, by, options, message):
    model, forward = tied
    with pytest.raises((HookError, HookWarning), match=message):
        if use == "capture":
            jhooks.capture(forward, by(model), **options)(1.0)
        else:
            jhooks.register_forward_hook(by(model), add_one, **options)
            forward(1.0)


def test_linen_methods_that_run_in_applies_of_their_own_get_no_warning():
    model = LinenTable()
    variables = model.init(jax.random.key(0), 1.0, method="encode")
    with jhooks.register_forward_hook(model, add_one, at=["encode()", "decode()"]):
        assert model.apply(variables, 1.0, method="encode") == 3
        assert model.apply(variables, 1.0, method="decode") == 11


@pytest.mark.parametrize(
    ("at", "want"), [(":numpy.max", 7), (":max", 7), (":lax.max", 8), (":nn.identity", 8)]
)
def test_a_namespace_tells_namesakes_apart(library, at, want):
    net = Net(library, Spec(lambda m, x: jnp.max(x) + jax.lax.max(x, jax.nn.identity(x)).sum() + 1))
    x = jnp.array([1.0, 2.0])
    step = warm(net, x)
    assert step() == 6
    with net.on("forward", add_one, at=at):
        close(step(), want)
    assert list(jhooks.capture(net, net.model, at=at)(x)[1]["output"]) == [at]


@pytest.mark.needs("eager", "sweep")
@pytest.mark.parametrize("form", ["bound", "of_class", "partial"])
def test_a_tools_function_may_be_a_method_of_an_nnx_model(form):
    model, one = NnxTied(), jnp.float32(1)
    fn, args = {
        "bound": (model.head, (one,)),
        "of_class": (NnxTied.head, (model, one)),
        "partial": (functools.partial(NnxTied.head, model), (one,)),
    }[form]
    assert jhooks.summary(fn, model)(*args)[-1].path == "head()"
    assert jhooks.capture(fn, model, at="head()")(*args)[1]["output"]["head()"] == 10
    assert jhooks.sweep(fn, model, lambda out, _: out + 1, at="head()")(*args)["head()"] == 11
    step = jhooks.eager(fn, model)
    step(*args)
    with jhooks.register_forward_hook(model, add_one, at="head()"):
        assert step(*args) == 11


@pytest.mark.parametrize("at", ["tabel.encode()", "table.encod()", "table"])
def test_a_miss_gets_the_nearest_path_when_only_a_part_of_the_target_runs(at):
    model = LinenTied()
    variables = model.init(jax.random.key(0), 1.0)

    def encode(x):
        return model.apply(variables, x, method=lambda model, x: model.table.encode(x))

    with pytest.raises(HookError, match=r"'table\.encode\(\)'"):
        jhooks.capture(encode, model, at=at)(1.0)


def test_a_tied_head_that_is_applied_in_a_function_given_to_apply():
    """As in the `decode` of Transformers' T5."""

    class Model(nn.Module):
        def setup(self):
            self.head = nn.Dense(1, use_bias=False)

    def decode(model, x):
        return model.head.apply({"params": {"kernel": jnp.full((1, 1), 3.0)}}, x)

    def forward(x):
        return Model().apply({}, x, method=decode)

    step = warm(forward, jnp.ones(1))
    with jhooks.register_forward_hook(Model(), add_one, at="head"):
        assert plain(step()) == [4]
    assert jhooks.summary(forward, Model())(jnp.ones(1))[-1].path == "head"


def test_the_operators_of_a_lowering_rule_are_no_sites(library):
    # XLA has no sigmoid, so JAX lowers it by tracing 1 / (1 + exp(-x)).
    net = Net(library, Spec(lambda m, x: (jax.nn.sigmoid(x), x + 10)))
    x = jnp.zeros(13)  # A shape for which it has not been lowered yet.
    with net.on("forward", add_one, at=":add#0"):
        close(net(x), (x + 0.5, x + 11))


@pytest.mark.parametrize("run", [jax.jit, EAGER])
@pytest.mark.parametrize(("number", "want"), [(0, 8), (1, 6)])
def test_a_function_in_a_numbered_call_that_is_named_by_its_method(library, run, number, want):
    base = nn.Module if library == "linen" else nnx.Module

    class Layer(base):
        def __call__(self, x):
            return 2 * jax.nn.relu(x)

        def encode(self, x):
            return self(x)

    class Model(base):
        def setup(self):
            self.a = Layer()

        def __call__(self, x):
            return self.a(self.a.encode(x))

    model = Model()
    if library == "linen":
        step = run(lambda x: model.apply({}, x))
    else:
        model.setup()
        step = run(lambda x: model(x))
    assert step(jnp.float32(1)) == 4
    with jhooks.register_forward_hook(model, add_one, at=f"a.__call__()#{number}:relu"):
        assert step(jnp.float32(1)) == want

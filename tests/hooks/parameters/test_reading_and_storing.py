"""The model sees a parametrization's value everywhere, and the stored tree never does."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn, nnx, struct

import jhooks
from tests.nets import BY_INSTANCE_AND_CLASS, Linen, Net, Nnx, Spec, chain, plain, scale, warm
from tests.small_hooks import double

on = jhooks.register_parametrization
WRITTEN = "writes to the parameter 'a.w' after reading it"


def writing(write):
    def call(module, x):
        w = module.p("w")
        write(module, w + 1)
        return w * x

    return chain(a=Spec(call, w=3.0))


@pytest.mark.parametrize(
    "write",
    [
        lambda m, w: m.put_variable("params", "w", w),
        lambda m, w: m.scope.put_variable("params", "w", w),
    ],
)
def test_linen_refuses_to_store_it(write):
    model = Linen(writing(write))
    step = warm(lambda v: model.apply(v, 1.0, mutable=True), {"params": {"a": {"w": 3.0}}})
    with pytest.raises(jhooks.HookError, match=WRITTEN), on(model, double):
        step()


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    "write",
    [
        lambda m, w: nnx.update(m, {"w": w}),
        lambda m, w: nnx.update(m, {"w": nnx.Param(w)}),
        lambda m, w: m.w.set_raw_value(w),
        lambda m, w: m.w.copy_from(nnx.Param(w)),
        lambda m, w: setattr(m, "w", nnx.Param(w)),
    ],
)
def test_nnx_refuses_to_store_it(write, transform):
    model = Nnx(writing(write))
    with pytest.raises(jhooks.HookError, match=WRITTEN), on(model, double):
        transform(lambda model: model(1.0))(model)
    assert model.a.w[...] == 3
    assert model.a.w.get_metadata() == nnx.Param(0.0).get_metadata()


def test_an_update_from_the_models_own_state_is_refused():
    model = Nnx(writing(lambda m, w: nnx.update(m, jax.tree.map(jnp.negative, nnx.state(m)))))
    with pytest.raises(jhooks.HookError, match="writes to the parameter 'a.w' after reading"):
        with on(model, double):
            model(1.0)
    assert model.a.w[...] == 3


@pytest.mark.parametrize("name", ["jit", "remat"])
def test_a_transform_may_write_back_a_parameter_that_its_caller_has_read(library, name):
    lift = getattr(nn if library == "linen" else nnx, name)
    spec = Spec(lambda m, x: m.p("w") * lift(lambda m, x: m.p("w") * x)(m, x), w=3.0)
    net = Net(library, spec)
    with on(net.model, double):
        if library == "linen":
            out, variables = net.model.apply({"params": net.params}, 1.0, mutable=True)
            stored = variables["params"]["w"]
        else:
            out, stored = nnx.jit(lambda model: model(1.0))(net.model), net.model.w[...]
    assert (out, stored) == (36, 3)


@pytest.mark.parametrize("fails", [False, True])
def test_copies_keep_no_label(fails):
    def call(module, holder):
        module.copy = module.w.copy()
        holder.copy = module.w.copy()
        return module.p("w") / (None if fails else 1)

    model, holder = Nnx(Spec(call, w=3.0)), Nnx(scale())
    with on(model, double, at="w"):
        if fails:
            with pytest.raises(TypeError):
                model(holder)
        else:
            assert model(holder) == 6
        assert (model.copy[...], holder.copy[...]) == (3, 3)
    for copy in (model.copy, holder.copy):
        assert copy.get_metadata() == nnx.Param(0.0).get_metadata()


@BY_INSTANCE_AND_CLASS
@pytest.mark.parametrize("wrt_params", [False, True])
@pytest.mark.parametrize(
    ("at", "read"),
    [("a", lambda m: m.p("w")), ("", lambda m: m.a.p("w")), ("", lambda m: m.a(1.0))],
    ids=["own", "child's", "by a call"],
)
def test_a_backward_hook_reads_what_the_forward_pass_read(library, by, wrt_params, at, read):
    net = Net(library, chain(a=scale(3.0)))
    if wrt_params:
        step = warm(lambda p, x: jax.grad(net.forward, (0, 1))(p, x)[1], net.params, 1.0)
    else:
        step = warm(jax.grad(net), 1.0)
    hook = lambda module, grad_input, grad_output: (100 * read(module) * grad_output[0],)  # noqa: E731
    with on(by(net.model), double), net.on("full_backward", hook, at=at):
        assert step() == 600


@pytest.mark.parametrize("inner", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_backward_hook_still_gets_the_users_own_nnx_module(inner):
    model = Nnx(Spec(lambda m, x: inner(lambda x: m.a(x))(x), a=scale(3.0)))

    def hook(module, grad_input, grad_output):
        assert module is model
        return (100 * module.a.w[...] * grad_output[0],)

    with on(model, double), jhooks.register_full_backward_hook(model, hook):
        assert jax.jit(jax.grad(lambda x: model(x)))(1.0) == 600
    assert model.a.w.get_metadata() == nnx.Param(0.0).get_metadata()


@pytest.mark.parametrize("others", [[], [jnp.negative]])
def test_a_backward_hook_tells_apart_two_parameters_that_hold_one_array(library, others):
    net, three = Net(library, chain(a=scale(), b=scale())), jnp.float32(3)
    net.params = {"a": {"w": three}, "b": {"w": three}}
    forward = net
    if library == "nnx":
        nnx.update(net.model, net.params)
        forward = net.model
    on(net.model, double, at="a")
    for other in others:
        on(net.model, other, at="b")
    net.on("full_backward", lambda m, gi, go: ((100 * m.a.p("w") + m.b.p("w")) * go[0],))
    assert jax.jit(jax.grad(lambda x: forward(x)))(1.0) == (597 if others else 603)


def test_a_backward_hook_reads_a_boxed_weight():
    model = nn.Dense(
        1, use_bias=False, kernel_init=nn.with_partitioning(jax.nn.initializers.ones, (None, None))
    )
    step = warm(
        jax.grad(lambda v, x: model.apply(v, x).sum(), 1),
        model.init(jax.random.key(0), jnp.ones(1)),
        jnp.ones(1),
    )
    on(model, double)
    read = lambda m: nn.unbox(m.variables)["params"]["kernel"][0]  # noqa: E731
    with jhooks.register_full_backward_hook(model, lambda m, gi, go: (10 * read(m),)):
        assert step() == 20


def test_a_backward_hook_reads_a_weight_made_from_the_steps_own_tracers(library):
    net = Net(library, scale(3.0))

    @jax.jit
    def step(shift):
        with on(net.model, lambda w: w + shift):
            _, pullback = jax.vjp(net, 1.0)
        return pullback(1.0)[0]

    with net.on("full_backward", lambda m, grad_input, grad_output: (-m.p("w") * grad_output[0],)):
        assert step(4.0) == -7


def test_a_backward_hook_around_linens_scan_may_not_read_the_stored_stack():
    lift = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
    run = nn.scan(lambda m, x, _: (m.a(x), None), **lift)
    model = Linen(
        Spec(lambda m, x: m.s(x), s=Spec(lambda m, x: run(m, x, None)[0], a=scale()), g=5)
    )
    params = {"s": {"a": {"w": jnp.ones(2)}}, "g": jnp.float32(5)}
    step = warm(jax.grad(model.apply, 1), {"params": params}, 1.0)
    on(model, double)
    with jhooks.register_full_backward_hook(model, lambda m, gi, go: (m.g * gi[0],)):
        assert step() == 2 * 5 * 4
    reading = lambda m, gi, go: (m.variables["params"]["s"]["a"]["w"].sum(),)  # noqa: E731
    with pytest.raises(jhooks.HookError, match="'s.a.w' cannot be applied for a backward hook"):
        with jhooks.register_full_backward_hook(model, reading):
            step()


def test_linens_variables_flatten_as_a_dict_does():
    class Leaves(nn.Module):
        def __call__(self):
            return jax.tree.leaves(self.variables["params"])

    variables = {"params": {"z": {"w": 3.0}, "m": 2.0, "a": {"y": {"w": 1.0}, "x": 0.5}}}
    with on(Leaves(), lambda w: 2 * jnp.asarray(w)):
        assert plain(Leaves().apply(variables)) == [1, 2, 4, 6]


def test_a_read_before_a_compact_child_is_built_refuses_a_class_target():
    class Early(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = x @ self.variables["params"]["fc"]["kernel"]
            return nn.Dense(1, use_bias=False, name="fc")(x)

    forward = warm(Early().apply, {"params": {"fc": {"kernel": jnp.ones((1, 1))}}}, jnp.ones(1))
    with on(Early(), double, at="fc"):
        assert forward() == 4
    with pytest.raises(jhooks.HookError, match="'fc.kernel' missed a read by a parent"):
        with on(nn.Dense, double):
            forward()


def test_a_variable_subclass_keeps_its_own_shape():
    class Row(nnx.Param):
        def get_value(self, **options):
            return super().get_value(**options)[None]

    model, calls = Nnx(Spec(lambda m: m.row.shape)), []
    model.row = Row(jnp.ones(3))
    with on(model, calls.append):
        assert (model(), model.row.shape, calls) == ((1, 3), (1, 3), [])
        model.spec = Spec(lambda m: m.p("row"))
        model()


@BY_INSTANCE_AND_CLASS
def test_a_hijax_parameter_is_refused_only_if_it_is_selected(by):
    model = Nnx(chain(a=scale(), b=scale()))
    model.a.w = nnx.Param(jnp.float32(3), hijax=True)
    with on(by(model), double, at="b.w"):
        assert model(1.0) == 18
    with pytest.raises(jhooks.HookError, match="'a.w' cannot see the reads"), on(by(model), double):
        model(1.0)


class Quantised(struct.PyTreeNode, nn.meta.AxisMetadata):
    step: jax.Array
    value: jax.Array

    def unbox(self):
        return self.step * self.value

    def replace_boxed(self, value):
        return self.replace(value=value / self.step)

    def add_axis(self, index, params):
        return self

    remove_axis = add_axis


def quantised(step, value):
    box = Quantised(jnp.float32(step), jnp.full((1, 1), value, jnp.float32))
    return {"params": {"kernel": box, "bias": jnp.ones(1)}}


def test_a_box_of_several_arrays_is_refused_only_if_it_is_selected():
    forward = warm(nn.Dense(1).apply, quantised(2, 3), jnp.ones(1))
    with on(nn.Dense, double, at="bias"):
        assert forward() == 8
    with pytest.raises(jhooks.HookError, match="from several arrays"), on(nn.Dense, double):
        forward()


def test_a_box_of_several_arrays_is_saved_whole():
    model = nn.Dense(1)
    state = jhooks.state_dict(model, variables=quantised(2, 3))
    assert plain(state) == {"bias": [1], "kernel": [[3]], "kernel.step": 2}
    for given in (state, quantised(2, 3)["params"]):
        loaded = jhooks.load_state_dict(model, given, variables=quantised(5, 7)).variables
        assert model.apply(loaded, jnp.ones(1)) == 7


def test_a_state_that_has_only_the_value_of_such_a_box_loads_with_a_warning():
    model, old = nn.Dense(1), {"bias": jnp.ones(1), "kernel": jnp.full((1, 1), 3.0)}
    with pytest.warns(jhooks.HookWarning, match="has no 'kernel.step'"):
        loaded = jhooks.load_state_dict(model, old, variables=quantised(5, 7)).variables
    assert model.apply(loaded, jnp.ones(1)) == 16
    with pytest.raises(jhooks.HookError, match="Missing key.*'kernel', 'kernel.step'"):
        jhooks.load_state_dict(model, {"bias": jnp.ones(1)}, variables=quantised(5, 7))


@pytest.mark.parametrize("at", ["a.w", "a"])
def test_a_plain_path_reaches_the_other_place_of_a_tied_parameter(at):
    model = Nnx(chain(a=scale(), b=scale()))
    model.b.w = model.a.w
    with on(model, double, at=at):
        assert (model.b(1.0), jax.jit(lambda model: model(1.0))(model)) == (6, 36)

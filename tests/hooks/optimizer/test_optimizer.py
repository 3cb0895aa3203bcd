import importlib

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jhooks
from jhooks import HookError, hooked_optimizer
from tests.models import Training, X, numbers
from tests.nets import Log, close, plain, warm

GRADS = {"w": jnp.float32(1)}


def scaled(factor):
    return lambda tree, *_: jax.tree.map(lambda x: factor * x, tree)


def train(library, tx, register=list):
    """Two steps, of which the second follows `register`. Returns the model's arrays after each."""
    run = Training(library, tx)
    step = (jax.jit if library == "linen" else nnx.jit)(run.step, static_argnums=2)
    states = []
    for prepare in (list, register):
        prepare()
        run.state, _ = step(run.state, X, 2)
        saved = {"variables": {"params": run.state.params}} if library == "linen" else {}
        states.append(jhooks.state_dict(run.state[0] if not saved else run.model, **saved))
    return states


@pytest.mark.all_cases
def test_hooks_reach_a_warm_training_step(library):
    tx = hooked_optimizer(optax.sgd(0.1))

    def register():
        jhooks.register_param_grad_hook(tx, jnp.zeros_like, at=["fc", "*.scale"])
        jhooks.register_step_pre_hook(tx, scaled(2))
        jhooks.register_step_post_hook(tx, scaled(5))

    (first, second), (_, hooked) = train(library, optax.sgd(0.1)), train(library, tx, register)
    for key, factor in {"fc.kernel": 0, "norm.scale": 0, "norm.bias": 10, "out.kernel": 10}.items():
        assert not jnp.allclose(first[key], second[key])
        close(hooked[key], first[key] + factor * (second[key] - first[key]))


def test_without_hooks_the_state_and_program_are_the_transformations_own(library):
    tx = optax.adam(0.1)
    runs = Training(library, tx), Training(library, hooked_optimizer(tx))
    close(*(numbers(run.state) for run in runs))
    state = tx.init(GRADS)
    programs = [str(jax.make_jaxpr(t.update)(GRADS, state)) for t in (tx, hooked_optimizer(tx))]
    assert programs[0] == programs[1]


def test_the_order_is_pytorchs(torch):
    ours, theirs = Log(), []
    tx, optimizer = hooked_optimizer(optax.sgd(1.0)), torch.optim.SGD([torch.zeros(1)])
    step = warm(tx.update, GRADS, tx.init(GRADS))
    torch_globals = importlib.import_module("torch.optim.optimizer")
    handles = []
    for i in range(2):
        for when in ("post", "pre"):
            name, local, shared = f"register_step_{when}_hook", (when, i), (when, i, "global")
            getattr(jhooks, name)(tx, ours.hook(local), host=True)
            getattr(optimizer, name)(lambda *_, label=local: theirs.append(label))
            name = f"register_optimizer_step_{when}_hook"
            getattr(jhooks, name)(ours.hook(shared), host=True)
            handles.append(getattr(torch_globals, name)(lambda *_, s=shared: theirs.append(s)))
    step(), optimizer.step()
    for handle in handles:
        handle.remove()
    assert ours.read() == theirs
    assert len(theirs) == 8


def test_what_each_hook_is_given():
    tx, log = hooked_optimizer(optax.chain(optax.trace(0.5), optax.scale(-2))), Log()
    step = warm(tx.update, GRADS, tx.init(GRADS), {"w": 7.0})
    record = lambda first, state, params: log.append(plain((first, state[0].trace, params)))  # noqa: E731
    jhooks.register_step_pre_hook(tx, record, host=True)
    jhooks.register_step_post_hook(tx, record, host=True)
    jhooks.register_param_grad_hook(tx, lambda g: 3 * g)
    step()
    assert log.read() == [({"w": 3}, {"w": 0}, {"w": 7}), ({"w": -6}, {"w": 3}, {"w": 7})]


def test_only_the_hooked_link_of_a_chain_is_affected():
    first, second = hooked_optimizer(optax.scale(2)), hooked_optimizer(optax.scale(3))
    tx = optax.chain(first, optax.clip(10), second)
    step = warm(tx.update, GRADS, tx.init(GRADS))
    jhooks.register_step_post_hook(first, scaled(100))
    assert step()[0] == {"w": 30}


@pytest.mark.parametrize(("where", "want"), [("inside", -4), ("outside", -5)])
def test_multi_steps(where, want):
    if where == "inside":  # The hook sees the mean of the gradients.
        hooked = hooked_optimizer(optax.sgd(1.0))
        tx = optax.MultiSteps(hooked, 2)
    else:
        tx = hooked = hooked_optimizer(optax.MultiSteps(optax.sgd(1.0), 2))
    update, state = jax.jit(tx.update), tx.init(GRADS)
    update(GRADS, state)
    jhooks.register_param_grad_hook(hooked, jnp.square)
    for g in (1, 3):
        updates, state = update({"w": jnp.float32(g)}, state)
    assert updates == {"w": want}


def test_extra_arguments_pass_through():
    def update(updates, state, params=None, *, value):
        return scaled(value)(updates), state

    takes_value = optax.GradientTransformationExtraArgs(lambda _: (), update)
    ignores_it = optax.GradientTransformation(lambda _: (), lambda u, s, params=None: (u, s))
    for inner, want in ((takes_value, 10), (ignores_it, 2)):
        tx = hooked_optimizer(inner)
        step = warm(lambda value, tx=tx: tx.update(GRADS, (), value=value), 5.0)
        jhooks.register_step_pre_hook(tx, scaled(2))
        assert step()[0] == {"w": want}


def test_mistakes():
    tx = hooked_optimizer(optax.sgd(1.0))
    step = warm(tx.update, {"params": GRADS}, tx.init(GRADS))
    with pytest.raises(HookError, match="Optax transformation"):
        hooked_optimizer(optax.sgd)
    with pytest.raises(HookError, match="hooked_optimizer.*Wrap it first"):
        jhooks.register_step_pre_hook(optax.sgd(1.0), scaled(2))
    with jhooks.register_step_pre_hook(tx, lambda *args: args):
        with pytest.raises(HookError, match="structure of `grads`"):
            step()
    with jhooks.register_step_post_hook(tx, scaled(jnp.ones(2))):
        with pytest.raises(HookError, match="on 'w' changed the size"):
            step()
    with jhooks.register_step_pre_hook(tx, lambda g, *_: jax.tree.map(jnp.bfloat16, g)):
        with pytest.raises(HookError, match="on 'w' changed the type"):
            step()
    with jhooks.register_param_grad_hook(tx, jnp.negative, at="v"):
        with pytest.warns(jhooks.HookWarning, match="closest paths are 'w'"):
            step()

"""The 37 portable behaviours of PyTorch 2.13's test_module_hooks.py, and where each is tested.

The other five of its 42 tests concern old pickles, in-place writes and autograd nodes.
"""

import importlib
import pickle
import weakref

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx
from nets import Log, Net, Spec, chain, close, dense, scale, warm

import jhooks

BEHAVIOURS = {
    "forward_hooks.hooks_run_globals_first_then_prepended_newest_first_then_oldest_first": [
        "forward_hooks"
    ],
    "forward_hooks.every_kind_has_the_same_order": [
        "forward_pre_hooks",
        "global_and_local_hooks_order",
    ],
    "forward_hooks.keyword_arguments_can_be_replaced_edited_in_place_and_read": [
        "kwarg_hooks",
        "remove_kwarg_hooks",
    ],
    "forward_hooks.global_hooks_can_edit_and_take_keywords": [
        "module_global_forward_preforward_hook_writeable"
    ],
    "forward_hooks.tutorial_forward_scripts": ["hook_forward_preforward_writable"],
    "forward_hooks.always_call_hooks_run_once_on_an_error": ["always_called_forward_hooks"],
    "forward_hooks.a_hook_removed_in_its_phase_still_runs_and_one_added_waits": [
        "module_forward_preforward_hook_removable",
        "module_forward_forward_hook_removable",
    ],
    "backward_hooks.tutorial_shapes_of_two_linear_layers": ["hook_backward_size"],
    "backward_hooks.hooks_chain": ["backward_hooks_interaction"],
    "backward_hooks.only_the_last_argument_need_be_differentiated": ["hook_last_arg_requires_grad"],
    "backward_hooks.a_first_layer_fires_with_none_and_its_pre_hook_reaches_the_weights": [
        "full_backward_pre_hooks"
    ],
    "backward_hooks.a_first_layer_may_return_none_but_not_a_gradient": ["hook_no_requires_grad"],
    "backward_hooks.unused_and_constant_inputs_get_zeros_and_other_leaves_none": [
        "hook_extra_input"
    ],
    "backward_hooks.the_reach_of_a_replaced_gradient": [
        "hook_backward_writeable",
        "module_backward_global_hook_writeable",
    ],
    "backward_hooks.pytrees_have_gradients_of_the_same_structure": [
        "bw_hook_warning_for_non_tensor_or_tuple"
    ],
    "layers.batch_norm_and_dropout_match_pytorch": ["hook_cpp"],
    "mistakes.a_wrong_gradient": ["hook_invalid_outputs", "module_global_hook_invalid_outputs"],
    "state_dict.a_load_pre_hook_opens_an_old_checkpoint": ["load_state_dict_module_pre_hook"],
    "state_dict.the_hooks_are_told_what_pytorchs_are": ["load_state_dict_pre_hook"],
    "state_dict.a_load_post_hook_sees_the_new_values_and_can_forgive_keys": [
        "load_state_dict_post_hook"
    ],
    "state_dict.save_hooks_can_add_and_drop_keys_and_may_be_bound_methods": [
        "register_state_dict_pre_hook",
        "register_state_dict_post_hook",
    ],
    "construction.each_registration_is_seen_once": [
        "hook_buffer_registration",
        "hook_parameter_registration",
        "hook_submodule_registration",
    ],
    "conformance.all_kinds_fire_when_only_parameters_are_differentiated": [
        "full_backward_hooks",
        "mixed_hooks",
    ],
    "conformance.hooks_are_counted_as_they_come_and_go": ["hooks", "module_global_hooks"],
    "conformance.a_state_hook_may_precede_the_variables": [
        "register_state_dict_pre_hook_lazy_module"
    ],
    "conformance.a_state_hook_does_not_hold_its_module": ["no_extra_ref_to_module"],
    "conformance.a_hooked_model_can_be_pickled": ["pickled_hook"],
}


def test_each_behaviour_has_its_test():
    assert len({name for names in BEHAVIOURS.values() for name in names}) == 37
    for test in BEHAVIOURS:
        module, name = test.split(".")
        assert callable(getattr(importlib.import_module(f"test_{module}"), f"test_{name}"))


def test_all_kinds_fire_when_only_parameters_are_differentiated(library):
    net, log = Net(library, chain(a=dense(0), b=dense(1))), Log()
    step = warm(jax.grad(lambda p: net.forward(p, jnp.ones(3)).sum()), net.params)
    want, kinds = step(), ["forward_pre", "forward", "full_backward_pre", "full_backward"]
    for kind in reversed(kinds):
        net.on(kind, log.hook(kind), host=True)
    for _ in range(2):
        close(step(), want)
        assert log.read() == kinds


@pytest.mark.parametrize("is_global", [False, True])
def test_hooks_are_counted_as_they_come_and_go(library, is_global):
    net, log = Net(library, scale()), Log()

    def on(kind, label):
        if is_global:
            return getattr(jhooks, f"register_module_{kind}_hook")(log.hook(label), host=True)
        return net.on(kind, log.hook(label), host=True)

    first = on("forward", "f")
    net.jitted(net.params, 1.0), net.jitted(net.params, 1.0)
    on("forward", "g"), on("full_backward", "b")
    _, pullback = jax.vjp(net.jitted, net.params, 1.0)
    pullback(1.0), pullback(1.0)
    first.remove()
    net.jitted(net.params, 1.0)
    assert "".join(log.read()) == "ff" + "fg" + "bb" + "g"


def test_a_state_hook_may_precede_the_variables():
    model, log = nn.Dense(2), Log()
    jhooks.register_state_dict_pre_hook(model, log.hook("saving"))
    variables = model.init(jax.random.key(0), jnp.ones(3))
    assert list(jhooks.state_dict(model, variables=variables)) == ["bias", "kernel"]
    assert log == ["saving"]


def test_a_state_hook_does_not_hold_its_module(library):
    net, freed = Net(library, Spec(None, w=1.0)), []
    net.on("load_state_dict_pre", lambda *_: None)
    finalizer = weakref.finalize(net.model, freed.append, True)
    del net.model
    assert (freed, finalizer.alive) == ([True], False)


class LinenEmpty(nn.Module):
    pass


class NnxEmpty(nnx.Module):
    pass


def test_a_hooked_model_can_be_pickled(library):
    model, log = LinenEmpty() if library == "linen" else NnxEmpty(), Log()
    saved = {"variables": {}} if library == "linen" else {}
    jhooks.register_load_state_dict_pre_hook(type(model), log.hook("class"))
    jhooks.register_load_state_dict_pre_hook(model, log.hook("instance"))
    jhooks.load_state_dict(pickle.loads(pickle.dumps(model)), {}, **saved)
    assert log == (["class", "instance"] if library == "linen" else ["class"])

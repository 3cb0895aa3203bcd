"""PyTorch's hooks for unedited Flax models, Linen and NNX, under jit and every other transform."""

from jhooks._api.capture import capture
from jhooks._api.captured import Captured
from jhooks._api.global_hooks import (
    register_module_backward_hook,
    register_module_buffer_registration_hook,
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_full_backward_hook,
    register_module_full_backward_pre_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from jhooks._api.module_hooks import (
    register_backward_hook,
    register_forward_hook,
    register_forward_pre_hook,
    register_full_backward_hook,
    register_full_backward_pre_hook,
)
from jhooks._api.optimizer import (
    hooked_optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
    register_param_grad_hook,
    register_step_post_hook,
    register_step_pre_hook,
)
from jhooks._api.state_dict import load_state_dict, state_dict
from jhooks._api.state_hooks import (
    register_load_state_dict_post_hook,
    register_load_state_dict_pre_hook,
    register_state_dict_post_hook,
    register_state_dict_pre_hook,
)
from jhooks._api.tensor_hooks import (
    hook_grad,
    point,
    register_hook,
    register_multi_grad_hook,
    retain_grad,
)
from jhooks._core.handle import RemovableHandle, list_hooks, remove_all_hooks
from jhooks._core.invoke import current_path
from jhooks._flax.targets import named_modules
from jhooks._jax.callbacks import flush
from jhooks._jax.errors import HookError, HookWarning
from jhooks._tools.nonfinite import find_nonfinite
from jhooks._tools.scan_index import scan_index, with_scan_index
from jhooks._tools.stats import stats
from jhooks._tools.sweep import sweep

__all__ = [
    "Captured",
    "HookError",
    "HookWarning",
    "RemovableHandle",
    "capture",
    "current_path",
    "find_nonfinite",
    "flush",
    "hook_grad",
    "hooked_optimizer",
    "list_hooks",
    "load_state_dict",
    "named_modules",
    "point",
    "register_backward_hook",
    "register_forward_hook",
    "register_forward_pre_hook",
    "register_full_backward_hook",
    "register_full_backward_pre_hook",
    "register_hook",
    "register_load_state_dict_post_hook",
    "register_load_state_dict_pre_hook",
    "register_module_backward_hook",
    "register_module_buffer_registration_hook",
    "register_module_forward_hook",
    "register_module_forward_pre_hook",
    "register_module_full_backward_hook",
    "register_module_full_backward_pre_hook",
    "register_module_module_registration_hook",
    "register_module_parameter_registration_hook",
    "register_multi_grad_hook",
    "register_optimizer_step_post_hook",
    "register_optimizer_step_pre_hook",
    "register_param_grad_hook",
    "register_state_dict_post_hook",
    "register_state_dict_pre_hook",
    "register_step_post_hook",
    "register_step_pre_hook",
    "remove_all_hooks",
    "retain_grad",
    "scan_index",
    "state_dict",
    "stats",
    "sweep",
    "with_scan_index",
]

"""PyTorch's hooks for unedited Flax models, Linen and NNX, under jit and every other transform."""

from jhooks._api.removal import remove_all_hooks as remove_all_hooks
from jhooks._core.api.function_selectors import calls as calls
from jhooks._core.api.global_hooks import (
    register_module_backward_hook as register_module_backward_hook,
    register_module_forward_hook as register_module_forward_hook,
    register_module_forward_pre_hook as register_module_forward_pre_hook,
    register_module_full_backward_hook as register_module_full_backward_hook,
    register_module_full_backward_pre_hook as register_module_full_backward_pre_hook,
)
from jhooks._core.api.module_hooks import (
    register_backward_hook as register_backward_hook,
    register_forward_hook as register_forward_hook,
    register_forward_pre_hook as register_forward_pre_hook,
    register_full_backward_hook as register_full_backward_hook,
    register_full_backward_pre_hook as register_full_backward_pre_hook,
)
from jhooks._core.api.named_modules import named_modules as named_modules
from jhooks._core.api.tensor_hooks import (
    hook_grad as hook_grad,
    point as point,
    register_hook as register_hook,
    register_multi_grad_hook as register_multi_grad_hook,
    register_value_hook as register_value_hook,
    retain_grad as retain_grad,
)
from jhooks._core.registration.handle import (
    RemovableHandle as RemovableHandle,
    list_hooks as list_hooks,
)
from jhooks._core.sites.stack import current_path as current_path

# These three have no public name. Importing one joins it to the kernel.
from jhooks._hooks import lint as _lint, reuse as _reuse, state as _state
from jhooks._hooks.construction import (
    register_module_buffer_registration_hook as register_module_buffer_registration_hook,
    register_module_module_registration_hook as register_module_module_registration_hook,
    register_module_parameter_registration_hook as register_module_parameter_registration_hook,
)
from jhooks._hooks.indices import (
    loop_index as loop_index,
    scan_index as scan_index,
    site_key as site_key,
)
from jhooks._hooks.optimizer import (
    hooked_optimizer as hooked_optimizer,
    register_optimizer_step_post_hook as register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook as register_optimizer_step_pre_hook,
    register_param_grad_hook as register_param_grad_hook,
    register_step_post_hook as register_step_post_hook,
    register_step_pre_hook as register_step_pre_hook,
)
from jhooks._hooks.parameters import register_parametrization as register_parametrization
from jhooks._hooks.saved import register_saved_tensors_hooks as register_saved_tensors_hooks
from jhooks._hooks.state_dict import (
    load_state_dict as load_state_dict,
    register_load_state_dict_post_hook as register_load_state_dict_post_hook,
    register_load_state_dict_pre_hook as register_load_state_dict_pre_hook,
    register_state_dict_post_hook as register_state_dict_post_hook,
    register_state_dict_pre_hook as register_state_dict_pre_hook,
    state_dict as state_dict,
)
from jhooks._hooks.wrappers import (
    register_forward_wrapper as register_forward_wrapper,
    remat as remat,
)
from jhooks._jax.effects.callbacks import flush as flush
from jhooks._jax.errors import HookError as HookError, HookWarning as HookWarning
from jhooks._tools.capture import Captured as Captured, capture as capture
from jhooks._tools.eager import eager as eager
from jhooks._tools.nonfinite import (
    detect_anomaly as detect_anomaly,
    find_nonfinite as find_nonfinite,
)
from jhooks._tools.profile import profile as profile
from jhooks._tools.reducers import Histogram as Histogram, histogram as histogram, stats as stats
from jhooks._tools.summary import summary as summary
from jhooks._tools.sweep import sweep as sweep
from jhooks._tools.watch import Watch as Watch, watch as watch

__all__ = [name for name in dir() if not name.startswith("_")]

"""Hooks on each parameter's gradient, and before and after an optimizer's step.

An Optax transformation is a pair of pure functions, with nothing to intercept. So the user wraps
it once, and the wrapper's `update` makes the sites.

Words:
    step: One call of `update`.
    hooked optimizer: What `hooked_optimizer` returns, and the target of these hooks.
"""

from jhooks._hooks.optimizer.api import (
    hooked_optimizer as hooked_optimizer,
    register_optimizer_step_post_hook as register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook as register_optimizer_step_pre_hook,
    register_param_grad_hook as register_param_grad_hook,
    register_step_post_hook as register_step_post_hook,
    register_step_pre_hook as register_step_pre_hook,
)

"""Hooks that see, and may replace, each parameter, buffer and submodule as a module gets it.

No interceptor sees those moments, so each library patches them itself, in its `construction.py`.

Words:
    member: A parameter, another variable (a *buffer*, as in PyTorch) or a submodule.
"""

from jhooks._hooks.construction.api import (
    register_module_buffer_registration_hook as register_module_buffer_registration_hook,
    register_module_module_registration_hook as register_module_module_registration_hook,
    register_module_parameter_registration_hook as register_module_parameter_registration_hook,
)

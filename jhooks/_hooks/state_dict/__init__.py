"""Saves and loads a model's arrays as PyTorch's flat dict, with hooks on each module's turn.

Each library gives its variables as the same kind of tree, so the keys are alike in Linen and NNX.

Words:
    node: One module in that tree.
    slot: One array, which can be read and replaced. A tied array has one slot and several keys.
    key: The module's path and the variable's name, joined by dots.
"""

from jhooks._hooks.state_dict.api import (
    load_state_dict as load_state_dict,
    register_load_state_dict_post_hook as register_load_state_dict_post_hook,
    register_load_state_dict_pre_hook as register_load_state_dict_pre_hook,
    register_state_dict_post_hook as register_state_dict_post_hook,
    register_state_dict_pre_hook as register_state_dict_pre_hook,
    state_dict as state_dict,
)

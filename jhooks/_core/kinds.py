"""The kinds of hook. A new kind of site names its hooks here, and changes nothing else in core."""

import enum


class Kind(enum.Enum):
    """Each has its name in messages, and then the arguments that it is called with."""

    FORWARD_PRE = "forward pre-hook", "module", "args"
    FORWARD = "forward hook", "module", "args", "output"
    WRAPPER = "forward wrapper", "module", "forward", "args", "kwargs"
    REMAT = ("remat",)  # Its function gives the policy.
    PARAMETRIZATION = "parametrization", "value"
    BACKWARD_PRE = "backward pre-hook", "module", "grad_output"
    BACKWARD = "backward hook", "module", "grad_input", "grad_output"
    CAPTURE = "capture", "match", "site"
    ANOMALY = "anomaly detection", "match", "site"  # Like a capture, it gives a `Recorder`.
    VALUE = "value hook", "value"
    TENSOR = "tensor hook", "grad"
    RETAIN = "retain_grad", "grad"
    MULTI_GRAD = "multi-grad hook", "grads"
    SAVE_PRE = "state-dict pre-hook", "module", "prefix", "keep_vars"
    SAVE_POST = "state-dict post-hook", "module", "state_dict", "prefix", "local_metadata"
    LOAD_PRE = (
        *("load pre-hook", "module", "state_dict", "prefix", "local_metadata", "strict"),
        *("missing_keys", "unexpected_keys", "error_msgs"),
    )
    LOAD_POST = "load post-hook", "module", "incompatible_keys"
    PARAMETER = "parameter registration hook", "module", "name", "param"
    BUFFER = "buffer registration hook", "module", "name", "buffer"
    SUBMODULE = "module registration hook", "module", "name", "submodule"
    PARAM_GRAD = "parameter gradient hook", "grad"
    STEP_PRE = "step pre-hook", "grads", "state", "params"
    STEP_POST = "step post-hook", "updates", "state", "params"

    def __init__(self, title: str, *parameters: str) -> None:
        self.title = title
        self.parameters = parameters

    __hash__ = object.__hash__  # Enum's own runs in Python, and kinds key every lookup.

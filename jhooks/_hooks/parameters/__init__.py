"""Parametrizations: the model computes with a function of a parameter, which itself stays as it is.

Only a read inside a scan has one layer's value. So the stored values are never replaced, and the
hooks run where the model reads one. Each library finds those reads, in its `parameters.py`.

Words:
    read: The site at which a model takes a parameter's value.
    stored value: What the parameter holds, as against what the hooks make of it.
    use: One call of the outermost module, during which each parameter is parametrized once.
    label: In NNX, the paths that a parameter carries during a call, so that its copies know them.
"""

from jhooks._hooks.parameters.api import register_parametrization as register_parametrization

"""What a hook asks of the kernel, beyond running where it matches."""

import enum


class Need(enum.Flag):
    """A hook has those of its kind and its runner, and its own. Each costs something.

    Attributes:
        EVERY_CALL: Each call of a module gets a site, also if no hook selects that module.
        CALLS_IN_INIT: The hook also runs while a library initialises a model.
        CALL_NUMBERS: JAX may not reuse an inner trace, whose calls would not be counted again.
        OUTERMOST_CALL: `outermost.current()` tells of the outermost module's call.
        NO_TRIALS: The trial traces of every library are known as such, not only those of its own.
        SCOPES: The hook numbers calls itself, from the finished program. So it is attached to a
            call whatever its number, and to the scope around each call of a function.
        KEPT_SITES: Other hooks will be matched to its sites after the trace; see `Site.for_later`.
        BEST_EFFORT: It looks over a whole model, so what it cannot reach is no error.
        NO_REFUSALS: A parametrization that changes no value, and of which any read may be missed
            or repeated. So the model may do with its parameters all that it could without it.
        LIFTS: It puts calls under a transform, by attaching a `Lift`.
    """

    NOTHING = 0
    EVERY_CALL = enum.auto()
    CALLS_IN_INIT = enum.auto()
    CALL_NUMBERS = enum.auto()
    OUTERMOST_CALL = enum.auto()
    NO_TRIALS = enum.auto()
    SCOPES = enum.auto()
    KEPT_SITES = enum.auto()
    BEST_EFFORT = enum.auto()
    NO_REFUSALS = enum.auto()
    LIFTS = enum.auto()

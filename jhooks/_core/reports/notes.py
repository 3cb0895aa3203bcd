"""What has been noted of a hook, from which its warnings are drawn."""

import dataclasses
from collections.abc import Sequence

from jhooks._core.selectors.keys import Key
from jhooks._core.sites.site import Site


@dataclasses.dataclass
class Notes:
    """What is known of one hook.

    Attributes:
        has_matched: Whether the hook has applied to any site.
        classes: For each class of site, class of subject and method, the latest path matched.
        hits: The indices of the selector's parts that have selected something. A part that names a
            function counts as soon as a module is selected, whether or not that calls the function.
        fired: The indices of the parts for which the hook has been due to run.
        reached: The indices of the parts whose site has come, if they name one by its number.
        choices: The paths that `at` could have named, once the whole model is known.
        waiting: The indices of the parts that name a module which is there, but was not called.
        methods: For each module known so far, the methods by which it could be reached.
        callers: For the key of a function that goes by number, the methods that have called it.
        leading_into_bridges: The indices of the parts that may select something behind a bridge.
        has_met_bridge: Whether such a bridge has been called.
        asks_for_number: Whether it has asked for the number of its call. None until it has run.
        has_gone_uncounted: Whether JAX may have reused a trace with its number, as it had not.
        custom_calls_around: How many functions with a custom derivative it was registered in.
        warned: The topics of the warnings that have been given.
        enabled_at: The count of activity when the hook was enabled, or None while it is not.
        fixed_programs_at: The same for the count of calls of programs compiled ahead of time.
        switched_by: The id of the thread that last enabled or disabled it.
        had_a_chance: Whether anything ran while it was enabled.
        met_fixed_program: Whether a program that was compiled ahead of time ran then.
    """

    has_matched: bool = False
    classes: dict[tuple[type[Site], type, str], str] = dataclasses.field(default_factory=dict)
    hits: set[int] = dataclasses.field(default_factory=set)
    fired: set[int] = dataclasses.field(default_factory=set)
    reached: set[int] = dataclasses.field(default_factory=set)
    choices: Sequence[str] = ()
    waiting: set[int] = dataclasses.field(default_factory=set)
    leading_into_bridges: set[int] = dataclasses.field(default_factory=set)
    has_met_bridge: bool = False
    callers: dict[Key, set[str]] = dataclasses.field(default_factory=dict)
    methods: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    asks_for_number: bool | None = None
    has_gone_uncounted: bool = False
    custom_calls_around: int = 0
    warned: set[str] = dataclasses.field(default_factory=set)
    enabled_at: int | None = None
    fixed_programs_at: int | None = None
    switched_by: int = 0
    had_a_chance: bool = False
    met_fixed_program: bool = False

"""What a hook is, which are live, and how they run. These are the names most used above."""

from jhooks._core.call import call
from jhooks._core.diagnostics import diagnostics
from jhooks._core.dispatch import check_observer, dispatch, matching, run, run_plainly
from jhooks._core.handle import RemovableHandle
from jhooks._core.hook import Hook, State, Target, new_id
from jhooks._core.kinds import Kind
from jhooks._core.matches import Match
from jhooks._core.parts import At
from jhooks._core.selector import Selector
from jhooks._core.site import Call, Site

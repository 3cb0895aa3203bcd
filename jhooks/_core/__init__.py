"""What a hook is, which are live, and how they run. These are the names most used above."""

from jhooks._core.call import call
from jhooks._core.dispatch import check_observer, dispatch, matching, run, run_plainly
from jhooks._core.registration.handle import RemovableHandle
from jhooks._core.registration.hook import Hook, State, Target, new_id
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.matches import Match
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.selectors.parts import At
from jhooks._core.selectors.selector import Selector
from jhooks._core.sites.site import Call, Site

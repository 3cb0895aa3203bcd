"""The kernel: what a hook is, which hooks are live, where they apply and how they run.

It knows no feature. docs/internals.md defines its words and describes its extension points. These
are the names that features use most.
"""

from jhooks._core.attachments import Attachment, Recorder, Stage
from jhooks._core.dispatch import dispatch, matching
from jhooks._core.host import HostRunner
from jhooks._core.registration.handle import Handle, RemovableHandle
from jhooks._core.registration.hook import Hook, Status, Target, new_id
from jhooks._core.registration.kinds import Kind
from jhooks._core.registration.listeners import Listener, listeners
from jhooks._core.registration.matches import Match
from jhooks._core.registration.needs import Need
from jhooks._core.registration.runners import Runner
from jhooks._core.reports.diagnostics import diagnostics
from jhooks._core.running import run, run_plainly
from jhooks._core.selectors.keys import Key
from jhooks._core.selectors.parts import At
from jhooks._core.selectors.selector import Selector
from jhooks._core.sites.site import Call, Site

"""Gets activations and gradients out of compiled code, as ordinary outputs.

An internal hook emits each value as the function is traced. `carrying.py` then evaluates that
program again, with each emit turned into an output. JAX may have reused a trace for several calls,
so calls are numbered only now, from the finished program (`events.py`). Two checks make sure that
no emit is lost: `collect.find` searches every nested program, and an emit that gets to run
uncollected warns. With `grad=True` nothing is differentiated yet, so a zero is added at each site,
and becomes the input (`seeds.py`).

Other tools build on it. No cache can know which variables their functions read, so they trace at
each call, and `compiled.py` keeps that from compiling again.

Words:
    recording: The hooks and caches of one capture.
    record: The arrays of one emit, on their way out of the program.
    event: A record that has been given its key, such as `block#1`.
    filler: What stands in for the value of a call that did not run, as in a `cond`.
    seed: The placeholder for that zero.
"""

from jhooks._tools.capture.api import capture as capture
from jhooks._tools.capture.results.captured import Captured as Captured

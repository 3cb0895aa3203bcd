"""Runs hooks as plain Python on real arrays, with the model compiled between them.

1. `tracing.py` traces the function with the user's hooks hidden. An internal hook matches every
   site, where `pausing.py` binds a pause in each place that a hook could run. Those for backward
   hooks are bound by the taps' rules, so gradients reach them as they reach any hook.
2. `schedules.py` inlines the program's calls, drops the pauses that `at` does not select, and cuts
   it at the others. Pieces with equal equations share one `jax.jit`, which runs under the cache key
   of no hooks (`pieces.py`).
3. At each call, `stops.py` matches the live hooks to the sites that the trace has kept. At a site
   with hooks, `running.py` calls them through the code that calls traced ones.
4. A differentiated pause gives a ticket, and its derivative is a stop that presents it. The hook
   has run under a trace that evaluates each operation, and notes it by the identity of its arrays
   (`tape.py`). If it made an edit, those operations are run again under `jax.vjp` (`edits.py`).
   Running the hook itself under `jax.vjp` would give it tracers, which it could neither keep nor
   hand to NumPy.

Words:
    pause: An operation at which the program may be cut.
    piece: What lies between two cuts, compiled.
    schedule: The pieces, pauses and loops of a program, in order.
    stop: One visit to a pause.
    edit: A change that a hook has made to a value at a stop.
    ticket: The number of a stop, by which its derivative finds its edit.
    tape: The notes of what a hook has computed.
"""

from jhooks._tools.eager.api import eager as eager

"""Gets a few numbers of each training step to the host, from a loop that is not edited.

`watch` and the NaN finders are built on this. It needs no callback, so the host goes on queueing
steps, and a step can go into JAX's persistent cache.

1. A site emits its arrays with a gauge (`gauges.py`). Beside it stands a mark on the parameters of
   its module, and of its model (`marks.py`).
2. As a program is lowered, `layout.py` learns from the marks what each loop and vmap is over. That
   says where a step begins, and which axes keep an index.
3. `tallies.py` gives each emit a buffer, to which a step that is due adds its entry. The number of
   the step is a hidden argument of the program, and the buffers are one hidden result.
4. `counter.py` gives each call its number. Outside `jit`, a run has many programs and operations,
   which `runs.py` tells from those of the next. `worker.py` waits for the results, and hands them
   to the tool, whose errors wait in `outbox.py`.

Words:
    step: A call of a compiled program, or an iteration of a loop in it that updates the parameters.
        It is *due* if it is to be recorded.
    gauge: Says how to make an entry from the arrays of one emit, and how to merge two entries.
    meter: Says for one tool which steps are due, and takes the results. Most are counters.
    stretch: What a program does between two loops of steps. Most programs are one stretch.
    slot: One place in a program where a gauge is read, with its buffer.
    run: What Python does in one outermost call of JAX or of a module.
    part: One call of a program, or one emit outside any, in a run.
    reading: The entries of one slot in one step, on the host.
"""

"""Lets a hook remember arrays from step to step, on the device, in a step that is not edited.

1. `stateful.run` traces the hook on its state alone, and `folds.run` cuts that jaxpr up. What makes
   the new state from the old becomes one fold. The rest is ordinary operations, which JAX may
   differentiate and recompute. Outside every transform the hook is simply called.
2. Beside it, a placeholder stands on the module's parameters, for the index of the layer
   (`positions.py`). A backward hook gets that index as a residual.
3. As JAX is about to lower the program, `state_passing.py` asks which scans slice those parameters
   (`_jax/programs/loop_roles.py`). That fixes each state's shape, and its cell is made
   (`states.py`). The program is traced once more, with the states as extra arguments and results.
   In a `shard_map`, each device must make the same new state (`devices.py`).
4. At each call the executable gets the cells' arrays, and the cells get its last results. None is
   donated, so a step that fails loses nothing (`cells.py`).

A ref that the trace closes over would need no patch. But JAX refuses any ref under `vmap` of
`cond`, ties it to the devices that it was made on, and needs its shape before the scan around it
is known.

Words:
    fold: An operation that updates a state, once, and gives the state from before.
    slot: One state, with the sites that share it (`addresses.py`).
    cell: Holds one slot's state between steps.
    place: One spot in a program that uses a state, with the leading axes that the state has there.
    position: A place, and the index along those axes: which layer, or member of an ensemble.
    template: The types and the initial value of a state, without those axes.
"""

from jhooks._core.registration import runners
from jhooks._hooks.state.runner import StatefulRunner

runners.for_option["state"] = StatefulRunner

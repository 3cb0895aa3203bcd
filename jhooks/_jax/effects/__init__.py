"""Operations that must run once for each call of a module, under every transform.

`once.py` makes them. A loop hands them its index as it is bound (`loops.py`), and `splits.py` keeps
`grad` from dropping or repeating them. `emit.py` is the one that sends values out.

No Python runs in a compiled call, so a failed callback stops the loop by changing the cache key
(`host_errors.py`). JAX's tokens tell which thread ran the step (`launches.py`).

Words:
    sink: Where an emit goes: it is collected into the outputs, or sent to the host.
    axis: A loop or vmap around such an operation.
    question: A hook's request for the index of a loop.
"""

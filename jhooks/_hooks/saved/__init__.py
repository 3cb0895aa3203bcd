"""Changes how a call keeps its arrays for the backward pass: PyTorch's saved-tensor hooks.

Only a `jax.custom_vjp` decides its own residuals. One around the whole call would hide the hooks
inside it from the loops around it, and would pack a scan's residuals only once all were stacked.
So the call is traced, and its program is evaluated in parts:

1. `cutting.py` leaves the hooks' operations and the control flow as they are, and
   `evaluating.py` goes on inside that control flow.
2. Each run of operations between those becomes one `custom_vjp` (`segments.py`). Its residuals are
   those of `jax.linearize` (`linearizing.py`), less those that are cheap to make again
   (`remaking.py`). The backward pass unpacks each as late as it can (`scheduling.py`).
3. A `jax.checkpoint` stays one, and saves its inputs packed (`checkpoints.py`).

Words:
    pair: The functions `pack` and `unpack` of one registration, at one site.
    segment: Some operations in a row, with no hook and no loop among them.
    view: An array that is another one cast, reshaped, sliced, joined or moved.
"""

from jhooks._hooks.saved.api import register_saved_tensors_hooks as register_saved_tensors_hooks

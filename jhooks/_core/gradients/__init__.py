"""Runs hooks in the backward pass, by way of `jax.custom_vjp`.

`taps.py` has the identity whose backward rule runs them. Until JAX begins a reverse pass, a
primitive stands in for the `custom_vjp`: `jhooks_tap` on values, and `jhooks_tap_tangent` on their
tangents. It adds these things:

- Only the differentiated values go on to the `custom_vjp`, which would count all as differentiated
  if one is. So a hook gets None where PyTorch's would.
- The tap stays on the values, so the hook runs again in an outer `grad`. An outer `jvp` passes
  through, as a Hessian-vector product needs.
- Plain forward mode is refused with the hook's name.
- A value that a `vmap` shares is batched, so that the hook sees each example's gradient.
- A second gradient stays whole under `remat`, by way of `jhooks_tap_rejoin` in the recomputation.

Where forward mode may still follow, a `custom_vjp` would raise, so the primitive's transposition
runs the rule itself. That is so for hooks that only observe, under `linearize` and
`linear_transpose`, and for a second derivative that JAX takes through its JVP rule.

Words:
    arrival: What a backward pass brings to a tap.
    gradient step: One hook, made ready in the forward pass to run in the backward pass.
    hoisted: Said of a step that was traced in the forward pass, because it closes over tracers.
"""

"""Runs hooks in the backward pass, by way of `jax.custom_vjp`."""

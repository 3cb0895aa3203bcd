"""Mechanisms built on JAX alone. Nothing here knows about modules or hooks."""

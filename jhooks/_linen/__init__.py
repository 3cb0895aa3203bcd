"""Flax Linen as a `Library`. Nothing outside this package imports Linen."""

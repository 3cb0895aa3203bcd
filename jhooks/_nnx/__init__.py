"""Flax NNX as a `Library`. Nothing outside this package imports NNX."""

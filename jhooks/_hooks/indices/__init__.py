"""The feature `indices`."""

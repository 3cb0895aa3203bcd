"""The feature `state`."""

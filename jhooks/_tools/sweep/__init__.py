"""The feature `sweep`."""

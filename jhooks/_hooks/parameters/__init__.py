"""The feature `parameters`."""

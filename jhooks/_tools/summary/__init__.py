"""The feature `summary`."""

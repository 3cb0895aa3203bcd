"""The feature `reuse`."""

"""The feature `capture`."""

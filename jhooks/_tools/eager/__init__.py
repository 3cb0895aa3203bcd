"""The feature `eager`."""

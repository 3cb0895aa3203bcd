"""Tells the user of a hook that does not fire."""

"""The feature `wrappers`."""

"""The feature `lint`."""

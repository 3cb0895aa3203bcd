"""The feature `optimizer`."""

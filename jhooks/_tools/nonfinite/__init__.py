"""The feature `nonfinite`."""

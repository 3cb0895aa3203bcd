"""The `at` argument, and dotted paths."""

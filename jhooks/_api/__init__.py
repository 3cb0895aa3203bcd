"""The public functions: signatures, checks and docstrings."""

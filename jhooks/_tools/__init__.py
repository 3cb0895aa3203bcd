"""Tools built on hooks and capture."""

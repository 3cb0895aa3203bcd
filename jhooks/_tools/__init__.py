"""Tools that are built on hooks. Each folder is one feature."""

"""Reads, cuts and rewrites jaxprs."""

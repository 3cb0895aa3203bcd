"""Runs a function, and gets the values of its calls out."""

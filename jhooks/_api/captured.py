"""Pickles of format 1 name these classes here."""

from jhooks._capture.results import Captured, Values

__all__ = ["Captured", "Values"]

"""Pickles of format 1 look for these classes in this module, so it has to stay."""

from jhooks._tools.capture.results.captured import Captured, Values

__all__ = ["Captured", "Values"]

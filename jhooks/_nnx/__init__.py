"""Flax NNX as a `Library`. Nothing outside this package imports NNX.

A module knows neither its name nor its parent, and transforms copy it. So hooks are matched ahead
of time, and the result is left on each module. A hook on an object is pinned to its modules at
registration, where a wrong `at` raises at once, and unpinned at removal (`target.py`). Hooks on a
class are matched when the outermost module is called (`survey.py`). The site of a call reports both
as `pinned` (`calls.py`). A copy that has missed a pin is refused (`earlier_graphdefs.py`).

Words:
    mark: What lets a module be known in its copies. It holds its pins, and its position.
    shadow: What stands in for an object on the thread that traces it (`shadows.py`).
    survey: The walk over a model that matches the hooks on classes.
    position: Where a module lies in the model that is being called, with those matches.
"""

"""Runs one intervention at each of many sites, with one compile.

A capture finds the sites. Hooks then apply the edit at all of them, under a `where` that picks one
by the number of the run, and the runs are vmapped. The batch starts as one clean run, and grows at
the sites (`growth.py`).

Words:
    run: One evaluation of the function, with the edit at one site, in one layer, for one item.
    item: One of the values to try at each site, from `over`.
    plan: Which run has which number.
    clean run: One without any edit.
"""

from jhooks._tools.sweep.api import sweep as sweep

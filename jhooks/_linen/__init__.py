"""Flax Linen as a `Library`. Nothing outside this package imports Linen.

Linen has interceptors, and its modules know their paths. But it clones them, so a target stands for
every module of the same class with equal fields, and any name that it has (`target.py`).

Words:
    place: Where a module lies in its model, also if a transform has cut it off from its parent.
    origin: The place of the module that a lifted transform has cloned.
"""

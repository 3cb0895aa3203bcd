"""The places where hooks apply, which of them are in progress, and which call of a module each is.

A loop's body may be traced twice, tried out or unrolled, and only its first real run counts
(`counts.py`). A hook has to know its call's number while it is traced (`numbering.py`).

Words:
    root: The path of a site, or of one around it, that a hook's target accepts.
    crossing: The path of a bridge, for one hook that leads into it.
"""

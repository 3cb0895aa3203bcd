"""Warns of a traced hook that was written as if its Python ran at every step.

Such a hook keeps a tracer, changes nothing, or reads a variable that is later reassigned. JAX
reports none of these. This is only advice: it reads what a hook closes over, and no result depends
on what it finds.

Words:
    audit: A look at what one traced run of a hook has kept and done.
    stale: Said of a variable whose old value is still compiled into a program.
"""

from jhooks._core import listeners
from jhooks._hooks.lint.listener import Lint

listeners.append(Lint())

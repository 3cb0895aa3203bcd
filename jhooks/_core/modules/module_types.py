"""The types of a target, for editors and type checkers.

At run time they are `Any`, so that importing jhooks imports no module library.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from jhooks._linen.library import Module as LinenModule
    from jhooks._nnx.library import Module as NnxModule

    Module: TypeAlias = LinenModule | NnxModule
    ModuleOrClass: TypeAlias = Module | type[LinenModule] | type[NnxModule]
else:
    Module = ModuleOrClass = Any

"""The name of a site, for `at` and for every tool. Nothing else reads or writes its text.

Pickles and saved states hold that text, so it must not change.
"""

import dataclasses
import re
from typing import Self

from jhooks._core.selectors.paths import join


@dataclasses.dataclass(frozen=True)
class Key:
    """In full, `path.method()#call:function#function_call@backward_pass`.

    Attributes:
        path: That of a module, a point or a parameter.
        method: The method that is called, if the key names it.
        call: Which call of the module, or which visit to the point, is meant.
        function: The name of a function that the module calls.
        function_call: Which of the module's calls of that function is meant.
        backward_pass: For a gradient, how many have come back through the same call before.
    """

    path: str
    method: str | None = None
    call: int | None = None
    function: str | None = None
    function_call: int | None = None
    backward_pass: int = 0

    @classmethod
    def parse(cls, text: str, has_function: bool = True) -> Self:
        """Reads each sign as syntax, though a module's own name may have one too.

        Without `has_function`, a colon is part of the path.
        """
        text, backward_pass = _split_number(text, "@")
        function = None
        function_call = None
        if has_function and ":" in text:
            text, _, function = text.rpartition(":")
            function, function_call = _split_number(function, "#")
        path, call = _split_number(text, "#")
        method = None
        if found := re.fullmatch(r"(?:(.*)[./])?(\w+)\(\)", path):
            path = found[1] or ""
            method = found[2]
        return cls(path, method, call, function, function_call, backward_pass or 0)

    def __str__(self) -> str:
        text = join(self.path, f"{self.method}()") if self.method else self.path
        if self.call is not None:
            text += f"#{self.call}"
        if self.function is not None:
            text += f":{self.function}"
        if self.function_call is not None:
            text += f"#{self.function_call}"
        if self.backward_pass:
            text += f"@{self.backward_pass}"
        return text

    @property
    def unnumbered(self) -> "Key":
        """The key that selects every call of this site."""
        return Key(self.path, self.method, function=self.function)


def _split_number(text: str, sign: str) -> tuple[str, int | None]:
    rest, found, number = text.rpartition(sign)
    if found and number.isdecimal():
        return rest, int(number)
    return text, None

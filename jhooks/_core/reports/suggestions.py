"""Says what an `at` that selects nothing may have meant."""

from collections.abc import Sequence

from jhooks._core.reports.notes import Notes
from jhooks._core.selectors import paths
from jhooks._core.selectors.keys import Key
from jhooks._core.selectors.parts import Part
from jhooks._core.selectors.selector import NAME_ONLY, Selector


def explain(selector: Selector, notes: Notes, miss: Part, what: str, sites: Sequence[str]) -> str:
    """Says that `miss` matches no `what`. It suggests `sites`, or else the paths in `notes`."""
    if miss.method and miss.method in selector.listed_methods:
        what += f" with the method {miss.method!r}"
    problem = f"at={miss} matches no {what}."
    if by_method := _method_hint(notes, miss):
        return f"{problem} {by_method}"
    hint = paths.closest(paths.normalise(str(miss)), sites or _choices(notes, miss))
    return " ".join(filter(None, [problem, miss.advice, hint]))


def _choices(notes: Notes, miss: Part) -> list[str]:
    """The paths that are known, spelt as a summary would list them."""
    # If any methods are known, a module without one is a mere container.
    modules = list(notes.methods or notes.choices)
    if miss.function:
        return [str(Key(path, function=miss.name)) for path in modules]
    choices = []
    for path in modules:
        for method in notes.methods.get(path, ["__call__"]):
            choices.append(path if method == "__call__" else str(Key(path, method)))
    return choices


def _method_hint(notes: Notes, miss: Part) -> str:
    """The fix, if the part names a module that is there but is called by another method."""
    if not isinstance(miss.given, str) or miss.function or miss.method:
        return ""
    key = Key.parse(miss.given)
    modules = key.path
    wanted = key.function or ""
    as_path = Selector.parse(modules)
    for path, methods in notes.methods.items():
        named = [name for name in methods if wanted in ("", name)]
        if named and as_path.hits(path, NAME_ONLY):
            fix = f"at={modules!r}, method={named[0]!r}"
            short = str(Key(modules, named[0]))
            return f"{path!r} has the methods {methods}. To hook one, write {fix}, or at={short!r}."
    return ""

"""Explains a failed load."""

from collections.abc import Iterator, Sequence
from typing import Any

from jhooks._jax import HookError

_TORCH_NAMES = ("weight", "running_mean", "running_var")


def wrong_shape(key: str, got: tuple[int, ...], want: tuple[int, ...]) -> str:
    hint = ""
    if sorted(got) == sorted(want):
        hint = " It looks transposed: PyTorch has (out, in, ...) where Flax has (..., in, out)."
    elif got == want[1:]:
        hint = " It looks like one layer of a scanned stack: stack the layers along axis 0."
    return f"Size mismatch for {key!r}: got shape {got}, but the model has {want}.{hint}"


def _causes(missing: Sequence[str], unexpected: Sequence[str]) -> Iterator[str]:
    if any("/" in key for key in unexpected):
        yield "the keys use '/' as a separator; replace it by '.'"
    dotted = [key.replace("/", ".") for key in unexpected]
    for longer, shorter, advice in (
        (dotted, set(missing), "have the prefix {}; remove it"),
        (missing, set(dotted), "lack the prefix {}; add it"),
    ):
        prefixes = {
            key[: i + 1]
            for key in longer
            for i, character in enumerate(key)
            if character == "." and key[i + 1 :] in shorter
        }
        if 0 < len(prefixes) <= 3:
            yield "the keys " + advice.format(" or ".join(map(repr, sorted(prefixes))))
    if missing and any(key.rpartition(".")[2] in _TORCH_NAMES for key in dotted):
        yield "the keys have PyTorch's names; rename them in a load pre-hook"
    if any("rngs" in key.split(".") for key in (*missing, *dotted)):
        yield "only one side keeps RNG state, as NNX does and Linen does not; pass strict=False"


def failure(
    model: Any, missing: Sequence[str], unexpected: Sequence[str], errors: Sequence[str]
) -> HookError:
    lines = [
        f"{title} key(s): {', '.join(map(repr, keys))}."
        for title, keys in (("Missing", missing), ("Unexpected", unexpected))
        if keys
    ]
    lines += [*errors, *(f"Likely cause: {cause}." for cause in _causes(missing, unexpected))]
    heading = f"Cannot load the state dict into {type(model).__name__}; nothing was changed."
    return HookError("\n  ".join([heading, *lines]))

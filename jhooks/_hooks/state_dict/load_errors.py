"""Words the error of a failed load, and guesses its cause from the keys."""

from collections.abc import Iterable, Iterator, Sequence

from jhooks._jax import HookError

_TORCH_NAMES = ("weight", "running_mean", "running_var")
_MAX_PREFIXES = 3  # If more prefixes than this fit, they are probably chance matches.


def wrong_shape(key: str, got: tuple[int, ...], want: tuple[int, ...]) -> str:
    hint = ""
    if sorted(got) == sorted(want):
        hint = " It looks transposed: PyTorch has (out, in, ...) where Flax has (..., in, out)."
    elif got == want[1:]:
        hint = " It looks like one layer of a scanned stack: stack the layers along axis 0."
    return f"Size mismatch for {key!r}: got shape {got}, but the model has {want}.{hint}"


def failure(
    model: object, missing: Sequence[str], unexpected: Sequence[str], errors: Sequence[str]
) -> HookError:
    """One error that lists everything that went wrong in a load."""
    lines = [f"Cannot load the state dict into {type(model).__name__}; nothing was changed."]
    if missing:
        lines.append(f"Missing key(s): {', '.join(map(repr, missing))}.")
    if unexpected:
        lines.append(f"Unexpected key(s): {', '.join(map(repr, unexpected))}.")
    lines.extend(errors)
    lines.extend(f"Likely cause: {cause}." for cause in _likely_causes(missing, unexpected))
    return HookError("\n  ".join(lines))


def _likely_causes(missing: Sequence[str], unexpected: Sequence[str]) -> Iterator[str]:
    if any("/" in key for key in unexpected):
        yield "the keys use '/' as a separator; replace it by '.'"

    # A wrong separator must not hide the other causes.
    dotted = [key.replace("/", ".") for key in unexpected]
    if extra := _quoted_prefixes(longer=dotted, shorter=set(missing)):
        yield f"the keys have the prefix {extra}; remove it"
    if lacking := _quoted_prefixes(longer=missing, shorter=set(dotted)):
        yield f"the keys lack the prefix {lacking}; add it"

    last_names = (key.rpartition(".")[2] for key in dotted)
    if missing and any(name in _TORCH_NAMES for name in last_names):
        yield "the keys have PyTorch's names; rename them in a load pre-hook"

    if any("rngs" in key.split(".") for key in (*missing, *dotted)):
        yield "only one side keeps RNG state, as NNX does and Linen does not; pass strict=False"


def _quoted_prefixes(longer: Iterable[str], shorter: set[str]) -> str:
    """The prefixes that turn a `shorter` key into a `longer` one, or "" if none or many do."""
    prefixes = set()
    for key in longer:
        for i, character in enumerate(key):
            if character == "." and key[i + 1 :] in shorter:
                prefixes.add(key[: i + 1])
    if len(prefixes) > _MAX_PREFIXES:
        return ""
    return " or ".join(map(repr, sorted(prefixes)))

"""Reads the flags of one step, and says where its first NaN or Inf came from."""

import builtins
import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

import numpy as np

from jhooks._core.selectors.paths import is_under
from jhooks._tools.nonfinite.flags import Checked, FirstBad, FlagGauge
from jhooks._tools.steps.gauges import EMPTY
from jhooks._tools.steps.parts import Reading

Phase = Literal["forward", "backward"]
Source = Literal["module", "input", "between"]


@dataclasses.dataclass(frozen=True)
class NonFinite:
    """Where the first NaN or Inf appeared. `str()` says it in words.

    Attributes:
        path: The module that produced it or, if none did, the first that received it. None if
            only what the function returns or writes has it; the words then name the array.
        phase: "forward", which includes tangents, or "backward".
        index: The iteration of the innermost scan around that module, or None.
        origin: "module" if that module produced it; "input" if the model was given it;
            "between" if it arose outside the modules, in code between two or in the loss.
        type: The class of the module. It is None for a point.
        indices: The iteration of each scan and `while_loop` around it, outermost first.
        step: The number of the step. In an evaluation, it is that of the next one.
    """

    path: str | None
    phase: Phase
    index: int | None
    origin: Source
    _message: str = dataclasses.field(repr=False, compare=False)
    type: builtins.type | None = None
    indices: tuple[int, ...] = ()
    step: int = 0

    def __str__(self) -> str:
        return self._message


def what_is_bad(inf: bool) -> str:
    return "NaN or Inf" if inf else "NaN"


def _gauge(reading: Reading) -> FlagGauge:
    return cast(FlagGauge, reading.slot.gauge)


def _name(site: Checked) -> str:
    return repr(str(site.key)) if str(site.key) else "the root module"


class _Flagged(NamedTuple):
    """The first bad value of one crossing."""

    reading: Reading
    entry: FirstBad

    @property
    def gauge(self) -> FlagGauge:
        return _gauge(self.reading)

    @property
    def time(self) -> list[int]:
        """It sorts by the place of each loop in the program, and then by its iteration."""
        time = [self.reading.part]
        for loop, moment in zip(self.reading.slot.loops, self.entry.times.tolist(), strict=True):
            time += loop.start, moment
        return [*time, self.reading.slot.position, 2**31]

    @property
    def indices(self) -> tuple[int, ...]:
        return tuple(np.abs(self.entry.times).tolist())

    @property
    def scan_index(self) -> int | None:
        pairs = zip(self.reading.slot.loops, self.indices, strict=True)
        in_scans = [index for loop, index in pairs if loop.axis.kind == "scan"]
        return in_scans[-1] if in_scans else None

    @property
    def was_given_it(self) -> bool:
        return not self.gauge.is_exit or bool(self.entry.had_bad_argument)

    def passes_on(self, inner: "_Flagged") -> bool:
        """Whether this is a call around `inner` that was given a bad value too."""
        is_same_iteration = inner.indices[: len(self.indices)] == self.indices
        is_above = is_under(inner.gauge.site.key.path, self.gauge.site.key.path)
        return is_same_iteration and is_above and bool(self.entry.had_bad_argument)

    def name(self, readings: Sequence[Reading]) -> str:
        """With the number of the call, if its module has several."""
        site = self.gauge.site
        outputs = [gauge for gauge in map(_gauge, readings) if gauge.is_output]
        calls = [gauge for gauge in outputs if gauge.site.key == site.key]
        own = [i for i, gauge in enumerate(calls) if gauge.origin is self.gauge.origin]
        details = []
        if len(calls) > 1 and len(own) == 1 and site.key.function is None:
            details.append(f"call {own[0]}")
        if self.scan_index is not None:
            details.append(f"scan iteration {self.scan_index}")
        return f"{_name(site)} ({', '.join(details)})" if details else _name(site)

    @property
    def when(self) -> str:
        if self.gauge.is_tangent:
            return "in a tangent of " + self._pass
        return "in " + self._pass

    @property
    def _pass(self) -> str:
        return "the backward pass" if self.gauge.is_backward else "the forward pass"

    def finding(self, origin: Source, message: str) -> NonFinite:
        site = self.gauge.site
        return NonFinite(
            path=str(dataclasses.replace(site.key, method=None)),
            phase="backward" if self.gauge.is_backward else "forward",
            index=self.scan_index,
            origin=origin,
            _message=message[0].upper() + message[1:],
            type=site.cls,
            indices=self.indices,
            step=int(self.entry.step),
        )


def _exits_before(at: _Flagged, readings: Sequence[Reading]) -> list[Checked]:
    """The sites that values of its sort have left earlier in the program, the latest first."""
    exits = []
    for reading in readings:
        if reading is at.reading:
            break
        gauge = _gauge(reading)
        is_alike = all(
            getattr(gauge, name) == getattr(at.gauge, name)
            for name in ("is_backward", "is_tangent")
        )
        has_run = reading.words is not None and reading.words[0] != EMPTY
        if is_alike and has_run and gauge.is_exit and not gauge.site.parameter:
            exits.append(gauge.site)
    return exits[::-1]


def _is_inside(inner: Checked, outer: Checked) -> bool:
    return inner.key.path != outer.key.path and is_under(inner.key.path, outer.key.path)


def _produced(at: _Flagged, readings: Sequence[Reading]) -> NonFinite:
    site = at.gauge.site
    message = f"{at.name(readings)} produced {what_is_bad(at.gauge.inf)} {at.when}"
    last_exit = next(iter(_exits_before(at, readings)), None)
    if site.parameter:
        message += f", in the gradient of {site.parameter!r}"
    elif last_exit and _is_inside(last_exit, site):
        message += f", in its own code after {_name(last_exit)}"
    return at.finding("module", f"{message}.")


def _reached(
    flagged: Sequence[_Flagged], readings: Sequence[Reading], has_clean_input: bool
) -> NonFinite:
    earliest = at = flagged[0]
    if earliest.entry.had_bad_argument:
        around = [x for x in flagged if x.passes_on(earliest)]
        at = min(around, key=lambda x: (len(x.gauge.site.key.path), not x.gauge.site.is_outermost))
    site = at.gauge.site
    name = at.name(readings)
    message = f"{what_is_bad(at.gauge.inf)} reached {name} {at.when}."
    origin: Source = "between"
    if site.is_outermost and at.gauge.is_output and not has_clean_input:
        origin = "input"
        message += " The input already had it."
    else:
        outside = [_name(x) for x in _exits_before(at, readings) if not _is_inside(x, site)]
        start = "the loss" if at.gauge.is_backward else "the arguments"
        before = outside[0] if outside else start
        if before == _name(site):
            message += " It arose outside, after an earlier value had left that."
        else:
            message += f" It arose between {before} and {name}."
    if earliest.gauge.site.key.path != site.key.path:
        message += f" The first to return it was {earliest.name(readings)}."
        if at.gauge.inf:
            message += " If the argument is a mask of -inf, pass inf=False."
    return at.finding(origin, message)


def blame(readings: Sequence[Reading], has_clean_input: bool = False) -> NonFinite | None:
    """The finding of one step. It is None if that has none, or has had it before.

    With `has_clean_input`, what the model is given is known to have gone bad on the way to it.
    """
    flagged = [
        _Flagged(reading, reading.slot.packing.unpack(reading.words))
        for reading in readings
        if reading.words is not None and reading.words[1]
    ]
    # A NaN spreads to every later module, so only the first tells anything.
    flagged.sort(key=lambda x: x.time)
    if not flagged or not flagged[0].reading.is_new:
        return None
    if flagged[0].was_given_it:
        return _reached(flagged, readings, has_clean_input)
    return _produced(flagged[0], readings)

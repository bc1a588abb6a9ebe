"""Pass the lines of a log to the parser and the tracker, and skip those that add nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from ...common.secrets import KNOWN
from ...common.text import redact
from ..patterns import PatternTimeout, compile_pattern, time_limit
from ..prefilter import shape
from ..tracebacks import Tracebacks, may_hold_traceback
from .bars import find_bar
from .parser import read_line, read_with_pattern
from .reading import Reading
from .selection import LAST_STEPS, Selector, Stretch
from .tracker import ProgressTracker

# These match the shape of a line, which has no digits, dots, spaces or capitals.
_AFTER_A_LOSS = b"|".join(b"(?<=loss[a-z_/]{%d}...)" % length for length in range(13))
_NOT_FINITE = (
    rb"n(?:an|f(?<=inf)(?!o|er))"
    rb"(?:(?<![a-z]...)|(?<=/g...)|(?<=(?:norm|xent|cost)...)|%s)" % _AFTER_A_LOSS
)
_NOT_FINITE_ANYWHERE = rb"nan|inf(?!o)"
_FEW_LINES = 12
_T = TypeVar("_T")


class ProgressScanner:
    def __init__(
        self, pattern: str | None, secrets: Sequence[str] = KNOWN, last_steps: int = LAST_STEPS
    ) -> None:
        """`last_steps` is how many steps of each shape are read from a stretch."""
        self.pattern_too_slow = False
        self._pattern = compile_pattern(pattern) if pattern else None
        self._secrets, self._last_steps = secrets, last_steps
        self._selector, self._tracebacks = Selector(last_steps), Tracebacks()
        # Lines whose shape matches this must go to `line`, one at a time.
        self.not_finite = _NOT_FINITE_ANYWHERE if pattern else _NOT_FINITE

    def stretch(
        self,
        tracker: ProgressTracker,
        text: str,
        now: float | None,
        shapes: list[bytes] | None = None,
        distinct: set[bytes] | None = None,
    ) -> None:
        """Read whole lines that hold no error. `shapes` and their set save work, if known."""
        for reading in self.readings(tracker, text, shapes, distinct):
            tracker.note(reading, now)

    def line(
        self,
        tracker: ProgressTracker,
        line: str,
        now: float | None,
        number: int,
        is_error: Callable[[], bool],
    ) -> None:
        """Read one line. An error message that mentions its step does not count as progress."""
        for reading in self._read(tracker, line):
            if reading.bar or not is_error():
                tracker.note(reading, now, number)

    def peek(self, tracker: ProgressTracker, unfinished: str, now: float, number: int) -> None:
        """Read an unfinished line, if it is a bar's whole frame or the next of the step's lines.

        Any other line may be cut inside a number or a name, and waits until it is whole.
        """
        bar = find_bar(unfinished[:1024])
        for reading in self._read(tracker, unfinished)[:1]:
            if (bar and bar.rest is not None) or tracker.is_next(reading):
                tracker.note(reading, now, number)

    def readings(
        self,
        tracker: ProgressTracker,
        text: str,
        shapes: list[bytes] | None = None,
        distinct: set[bytes] | None = None,
        every_line: bool = False,
    ) -> Iterator[Reading]:
        """Yield the readings of the lines that matter. Each must be noted before the next."""
        if every_line and (may_hold_traceback(text) or not self._tracebacks.idle):
            lines = filter(self._is_outside_tracebacks, text.splitlines())
            text = "".join(f"{line}\n" for line in lines)
        stretch = Stretch(text, lambda line: self._read(tracker, line))
        shapes = shapes or shape(text).split(b"\n")
        # The stretch counts what follows the last line end as a line, and `shapes` may not.
        if shapes[-1] or (not shape(stretch.line(1)) and stretch.line_ends == len(shapes)):
            shapes = [*shapes, b""]
        chosen: Iterable[int] = range(len(shapes))
        if len(shapes) > _FEW_LINES and not every_line:
            distinct = distinct or set(shapes[:-1])
            chosen = self._selector.choose(stretch, shapes, distinct, tracker)
            chosen |= self._last_matches(stretch, shapes)
        for at in sorted(chosen, reverse=True):
            if any(reading.cells for reading in stretch.parsed.get(at, ())):
                del stretch.parsed[at]  # a row's header may have been noted since
            yield from stretch.read(at)

    def _is_outside_tracebacks(self, line: str) -> bool:
        placement = self._tracebacks.place(line)
        return not placement.inside or placement.new_block  # which may be glued to a bar

    def _read(self, tracker: ProgressTracker, line: str) -> list[Reading]:
        if not line:
            return []
        line = redact(line, self._secrets)
        readings = read_line(line, tracker.columns)
        if not (pattern := self._pattern):
            return readings
        own = self._limited(lambda: read_with_pattern(pattern, line))
        if self.pattern_too_slow:
            return readings
        if not own:
            return list(map(_as_activity, readings))
        for reading in readings:
            own.metrics = {**reading.metrics, **own.metrics}
            own.bar = own.bar or reading.bar
        own.by_pattern = True
        return [own]

    def _last_matches(self, stretch: Stretch, shapes: list[bytes]) -> set[int]:
        """Return the last lines that the user's pattern matches, since it may depend on digits."""
        if not (pattern := self._pattern):
            return set()
        places = range(len(shapes))
        matches = (at for at in places if read_with_pattern(pattern, stretch.line(at)))
        return self._limited(lambda: set(islice(matches, 2 * self._last_steps))) or set()

    def _limited(self, work: Callable[[], _T]) -> _T | None:
        if not self.pattern_too_slow:
            try:
                with time_limit():
                    return work()
            except PatternTimeout:
                self.pattern_too_slow = True
        return None


def _as_activity(reading: Reading) -> Reading:
    """Keep a line's metrics and signs of life, when only the user's pattern gives the step."""
    activity = reading.activity if reading.step is None else reading.step
    # Under a pattern, the name `loss` is the pattern's.
    metrics = {name: value for name, value in reading.metrics.items() if name != "loss"}
    return replace(
        reading, strength=0, step=None, activity=activity, loss_name="", bad="", metrics=metrics
    )

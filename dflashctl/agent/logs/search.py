"""Search one log: first what it already holds, then what it gains."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from ..errors import UsageError
from .matching import Filter, Shown, Tail
from .reader import LogReader, split_lines
from .tracebacks import may_hold_traceback

_FIRST_WINDOW = 1 << 18
# A window may begin inside a traceback, so what its first bytes show is not trusted.
_MARGIN = 1 << 16
_PATTERN_SECONDS = 10
_SECONDS_BETWEEN_FRAMES = 5.0
_UNFINISHED_AFTER = 1.0


class Search:
    def __init__(
        self,
        locate: Callable[[], Path],
        grep: Sequence[str] = (),
        until: str | None = None,
        between_pieces: Callable[[], None] = lambda: None,
    ) -> None:
        """`between_pieces` may raise, to end a long search."""
        self._locate = locate
        self._between_pieces = between_pieces
        self._patterns = [_compile(pattern) for pattern in grep]
        self._until = _compile(until) if until is not None else None
        self._reader = LogReader(locate)
        self._filter = Filter(self._patterns)
        self._last_frame = 0.0
        self._unfinished, self._unfinished_since = "", 0.0
        self._after_match = ""
        self.matched: str | None = None

    def give_up_until(self) -> None:
        """Go on past the match, as if there were no `until`."""
        self._until = self.matched = None

    def history(self, count: int, final: bool = False) -> list[str]:
        """The last `count` matches. With `until` they end at its first match in the whole log."""
        size = self._reader.size()
        window = size if self._until else _FIRST_WINDOW
        while True:
            start = max(0, size - window)
            self._reader, self._filter = LogReader(self._locate, start), Filter(self._patterns)
            tail, doubtful = Tail(count), 0
            for shown, position in self._scan(final, start):
                tail.add(shown)
                if start and position < start + _MARGIN:
                    doubtful = tail.total
            if not start or tail.total - doubtful >= count:
                return tail.lines()
            window *= 8

    def follow(self, final: bool = False) -> Iterator[list[str]]:
        """New lines to show, in batches."""
        batch: list[str] = []
        for shown, _ in self._scan(final, self._reader.offset):
            if shown.is_frame and self.matched is None:
                if time.monotonic() - self._last_frame < _SECONDS_BETWEEN_FRAMES:
                    continue
                self._last_frame = time.monotonic()
            batch += shown.lines
            if len(batch) >= 1000:
                yield batch
                batch = []
        if batch := batch + self._match_unfinished():
            yield batch

    def _scan(self, final: bool, position: int) -> Iterator[tuple[Shown, int]]:
        """What to show, each with a lower bound on its offset. It ends where `until` matches."""
        for number, text in enumerate(chain([self._after_match], self._reader.read(final))):
            if number > 1:
                self._between_pieces()
            found, lines = [], split_lines(text)
            with _time_limit():
                if self._holds_nothing(text):
                    self._after_match, position = "", position + len(text)
                    continue
                for line, is_frame in lines:
                    hit = bool(self._until and self.matched is None and self._until.search(line))
                    if hit:
                        self.matched = line
                    if shown := self._filter.feed(line, is_frame, force=hit):
                        found.append((shown, position))
                    position += len(line) + 1
                    if self._finished():
                        break
            self._after_match = "".join(line + "\n\r"[is_frame] for line, is_frame in lines)
            yield from found
            if self._finished():
                return

    def _holds_nothing(self, text: str) -> bool:
        """A quick test, which most of a long and healthy log passes."""
        if not self._patterns or not self._filter.tracebacks.idle or may_hold_traceback(text):
            return False
        lines = text.replace("\r", "\n").split("\n")
        patterns = filter(None, [*self._patterns, self._until])
        return not any(any(map(pattern.search, lines)) for pattern in patterns)

    def _finished(self) -> bool:
        return self.matched is not None and not self._filter.tracebacks.unfinished

    def _match_unfinished(self) -> list[str]:
        """A line with no end, such as a prompt, counts for `until` once it has stood a while."""
        line = self._reader.unfinished()
        if line != self._unfinished:
            self._unfinished, self._unfinished_since = line, time.monotonic()
        stood = time.monotonic() - self._unfinished_since > _UNFINISHED_AFTER
        with _time_limit():
            if line and stood and self._until and self.matched is None and self._until.search(line):
                self.matched = line
                return [line]
        return []


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UsageError(
            f"the host's Python cannot read the pattern {pattern!r}: {error}", "use a simpler one"
        ) from None


@contextmanager
def _time_limit() -> Iterator[None]:
    """Keep a pattern that backtracks without end from spinning on the host."""

    def refuse(*_: object) -> None:
        raise UsageError(
            f"a pattern took over {_PATTERN_SECONDS} s on one piece of the log",
            "remove nested repeats such as (a+)+ from it",
        )

    signal.signal(signal.SIGVTALRM, refuse)
    signal.setitimer(signal.ITIMER_VIRTUAL, _PATTERN_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)

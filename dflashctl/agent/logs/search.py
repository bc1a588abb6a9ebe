"""Search a log for `watch`: first the lines that it already has, then new ones."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from ..common.messages import Bookmark
from .grep import Filter, Shown, Tail
from .patterns import compile_pattern, time_limit
from .reader import CHUNK, LINE, LogReader, split_lines
from .tracebacks import may_hold_traceback

_FIRST_WINDOW = 1 << 17
# A window may begin inside a traceback, so what its first bytes show is not trusted.
_MARGIN = 1 << 16
_SECONDS_BETWEEN_FRAMES = 5.0
_UNFINISHED_AFTER = 1.0
# Such a pattern cannot match across a line's end, so a piece can be searched in one go.
_PLAIN = re.compile(r"[\w =:,/|'-]+")


class Search:
    def __init__(
        self,
        locate: Callable[[], Path],
        grep: Sequence[str] = (),
        until: str | None = None,
        between_pieces: Callable[[], None] = lambda: None,
    ) -> None:
        """`between_pieces` is called during a long search, and may raise to end it."""
        self._locate = locate
        self._between_pieces = between_pieces
        self._patterns = [compile_pattern(pattern) for pattern in grep]
        self._until = compile_pattern(until) if until is not None else None
        self._reader = LogReader(locate)
        self._filter = Filter(self._patterns)
        self._last_frame = 0.0
        self._unfinished, self._unfinished_since = "", 0.0
        self._after_match = ""
        self.matched: str | None = None

    def give_up_until(self) -> None:
        """Continue past the match, as if there were no `until`."""
        self._until = self.matched = None

    def bookmark(self) -> Bookmark:
        """Return the position after the lines that have been returned so far."""
        return {
            "offset": self._reader.offset,
            "mark": self._reader.mark,
            "unread": len(self._after_match),
            "matched": self.matched,
        }

    def resume(self, bookmark: Bookmark) -> None:
        """Continue where another search stopped, which may be inside a traceback."""
        offset, self.matched = bookmark["offset"], bookmark["matched"]
        self._reader = LogReader(self._locate, offset, bookmark["mark"])
        list(self._reader.read(end=0))
        if self._reader.restarts:
            return
        before = LogReader(self._locate, max(0, offset - 2 * CHUNK))
        text = "".join(before.read(final=True, end=offset))
        seen = len(text) - bookmark["unread"]
        self._after_match = text[seen:]
        if may_hold_traceback(text):
            with time_limit():
                for line, is_frame in split_lines(text[:seen]):
                    self._filter.feed(line, is_frame, force=line == self.matched)

    def history(self, count: int, final: bool = False) -> list[str]:
        """Return the last `count` matches. With `until`, they end at its first match."""
        size = self._reader.size()
        window = size if self._until else _FIRST_WINDOW
        while True:
            start = max(0, size - window)
            self._reader, self._filter = LogReader(self._locate, start), Filter(self._patterns)
            tail, doubtful = Tail(count), 0
            for shown, position in chain.from_iterable(self._scan(final, start)):
                tail.add(shown)
                if start and position < start + _MARGIN:
                    doubtful = tail.total
            if not start or tail.total - doubtful >= count:
                return tail.lines()
            window = size if 32 * window > size else 8 * window

    def follow(self, final: bool = False) -> Iterator[list[str]]:
        """Yield new lines in batches. After each batch, `bookmark` points just past it."""
        for found in self._scan(final, self._reader.offset):
            if batch := [line for shown, _ in found if self._due(shown) for line in shown.lines]:
                yield batch
        if batch := self._match_unfinished():
            yield batch

    def _due(self, shown: Shown) -> bool:
        if shown.is_frame and self.matched is None:
            if time.monotonic() - self._last_frame < _SECONDS_BETWEEN_FRAMES:
                return False
            self._last_frame = time.monotonic()
        return True

    def _scan(self, final: bool, position: int) -> Iterator[list[tuple[Shown, int]]]:
        """Yield what to show with a lower bound on its offset, until `until` matches."""
        if self._finished():
            return
        for number, text in enumerate(chain([self._after_match], self._reader.read(final))):
            if number > 1:
                self._between_pieces()
            found, self._after_match = [], ""
            with time_limit():
                wanted = self._filter.pass_over(text) if self._holds_no_match(text) else text
                for match in LINE.finditer(text, len(text) - len(wanted)):
                    line, is_frame = match[1], match[2] == "\r"
                    if is_frame and not line:
                        continue
                    hit = bool(self._until and self.matched is None and self._until.search(line))
                    if hit:
                        self.matched = line
                    if shown := self._filter.feed(line, is_frame, force=hit):
                        found.append((shown, position + match.start()))
                    if self._finished():
                        self._after_match = text[match.end() :]
                        break
            position += len(text)
            yield found
            if self._finished():
                return

    def _holds_no_match(self, text: str) -> bool:
        """Quickly rule out a piece with no match, as most of a healthy log is."""
        if not self._patterns or self.matched is not None:
            return False
        patterns = list(filter(None, [*self._patterns, self._until]))
        plain = all(_PLAIN.fullmatch(pattern.pattern) for pattern in patterns)
        lines = [text] if plain else text.replace("\r", "\n").split("\n")
        return not any(any(map(pattern.search, lines)) for pattern in patterns)

    def _finished(self) -> bool:
        return self.matched is not None and not self._filter.tracebacks.unfinished

    def _match_unfinished(self) -> list[str]:
        """Match `until` on an unfinished line, such as a prompt, once it stops changing."""
        line = self._reader.unfinished()
        if line != self._unfinished:
            self._unfinished, self._unfinished_since = line, time.monotonic()
        stood = time.monotonic() - self._unfinished_since > _UNFINISHED_AFTER
        with time_limit():
            if line and stood and self._until and self.matched is None and self._until.search(line):
                self.matched = line
                return [line]
        return []

"""Choose the few lines of a long stretch that leave a tracker as all of its lines would.

A tracker keeps the last value of each thing, and remembers how each kind of line began. So it
needs the first and the last lines of each shape, and the places where one bar gives way to another.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import compress, count, groupby, islice

from .reading import Reading

# So many progress lines of a shape show that a job has gone on after an error.
LAST_LINES = 10
_FIRST_LINES = 2
_MAX_SHAPES = 64
_MAX_KNOWN_SHAPES = 1024
_MAX_LINES_OF_A_SHAPE = 64
_MAX_BAR_CHANGES = 100
_WORDS = (b"loss", b"step", b"epoch", b"iter", b"%|")
_SIGNS = b"+-e,>"  # what else differs between the lines of one print statement
_BAR_TOTAL = re.compile(r"/(\d+) [\[━-]")

Read = Callable[[int], list[Reading]]


class Selector:
    def __init__(self, last_lines: int = LAST_LINES) -> None:
        self._last_lines = last_lines
        self._known: set[bytes] = set()

    def forget(self) -> None:
        """Treat each shape as new, because the lines will go to another tracker."""
        self._known.clear()

    def choose(self, text: str, lines: list[str], shapes: list[bytes], read: Read) -> set[int]:
        """Return the indexes of the lines to read. `read` parses the line at an index."""
        if len(self._known) > _MAX_KNOWN_SHAPES:
            self.forget()
        chosen: set[int] = set()
        backwards, bars = shapes[::-1], False
        for key, (last, group) in _groups(shapes).items():
            if key not in self._known:
                self._known.add(key)
                firsts = islice(compress(count(), map(group.__contains__, shapes)), _FIRST_LINES)
                chosen.update(firsts if read(last) else ())
            earlier = islice(backwards, len(shapes) - 1 - last, None)
            indexes = compress(count(last, -1), map(group.__contains__, earlier))
            chosen.update(self._latest(indexes, read))
            bars = bars or any(one.bar and one.strength for one in read(last))
        if bars:
            chosen.update(_bar_changes(text, lines))
        return chosen.union(*(_context(index, len(lines), read) for index in chosen))

    def _latest(self, indexes: Iterator[int], read: Read) -> Iterator[int]:
        """Yield the last lines of a shape, for as long as they add something."""
        names: set[str] = set()
        for taken, index in enumerate(islice(indexes, _MAX_LINES_OF_A_SHAPE), 1):
            readings, before = read(index), len(names)
            yield index
            for one in readings:
                names.update(one.metrics)  # `top1` and `top5` have one shape
            counts = any(one.strength or one.cells for one in readings)
            # Two lines show that a counter moves.
            wanted = self._last_lines if counts else min(self._last_lines, 2 * len(readings))
            if taken >= wanted and (len(names) == before or self._last_lines == 1):
                return


def _groups(shapes: list[bytes]) -> dict[bytes, tuple[int, set[bytes]]]:
    """Group similar shapes, each group with the index of its last line. Their number is bounded."""
    lasts = dict(zip(shapes, count()))
    latest = sorted(lasts, key=lasts.__getitem__, reverse=True)
    if len(latest) > _MAX_SHAPES:
        together = b"\n".join(latest)
        words = list(filter(together.__contains__, _WORDS))
        likely = {one for word in words for one in latest if word in one}
        latest = [*filter(likely.__contains__, latest), *latest[: _MAX_SHAPES // 2]]
    groups: dict[bytes, tuple[int, set[bytes]]] = {}
    for one in latest:
        key = one.translate(None, _SIGNS)
        if key in groups:
            groups[key][1].add(one)
        elif len(groups) < _MAX_SHAPES:
            groups[key] = (lasts[one], {one})
    return groups


def _bar_changes(text: str, lines: list[str]) -> list[int]:
    """Return the frames on both sides of each change of total. Two bars can have one shape."""
    if len(set(_BAR_TOTAL.findall(text))) < 2:
        return []
    frames = [(at, found[1]) for at, found in enumerate(map(_BAR_TOTAL.search, lines)) if found]
    runs = [list(run) for _, run in groupby(frames, key=lambda frame: frame[1])]
    runs = runs[: _MAX_BAR_CHANGES // 10] + runs[-_MAX_BAR_CHANGES:]
    return [frame[0] for run in runs for frame in (run[0], *run[-2:])]


def _context(index: int, end: int, read: Read) -> Iterator[int]:
    """Yield the lines that one depends on: a row's heading, or the bar under an epoch's line."""
    if any(one.announces_epoch for one in read(index)):
        yield from range(index + 1, min(index + 3, end))
    for above in range(index, max(0, index - _MAX_LINES_OF_A_SHAPE), -1):
        if not any(one.section == "" for one in read(above)):
            return
        yield above - 1

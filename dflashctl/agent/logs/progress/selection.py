"""Choose the few lines of a long stretch that leave a tracker as all of its lines would.

A tracker keeps the last value of each thing, and remembers how each kind of line began. So it
needs the first and the last lines of each shape, and the places where one bar gives way to another.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import compress, count, groupby, islice

from .context import LineContext
from .fields import SAMPLE_LABELS
from .reading import Reading

# So many steps in lines, or twice as many in a bar, show that a job has gone on after an error.
LAST_STEPS = 5
_FIRST_LINES = 2
_MAX_SHAPES = 64
_MAX_KNOWN_SHAPES = 1024
_MAX_LINES_OF_A_SHAPE = 64
_MAX_BAR_CHANGES = 100
_TAIL = 4096
_WORDS = (b"loss", b"step", b"epoch", b"iter", b"%|")
_SAMPLES = tuple(f"{label}:".encode() for label in SAMPLE_LABELS)
_SIGNS = b"+-e,>"  # what else differs between the lines of one print statement
_DIGIT = re.compile(r"\d")
_BAR_TOTAL = re.compile(r"/(\d+) [\[━-]")


class Stretch:
    """Whole lines of a log. They are split from the end, and parsed, only as far as needed."""

    def __init__(self, text: str, parse: Callable[[str], list[Reading]]) -> None:
        self.text, self._parse = text, parse
        self._unsplit = len(text)  # where the text that is not split yet ends, or -1
        self._length = _TAIL  # of the next part to split
        self._lines: list[str] = []  # the last one first
        self.parsed: dict[int, list[Reading]] = {}

    @property
    def line_ends(self) -> int:
        return self.text.count("\n") + self.text.count("\r")

    def line(self, back: int) -> str:
        """Return a line by its distance from the end. 0 is what follows the last line end."""
        while back >= len(self._lines) and self._unsplit >= 0:
            start = max(0, self._unsplit - self._length)
            self._length *= 2
            lines = self.text[start : self._unsplit].replace("\r", "\n").split("\n")
            self._unsplit = start + len(lines.pop(0)) if start else -1
            self._lines += reversed(lines)
        return self._lines[back] if back < len(self._lines) else ""

    def read(self, back: int) -> list[Reading]:
        if back not in self.parsed:
            self.parsed[back] = self._parse(self.line(back))
        return self.parsed[back]


class Selector:
    def __init__(self, last_steps: int) -> None:
        self._last_steps = last_steps
        self._known: set[bytes] = set()
        self._context: LineContext | None = None

    def choose(
        self, stretch: Stretch, shapes: list[bytes], distinct: set[bytes], context: LineContext
    ) -> set[int]:
        """Return the lines to pass to a tracker, as distances from the end of the stretch."""
        if context is not self._context or len(self._known) > _MAX_KNOWN_SHAPES:
            self._context, self._known = context, set()
        chosen: set[int] = set()
        backwards = shapes[::-1]
        bars: list[Reading] = []
        for key, (last, group) in _groups(backwards, distinct).items():
            matches = map(group.__contains__, islice(backwards, last, None))
            places = compress(count(last), matches)
            # A row of numbers has the shape of an empty line.
            latest = self._latest(stretch, (at for at in places if stretch.line(at).strip()))
            chosen.update(latest)
            if latest and key not in self._known:
                self._known.add(key)
                places = compress(count(len(shapes) - 1, -1), map(group.__contains__, shapes))
                chosen.update(islice((x for x in places if stretch.line(x).strip()), _FIRST_LINES))
            epoch = _epoch(stretch, latest[0]) if latest else None
            if epoch is not None and epoch != context.epoch and not context.starts_over:
                places = compress(count(), map(group.__contains__, backwards))
                chosen.update(_epoch_start(stretch, places, epoch))
            bars += [one for at in latest[:1] for one in stretch.read(at) if one.bar]
        if any(bar.strength and not (bar.labelled and bar.loss_name) for bar in bars):
            chosen.update(_bar_changes(stretch.text))
        return chosen.union(*(_context(stretch, at) for at in chosen))

    def _latest(self, stretch: Stretch, places: Iterable[int]) -> list[int]:
        """Return the last lines of a shape, for as long as they add something."""
        latest: list[int] = []
        steps: set[object] = set()
        names: set[str] = set()
        for at in islice(places, _MAX_LINES_OF_A_SHAPE):
            if not (readings := stretch.read(at)):
                break
            latest.append(at)
            last, known = readings[-1], len(names)
            names.update(filter(_DIGIT.search, last.metrics))  # `top1` and `top5` have one shape
            steps.add(at if last.step is None else (last.epoch, last.step, last.loss))
            wanted = self._last_steps * (2 if last.bar else 1)
            if not last.strength and not last.cells:
                wanted = 1 if last.activity is None else 2  # two show that a counter moves
            if self._last_steps == 1 or (len(steps) >= wanted and len(names) == known):
                break
        return latest


def _groups(backwards: list[bytes], distinct: set[bytes]) -> dict[bytes, tuple[int, set[bytes]]]:
    """Group similar shapes, each group with the place of its last line. Their number is bounded."""
    shapes = {one for one in distinct if not one.startswith(_SAMPLES)}
    if len(shapes) > _MAX_SHAPES:
        words = filter(b"\n".join(shapes).__contains__, _WORDS)
        likely = {one for word in words for one in shapes if one.find(word) >= 0}
        shapes &= likely.union(backwards[: _MAX_SHAPES // 2])
    groups: dict[bytes, tuple[int, set[bytes]]] = {}
    for place in compress(count(1), map(shapes.__contains__, islice(backwards, 1, None))):
        one = backwards[place]
        shapes.remove(one)
        key = one.translate(None, _SIGNS)
        if key in groups or len(groups) < _MAX_SHAPES:
            groups.setdefault(key, (place, set()))[1].add(one)
        if not shapes:
            break
    return groups


def _epoch(stretch: Stretch, at: int) -> int | None:
    return next((one.epoch for one in stretch.read(at) if one.step is not None), None)


def _epoch_start(stretch: Stretch, lines: Iterable[int], epoch: int) -> list[int]:
    """Return the lines on both sides of an epoch's start, which show if the steps start over."""
    places = list(lines)
    inside, outside = 0, len(places)
    if _epoch(stretch, places[-1]) == epoch:
        return places[-1:]
    while outside - inside > 1:
        middle = (inside + outside) // 2
        same = _epoch(stretch, places[middle]) == epoch
        inside, outside = (middle, outside) if same else (inside, middle)
    return places[inside : outside + 1]


def _bar_changes(text: str) -> list[int]:
    """Return the frames on both sides of each change of total. Two bars can have one shape."""
    first = _BAR_TOTAL.search(text)
    if not first or text.count(first[0]) == text.count(first[0][-2:]):
        return []
    found = map(_BAR_TOTAL.search, reversed(text.replace("\r", "\n").split("\n")))
    frames = [(at, frame[1]) for at, frame in enumerate(found) if frame]
    runs = [list(run) for _, run in groupby(frames, key=lambda frame: frame[1])]
    runs = runs[:_MAX_BAR_CHANGES] + runs[-_MAX_BAR_CHANGES // 10 :]
    return [frame[0] for run in runs for frame in (*run[:2], run[-1])]


def _context(stretch: Stretch, at: int) -> Iterator[int]:
    """Yield the lines that one depends on: a row's heading, or the bars around an epoch's line."""
    for reading in stretch.read(at):
        if reading.announces_epoch:
            yield from range(max(0, at - 2), at + 3)
        elif reading.section == "":
            for above in range(at + 1, at + _MAX_LINES_OF_A_SHAPE):
                yield above
                if not any(one.section == "" for one in stretch.read(above)):
                    break

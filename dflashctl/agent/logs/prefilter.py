"""Quickly pick out the few lines of a log that need a full analysis.

A healthy log repeats a handful of lines with different numbers. A line without its numbers is
called a shape, and a shape that was once found harmless is never searched again.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import compress, count, islice

_FOLDED = bytes(range(256)).lower().replace(b"\r", b"\n")
# The bytes of numbers, and of the characters that progress bars are drawn with.
_DROPPED = b"0123456789 .#" + bytes(range(0x80, 0x90)) + "░▒▓━╸╺�".encode()
_NINES = bytes.maketrans(b"012345678\r", b"999999999\n")
_REMEMBERED_BYTES = 1 << 17
# Many hints hold one of these, so one search for it can rule them all out.
_STEMS = (
    *(b"error", b"cuda", b"fail", b"memory", b"train", b"torch", b"retry", b"module", b"symbol"),
    *(b"kill", b"timedout", b"timeout", b"driver", b"segment", b"termin", b"corrupt", b"invalid"),
    *(b"nccl", b"gloo", b"cannot", b"unable", b"exception", b"found", b"available", b"return"),
    *(b"abort", b"loss", b"file", b"gpu", b"cud", b"not", b"ing", b"ion", b"ted", b"for"),
)


def shape(text: str) -> bytes:
    return text.encode(errors="replace").translate(_FOLDED, _DROPPED)


class _Hints:
    def __init__(self, texts: Iterable[str]) -> None:
        self._by_stem: dict[bytes, list[bytes]] = {}
        for hint in set(map(shape, texts)):
            wide = (bytes([byte]) for byte in hint if byte > 127)
            stem = next(filter(hint.__contains__, _STEMS), None) or next(wide, b"")
            self._by_stem.setdefault(stem, []).append(hint)

    def holders(self, shapes: bytes) -> Iterator[bytes]:
        """Yield the shapes that hold a hint. Each of `shapes` ends in a line end."""
        for stem in filter(shapes.__contains__, self._by_stem):
            for hint in self._by_stem[stem]:
                end = 0
                while (at := shapes.find(hint, end)) >= 0:
                    end = shapes.index(b"\n", at)
                    yield shapes[shapes.rfind(b"\n", 0, at) + 1 : end]


@lru_cache
def _hints(*texts: str) -> _Hints:
    """Share them, since a command may judge a thousand runs."""
    return _Hints(texts)


class Prefilter:
    def __init__(
        self,
        texts: Iterable[str],
        patterns: Iterable[bytes],
        loose_texts: Iterable[str] = (),
        confirms: Callable[[str], bool] = bool,
    ) -> None:
        """Select each line that contains one of `texts`, or whose shape matches a pattern.

        A line that contains one of `loose_texts` is selected if `confirms` accepts it. That gets
        the line with a 9 for each digit, so that it is asked once about many lines.
        """
        self._hints, self._loose_hints = _hints(*texts), _hints(*loose_texts)
        self._patterns, self._confirms = list(map(re.compile, patterns)), confirms
        self._harmless: set[bytes] = set()
        self._remembered = 0
        self.shapes: list[bytes] = []  # of each line of the text that was searched last
        self.distinct: set[bytes] = set()  # those shapes, each once

    def suspects(self, text: str) -> set[int]:
        """Return the indexes of the selected lines. Both \\n and \\r end a line."""
        caught, doubtful = self._search(text)
        selected = set(self._indexes(caught))
        if doubtful:
            lines = text.encode(errors="replace").translate(_NINES).split(b"\n")
            distinct = set(compress(lines, map(doubtful.__contains__, self.shapes)))
            if confirmed := {line for line in distinct if self._confirms(line.decode())}:
                selected.update(compress(count(), map(confirmed.__contains__, lines)))
        return selected

    def candidates(self, text: str) -> set[int]:
        """Return the same as `suspects` would if `confirms` accepted every line."""
        caught, doubtful = self._search(text)
        return set(self._indexes(caught | doubtful))

    def _search(self, text: str) -> tuple[set[bytes], set[bytes]]:
        """Return the shapes that are selected, and those that hold only a loose text."""
        self.shapes = shape(text).split(b"\n")
        self.distinct = set(islice(self.shapes, len(self.shapes) - 1))
        new = self.distinct - self._harmless
        if not new:
            return set(), set()
        together = b"\n".join([*new, b""])
        caught = set(self._hints.holders(together))
        for pattern in self._patterns:
            if pattern.search(together):
                caught.update(filter(pattern.search, new))
        doubtful = set(self._loose_hints.holders(together)) - caught
        self._remembered += len(together)
        if self._remembered > _REMEMBERED_BYTES:
            self._harmless, self._remembered = set(), 0
        else:
            self._harmless |= new - caught - doubtful
        return caught, doubtful

    def _indexes(self, shapes: set[bytes]) -> Iterable[int]:
        return compress(count(), map(shapes.__contains__, self.shapes)) if shapes else ()

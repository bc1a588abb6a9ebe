"""Quickly pick out the few lines of a log that need a full analysis.

A healthy log repeats a handful of lines with different numbers. A line without its numbers is
called a shape, and a shape that was once found harmless is never searched again.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import compress, count

_FOLDED = bytes(range(256)).lower().replace(b"\r", b"\n")
_DROPPED = b"0123456789 .#" + bytes(range(128, 256))
_REMEMBERED_BYTES = 1 << 17


def shape(text: str) -> bytes:
    return text.encode(errors="replace").translate(_FOLDED, _DROPPED)


class Prefilter:
    def __init__(self, texts: Iterable[str], pattern: bytes) -> None:
        """Select each line that contains one of `texts`, or whose shape matches `pattern`."""
        hints = set(map(shape, texts))
        self._hints = [h for h in hints if not any(h != other and other in h for other in hints)]
        self._pattern = re.compile(pattern)
        self._harmless: set[bytes] = set()
        self._remembered = 0
        self.shapes: list[bytes] = []  # of each line of the text that was searched last

    def suspects(self, text: str) -> set[int]:
        """Return the indexes of the selected lines. Both \\n and \\r end a line."""
        shapes = self.shapes = shape(text).split(b"\n")
        new = set(shapes) - self._harmless
        if not new:
            return set()
        together = b"\n".join(new)
        caught: set[bytes] = set()
        for hint in filter(together.__contains__, self._hints):
            caught.update(one for one in new if hint in one)
        if self._pattern.search(together):
            caught.update(filter(self._pattern.search, new))
        self._remembered += len(together)
        if self._remembered > _REMEMBERED_BYTES:
            self._harmless, self._remembered = set(), 0
        else:
            self._harmless |= new - caught
        return set(compress(count(), map(caught.__contains__, shapes))) if caught else set()

"""Tell, line by line, which lines of a log belong to a Python traceback.

Threads that die together interleave their lines, and nothing says which frame is whose. So
overlapping tracebacks form one block, and their exceptions go to the threads in order.
"""

from __future__ import annotations

import re
from collections import deque
from typing import NamedTuple

from .progress import parse_progress

_PREFIX = re.compile(r"^(?:\[(?:rank|default)\d+\]: ?)?(?:\s+[|+] )?")
# Not anchored: these get glued to a progress bar, or to each other. Quoted, they are only text.
_THREAD = re.compile(
    r"""(?<!["'`])Exception in thread (.{1,200}?):(?=\s*$|Exception in thread |Traceback \()"""
)
_START = re.compile(r"""(?<!["'`])Traceback \(most recent call last\):""")
# A script that does not compile gets no "Traceback" line.
_SYNTAX_START = re.compile(r'  File ".*", line \d+$')
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*_*[A-Z]\w*(?:: |:?$)|(?:\w+\.)+\w*(?:error|timeout)\b")
_LOG_LEVEL = re.compile(r"(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|Epoch|Step|Loss)\b")
_CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
# How torch's messages go on after their first line.
_MESSAGE_GOES_ON = (
    *("CUDA kernel errors might", "For debugging consider", "Compile with `TORCH", "Search for `"),
    *("Set TORCH", "from user code:", "Exception raised from", "frame #", "Last error:"),
)
_SENTENCE = re.compile(r"[A-Z][a-z']*(?: \S+){3}")
_MOST_SENTENCES = 6
_MOST_STRAYS = 100
_LONGEST_GAP = 30
_MARKS = ("Traceback (most", "Exception in thread", '  File "')


def may_hold_traceback(text: str) -> bool:
    return any(mark in text for mark in _MARKS)


def _is_sentence(line: str) -> bool:
    """Nothing marks a message's end. Prose right after one is most likely the rest of it."""
    return bool(_SENTENCE.match(line)) and not _LOG_LEVEL.match(line) and not parse_progress(line)


class Placement(NamedTuple):
    """What a line means for the tracebacks around it."""

    inside: bool = False
    new_block: bool = False
    rejoins: bool = False  # a chained exception: the lines since the block's last belong to it too
    threads: tuple[str, ...] = ()  # those that this line reports dead
    exception: str | None = None
    exception_of: str | None = None  # its thread


_OUTSIDE = Placement()


class Tracebacks:
    def __init__(self) -> None:
        self._open: deque[str | None] = deque()  # the thread of each that lacks its exception
        self._announced = 0  # how many of those still lack their "Traceback" line
        self._last_thread: str | None = None
        self._gap: int | None = None  # lines since the block's last; None once it cannot go on
        self._after_colon = False
        self._sentences = 0

    @property
    def unfinished(self) -> bool:
        return bool(self._open)

    @property
    def idle(self) -> bool:
        """Whether only a new traceback could make the next line part of one."""
        return self._gap is None

    def place(self, line: str) -> Placement:
        if self.idle and not may_hold_traceback(line):
            return _OUTSIDE
        body = _PREFIX.sub("", line)
        placement = self._opening(line, body) or (
            self._within(body) if self._open else self._after(body)
        )
        if placement.inside:
            self._gap = 0
            self._after_colon = body.endswith(":")
        elif self._gap is not None:
            self._gap += 1
            if self._gap > (_MOST_STRAYS if self._open else _LONGEST_GAP):
                self._gap, self._announced = None, 0
                self._open.clear()
        return placement

    def _opening(self, line: str, body: str) -> Placement | None:
        threads = tuple(_THREAD.findall(line))
        starts = len(_START.findall(line))
        if not (threads or starts or (not self._open and _SYNTAX_START.match(body))):
            return None
        # An indented traceback right after an exception is part of its message, or of its group.
        nested = self._gap == 0 and not threads and line.startswith((" ", "\t"))
        new_block = not self._open and not nested
        self._open.extend(threads)
        self._announced += len(threads)
        for _ in range(starts if threads or starts else 1):
            if self._announced:
                self._announced -= 1
            else:
                self._open.append(self._last_thread if nested else None)
        return Placement(inside=True, new_block=new_block, threads=threads)

    def _within(self, body: str) -> Placement:
        if not body or body[0].isspace():
            return Placement(inside=True)
        if body.startswith(_CHAINS):
            return self._chain()
        if not _EXCEPTION.match(body) or _LOG_LEVEL.match(body):
            return _OUTSIDE  # another thread's line, in the middle of the traceback
        self._last_thread, self._sentences = self._open.popleft(), 0
        self._announced = min(self._announced, len(self._open))
        return Placement(inside=True, exception=body, exception_of=self._last_thread)

    def _after(self, body: str) -> Placement:
        if self._gap is not None and body.startswith(_CHAINS):
            return self._chain()
        goes_on = self._after_colon or body[:1].isspace() or not body
        if self._gap == 0 and (goes_on or body.startswith(_MESSAGE_GOES_ON)):
            return Placement(inside=True)
        if self._gap == 0 and self._sentences < _MOST_SENTENCES and _is_sentence(body):
            self._sentences += 1
            return Placement(inside=True)
        return _OUTSIDE

    def _chain(self) -> Placement:
        rejoins = not self._open
        self._open.append(self._last_thread)
        self._announced += 1
        return Placement(inside=True, rejoins=rejoins)

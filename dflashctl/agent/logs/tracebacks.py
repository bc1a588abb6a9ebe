"""Tell, line by line, which lines of a log belong to a Python traceback.

Threads that die together interleave their writes, even within a line, and nothing says which frame
is whose. So overlapping tracebacks form one block, and which thread gets an exception is a guess.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from .progress.parser import parse_progress
from .signatures import is_quoted

_PREFIX = re.compile(r"(?:\[(?:rank|default)\d+\]: ?)*(?:\s+[|+] )?")
_RANK = re.compile(r"\[(?:rank|default)(\d{1,6})\]:")
# These are not anchored, since they can follow a progress bar or each other on one line. A quoted
# header is only text, and a quoted thread name comes from Java.
_HEADER = r"""(?<!["'`])Exception in thread (?!")"""
_OTHER_THREADS_TEXT = r"Exception in thread |Traceback \(|  "
_NAME = rf"((?!\s|:)(?:(?!{_OTHER_THREADS_TEXT}).){{1,200}}?)(?::\s*$|:?(?={_OTHER_THREADS_TEXT}))"
_THREAD = re.compile(_HEADER + _NAME)
# Python writes the header, name and colon separately, so another thread can write between.
_TORN_HEADER = re.compile(rf"{_HEADER}(?=[:\s]|$|{_OTHER_THREADS_TEXT})")
_TORN_NAME = re.compile(rf"(?![^:]*: |During handling|The above){_NAME}")
_START = re.compile(r"""(?<!["'`])Traceback \(most recent call last\)(?::(?!\\n)| ─)""")
# An exception whose message is the traceback of a worker, and ends in the real one.
_RELAYED = re.compile(r"[\w.]*(?:Error|Exception): Traceback \(")
# A script that does not compile gets no "Traceback" line.
_SYNTAX_START = re.compile(r'  File ".*", line \d+$')
_EXCEPTION = re.compile(r"(?:[\w<>]+\.)*_*[A-Z]\w*(?:: |:?$)|(?:\w+\.)+\w*(?:error|timeout)\b")
_GLUED_EXCEPTION = re.compile(
    r"(?<=[.)\]^])(?<!torch\.)(?<!cuda\.)(?=(?:torch\.)?[A-Z][A-Za-z]{2,40}Error: )"
)
_LOG_LEVEL = re.compile(r"(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|Epoch|Step|Loss|Train\w*)\b")
_CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
# How torch's messages go on after their first line.
_MESSAGE_GOES_ON = (
    *("CUDA kernel errors might", "For debugging consider", "Compile with `TORCH", "Search for `"),
    *("Set TORCH", "from user code:", "Exception raised from", "frame #", "Last error:"),
)
_SENTENCE = re.compile(r"[A-Z][a-z']*(?: \S+){3}")
_MAX_SENTENCES = 6
_MAX_STRAY_LINES = 100
_MAX_OPEN = 256
_MAX_GAP_LINES = 30
_MAX_PREFIX_LENGTH = 200
MARKS = ("Traceback (most", "Exception in thread", '  File "')


def may_hold_traceback(text: str) -> bool:
    return any(mark in text for mark in MARKS)


def _quotes_a_header(line: str) -> bool:
    start = line.find("Exception in thread")
    return start > 0 and is_quoted(line, start)


def rank_of(line: str) -> int | None:
    found = _RANK.search(line, 0, _MAX_PREFIX_LENGTH)
    return int(found[1]) if found else None


def is_source(body: str) -> bool:
    """Whether a line inside a traceback is a frame or its code. rich draws them in a box."""
    return body[:1].isspace() or body.startswith(("│", "╰"))


def _is_sentence(line: str) -> bool:
    """Whether a line is prose. Right after an exception, that is likely more of its message."""
    return bool(_SENTENCE.match(line)) and not _LOG_LEVEL.match(line) and not parse_progress(line)


class Origin(TypedDict):
    """One traceback, with those that are chained to it."""

    serial: int
    thread: str | None
    rank: int | None
    overlaps: bool  # another thread's traceback was being written at the same time
    cut_in: bool  # it began in the middle of another


class Placement(NamedTuple):
    """What a line means for the tracebacks around it."""

    body: str  # the line without its prefix
    inside: bool = False
    new_block: bool = False
    rejoins: bool = False  # a chained exception: the lines since the block's last belong to it too
    opens: tuple[Origin, ...] = ()
    exceptions: tuple[tuple[Origin, str], ...] = ()


@dataclass
class Tracebacks:
    """The tracebacks being read. The fields are stored in health.json, to resume at any line."""

    open: list[Origin] = field(default_factory=list)  # those that still lack an exception line
    closed: list[Origin] = field(default_factory=list)  # the latest finished traceback of each rank
    announced: int = 0  # how many open ones still lack their "Traceback" line
    unnamed: int = 0  # headers whose thread's name is still to come
    serial: int = 0
    gap: int | None = None  # lines since the block's last; None once it cannot go on
    after_colon: bool = False
    sentences: int = 0
    prefix: str = ""  # a pattern for what a logger or launcher puts before each line

    @property
    def unfinished(self) -> bool:
        return bool(self.open)

    @property
    def idle(self) -> bool:
        """Whether only a new traceback could make the next line part of one."""
        return self.gap is None

    def latest(self, rank: int | None) -> Origin | None:
        """Return the traceback that a line of this rank most likely continues."""
        return next((o for o in reversed(self.closed) if o["rank"] == rank), None)

    def place(self, line: str) -> Placement:
        if self.idle and (not may_hold_traceback(line) or _quotes_a_header(line)):
            return Placement(self._body(line))
        rank = rank_of(line)
        placement = self._opening(line, rank)
        if not placement:
            body = self._body(line)
            placement = self._within(body, rank) if self.open else self._after(body, rank)
        if placement.inside:
            self.gap = 0
            self.after_colon = placement.body.endswith(":")
        elif self.gap is not None:
            self.gap += 1
            if self.gap > (_MAX_STRAY_LINES if self.open else _MAX_GAP_LINES):
                self.gap, self.announced, self.unnamed, self.prefix = None, 0, 0, ""
                self.open, self.closed = [], []
        return placement

    def _body(self, line: str) -> str:
        if self.prefix and (learned := re.match(self.prefix, line)):
            line = line[learned.end() :]
        usual = _PREFIX.match(line)
        return line[usual.end() :] if usual else line

    def _opening(self, line: str, rank: int | None) -> Placement | None:
        threads, starts = _THREAD.findall(line), list(_START.finditer(line))
        body = self._body(line)
        if self.open and _RELAYED.match(body):
            return Placement(body, inside=True)
        if self.unnamed and (late := _TORN_NAME.match(body)):
            threads.insert(0, late[1])
            self.unnamed -= 1
        torn = len(_TORN_HEADER.findall(line))
        self.unnamed += torn
        if not (threads or torn or starts or (not self.open and _SYNTAX_START.match(body))):
            return None
        # A traceback that is indented or labelled right after an exception is part of its message.
        within = line.startswith((" ", "\t")) or body.startswith("Original Traceback")
        outer = self.latest(rank) if self.gap == 0 and within and not threads else None
        new_block = not (self.open or outer or self.unnamed > torn)
        if starts and not threads and not outer:
            self._learn_prefix(line[: starts[0].start()])
        opens = [self._origin(thread, rank) for thread in threads]
        if opens and self.open and not self.announced:
            opens[-1]["cut_in"] = True
        self.announced += len(threads)
        for _ in range(len(starts) if threads or torn or starts else 1):
            if self.announced:
                self.announced -= 1
            elif outer:
                self.open.append(outer)
            else:
                opens.append(self._origin(None, rank))
        self.open = (self.open + opens)[-_MAX_OPEN:]
        rivals = [o for o in self.open if o["thread"] and o["rank"] == rank]
        for origin in rivals if len(rivals) > 1 else ():
            origin["overlaps"] = True
        return Placement(body, inside=True, new_block=new_block, opens=tuple(opens))

    def _learn_prefix(self, text: str) -> None:
        if text.strip() and len(text) <= _MAX_PREFIX_LENGTH and not _PREFIX.fullmatch(text):
            self.prefix = re.sub(r"\d+", r"\\d+", re.escape(text.rstrip())) + " ?"

    def _origin(self, thread: str | None, rank: int | None) -> Origin:
        self.serial += 1
        return Origin(serial=self.serial, thread=thread, rank=rank, overlaps=False, cut_in=False)

    def _within(self, body: str, rank: int | None) -> Placement:
        if body.startswith(_CHAINS):
            return self._chain(body, rank)
        parts = _GLUED_EXCEPTION.split(body, len(self.open)) if len(self.open) > 1 else [body]
        found = [part for part in parts if _EXCEPTION.match(part) and not _LOG_LEVEL.match(part)]
        if not found:
            # A line that is neither a frame nor an exception comes from another thread.
            return Placement(body, inside=not body or is_source(body))
        exceptions = tuple((self._close(rank), text) for text in found[: len(self.open)])
        return Placement(body, inside=True, exceptions=exceptions)

    def _close(self, rank: int | None) -> Origin:
        own = [o for o in self.open if o["rank"] == rank] or self.open
        # A thread that took the GIL from another tends to keep it to the end of its traceback.
        origin = next((o for o in reversed(own) if o["cut_in"]), own[0])
        self.open.remove(origin)
        others = [o for o in self.closed if o["rank"] != origin["rank"]]
        self.closed = [*others, origin][-_MAX_OPEN:]
        self.sentences, self.announced = 0, min(self.announced, len(self.open))
        return origin

    def _after(self, body: str, rank: int | None) -> Placement:
        if self.gap is not None and body.startswith(_CHAINS):
            return self._chain(body, rank)
        goes_on = self.after_colon or body[:1].isspace() or not body
        if self.gap == 0 and (goes_on or body.startswith(_MESSAGE_GOES_ON)):
            return Placement(body, inside=not parse_progress(body))
        if self.gap == 0 and self.sentences < _MAX_SENTENCES and _is_sentence(body):
            self.sentences += 1
            return Placement(body, inside=True)
        return Placement(body)

    def _chain(self, body: str, rank: int | None) -> Placement:
        rejoins = not self.open
        if earlier := self.latest(rank):
            self.open = [*self.open, earlier][-_MAX_OPEN:]
            self.announced += 1
        return Placement(body, inside=True, rejoins=rejoins)

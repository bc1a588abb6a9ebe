"""Tell, line by line, which lines of a log belong to a Python traceback.

Threads that die together interleave their writes, even within a line, and nothing says which frame
is whose. So overlapping tracebacks form one block, and which thread gets an exception is a guess.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

from .error_messages import BOILERPLATE, WHAT
from .progress.parser import parse_progress
from .quotes import is_quoted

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
_START = re.compile(
    r"""(?<!["'`])(?<!C\+\+ )Traceback \(most recent call last\)(?::(?!\\n)| ─|\s*$)"""
)
# A header that a logger wrote, or that goes on to say what the job does about it, is only text.
_LOGGED_HEADER = re.compile(
    r"(?:WARN|INFO|DEBUG).{0,200}Exception in thread"
    r"|Exception in thread .{0,200}[,;(] ?(?i:(?:will )?(?:retry|restart)|ignor|continu|skipp)"
)
_TRACEBACK, _THREAD_HEADER, _FRAME = "Traceback (most", "Exception in thread", '  File "'
# An exception whose message is the traceback of a worker, and ends in the real one.
_RELAYED = re.compile(r"[\w.]*(?:Error|Exception): Traceback \(")
# A script that does not compile gets no "Traceback" line.
_SYNTAX_START = re.compile(r'  File ".*", line \d+$')
_EXCEPTION = re.compile(
    r"(?:[\w<>]+\.)*_*[A-Z]\w*(?:: |:?$|(?<=Error) ?\([\w. ]+\):)|(?:\w+\.)+\w*(?:error|timeout)\b"
)
# An exception that only its name gives away: after an unknown prefix, or in another's message.
_NAMED_EXCEPTION = re.compile(r"(?<![\w.])[\w.]*\w(?:Error|Exception)(?:: |:?$)")
_GLUED_EXCEPTION = re.compile(
    r"(?<=[.)\]^])(?<!torch\.)(?<!cuda\.)(?=(?:torch\.)?[A-Z][A-Za-z]{2,40}Error: )"
)
_LOG_LEVEL = re.compile(
    r"(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL|Epoch|Step|Loss|Train(?:ing)?)\b"
)
_NO_ERROR = re.compile(r"DEBUG|INFO|WARN")
_CHAINS = ("During handling of the above exception", "The above exception was the direct cause")
_NUMBERED = re.compile(r"[A-Za-z]*\d\w*")
_SENTENCE = re.compile(r"[A-Z][a-z']*(?: \S+){3}")
# A row of a table, which may be progress.
_FIGURES = re.compile(r"(?: +[-\d.,/:%eGM]+){3,}\s*")
_NCCL_REASON = re.compile(r"nccl[A-Z]\w+: ")
_LOGGED = re.compile(r"\W{0,2}(?:DEBUG|INFO|WARN|ERROR|[EIW]?\d{2,4}[-/:]?\d\d\b|wandb: )")
_MAX_SENTENCES = 6
_MAX_PARAGRAPH_LINES = 16
_MAX_LONE_LINES = 8
_MAX_STRAY_LINES = 100
_MAX_OPEN = 256
_MAX_GAP_LINES = 30
_MAX_LINES_AFTER_A_HEADER = 20
_MAX_PREFIX_LENGTH = 200
# The first line of a traceback that no program caught holds one of these.
DEATH_MARKS = (_THREAD_HEADER, "]: Traceback")
MARKS = (_TRACEBACK, _THREAD_HEADER, _FRAME)


def may_hold_traceback(text: str) -> bool:
    return _TRACEBACK in text or _THREAD_HEADER in text or _FRAME in text


def _quotes_a_header(line: str) -> bool:
    start = line.find("Exception in thread")
    return start >= 0 and bool(is_quoted(line, start) or _LOGGED_HEADER.search(line))


def rank_of(line: str) -> int | None:
    found = _RANK.search(line, 0, _MAX_PREFIX_LENGTH)
    return int(found[1]) if found else None


def is_source(body: str) -> bool:
    """Whether a line inside a traceback is a frame or its code. rich draws them in a box."""
    return body[:1].isspace() or body.startswith(("│", "╰"))


def _exception_after_a_prefix(line: str) -> list[str]:
    found = _NAMED_EXCEPTION.search(line, 0, 2 * _MAX_PREFIX_LENGTH)
    before = line[: found.start()] if found else ""
    # A prefix ends in a mark or a number, whereas code and prose have a word there.
    if (
        not re.search(r"(?:[\])>|:-]|\d\S*) ?$", before)
        or _NO_ERROR.search(before)
        or "  " in before
    ):
        return []
    return [line[len(before) :]]


def _is_sentence(line: str) -> bool:
    """Whether a line is prose. Right after an exception, that is likely more of its message."""
    return bool(_SENTENCE.match(line)) and not _LOG_LEVEL.match(line) and not parse_progress(line)


class _OriginExtras(TypedDict, total=False):
    line: int  # of its thread's header
    waiting: bool  # only that header has come, which proves no death
    lone: bool  # it is a message with no traceback


class Origin(_OriginExtras):
    """One traceback, with those that are chained to it."""

    serial: int
    thread: str | None
    rank: int | None
    overlaps: bool  # another thread's traceback was being written at the same time
    cut_in: bool  # it began in the middle of another


class Placement(NamedTuple):
    """What a line means for the tracebacks around it."""

    body: str  # the line without its prefix
    rank: int | None = None
    inside: bool = False
    in_frames: bool = False  # a frame or its code, within an exception's message
    quoted: bool = False  # a sample holds the traceback that begins here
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
    paragraph_lines: int = 0  # how many more lines may be of a message that a blank line began
    in_frames: bool = False  # the message of the last exception has gone on with frames
    prefix: str = ""  # a pattern for what a logger or launcher puts before each line

    @property
    def unfinished(self) -> bool:
        return bool(self.open)

    @property
    def idle(self) -> bool:
        """Whether only a new traceback could make the next line part of one."""
        return self.gap is None

    @property
    def _takes_lone_messages(self) -> bool:
        """Whether no traceback has just ended, which another may still be chained to."""
        return not self.closed or bool(self.closed[-1].get("lone"))

    def latest(self, rank: int | None) -> Origin | None:
        """Return the traceback that a line of this rank most likely continues."""
        return next((o for o in reversed(self.closed) if o["rank"] == rank), None)

    def place(self, line: str, number: int = 0, in_sample: bool = False) -> Placement:
        """Read the line with this number. In a sample, a thread's header is only text."""
        rank = rank_of(line) if "]:" in line else None
        if _FRAME in line and self.open:
            self._learn_prefix(line)
        body = self._body(line)
        placement = None
        if "Traceback (" in line or "Exception in " in line or self.unnamed or not self.open:
            placement = self._opening(line, body, rank, number, in_sample)
        if not placement:
            if self.idle:
                return Placement(body, rank)
            placement = self._within(body, rank) if self.open else self._after(body, rank)
        if placement.inside:
            self.gap, self.after_colon = 0, body.rstrip().endswith(":")
        else:
            self._count_a_stray_line()
        return placement

    def follow_lone_message(self, rank: int | None, body: str) -> int | None:
        """Let later lines continue an error that has no traceback, and return its serial."""
        if not self._takes_lone_messages:
            return None
        self.closed = [{**self._origin(None, rank), "lone": True}]
        self.gap, self.after_colon = 0, body.rstrip().endswith(":")
        self.sentences, self.paragraph_lines, self.in_frames = _MAX_SENTENCES, 0, False
        return self.serial

    def _count_a_stray_line(self) -> None:
        self.gap = (self.gap or 0) + 1
        if self.gap == _MAX_LINES_AFTER_A_HEADER and self.announced:
            self.open = [origin for origin in self.open if not origin.get("waiting")]
            self.announced = 0
        if self.gap > (_MAX_STRAY_LINES if self.open else _MAX_GAP_LINES):
            self.gap, self.announced, self.unnamed, self.prefix = None, 0, 0, ""
            self.open, self.closed = [], []

    def _body(self, line: str) -> str:
        if self.prefix and (learned := re.match(self.prefix, line)):
            line = line[learned.end() :]
        usual = _PREFIX.match(line) if "[" in line or "|" in line or "+" in line else None
        return line[usual.end() :] if usual else line

    def _opening(
        self, line: str, body: str, rank: int | None, number: int, in_sample: bool
    ) -> Placement | None:
        """Place a line that begins one or more tracebacks."""
        if not (self.unnamed or may_hold_traceback(line)):
            return None
        if self.open and _RELAYED.match(body):
            return Placement(body, rank, inside=True)
        threads, torn = ([], 0) if in_sample else self._headers(line, body)
        starts = len(_START.findall(line))
        if not (threads or torn or starts):
            if self.open or not _SYNTAX_START.match(body):
                return None
            starts = 1
        # A traceback that is indented or labelled right after an exception is part of its message.
        within = self.gap == 0 and body.startswith((" ", "\t", "Original Traceback"))
        within = within or (self.gap == 0 and line.startswith((" ", "\t")))
        within = within or (self.gap == 0 and self.after_colon and self.paragraph_lines > 0)
        outer = self.latest(rank) if within and not threads else None
        new_block = not (self.open or outer or self.unnamed > torn)
        cuts_in = bool(threads and self.open and not self.announced)
        for thread in threads:
            self.open.append({**self._origin(thread, rank), "line": number, "waiting": True})
        if cuts_in:
            self.open[-1]["cut_in"] = True
        self.announced += len(threads)
        opens = self._begin(starts, rank, outer)
        del self.open[:-_MAX_OPEN]
        if (
            threads
            and len(rivals := [o for o in self.open if o["thread"] and o["rank"] == rank]) > 1
        ):
            for origin in rivals:
                origin["overlaps"] = True
        return Placement(body, rank, True, quoted=in_sample, new_block=new_block, opens=opens)

    def _headers(self, line: str, body: str) -> tuple[list[str], int]:
        """Return the threads that a line names, and how many of its headers lack a name."""
        threads, torn = [], 0
        if "Exception in thread" in line and not _quotes_a_header(line):
            threads, torn = _THREAD.findall(line), len(_TORN_HEADER.findall(line))
        if self.unnamed and (late := _TORN_NAME.match(body)):
            threads.insert(0, late[1])
            self.unnamed -= 1
        self.unnamed += torn
        return threads, torn

    def _begin(self, starts: int, rank: int | None, outer: Origin | None) -> tuple[Origin, ...]:
        """Read this many "Traceback" lines, and return the tracebacks that they prove."""
        begun = []
        if starts and self.announced:
            begun = [origin for origin in self.open if origin.pop("waiting", False)]
        for _ in range(starts):
            if self.announced:
                self.announced -= 1
            elif outer:
                self.open.append(outer)
            else:
                begun.append(self._origin(None, rank))
                self.open.append(begun[-1])
        return tuple(begun)

    def _learn_prefix(self, frame: str) -> None:
        """Take what stands before a frame for the prefix of each line. Its numbers may vary."""
        text = frame[: frame.index(_FRAME)].rstrip()
        if not text or len(text) > _MAX_PREFIX_LENGTH or _PREFIX.fullmatch(f"{text} "):
            return
        if not (self.prefix and re.match(self.prefix, frame)):
            words = map(re.escape, _NUMBERED.split(text.lstrip()))
            self.prefix = " *" + r"[A-Za-z]*\d\w*".join(words) + " ?"

    def _origin(self, thread: str | None, rank: int | None) -> Origin:
        self.serial += 1
        return Origin(serial=self.serial, thread=thread, rank=rank, overlaps=False, cut_in=False)

    def _within(self, body: str, rank: int | None) -> Placement:
        if not body or (is_source(body) and (len(self.open) == 1 or "Error: " not in body)):
            return Placement(body, rank, True)
        if body.startswith(_CHAINS):
            return self._chain(body, rank)
        parts = _GLUED_EXCEPTION.split(body, len(self.open)) if len(self.open) > 1 else [body]
        found = [part for part in parts if _EXCEPTION.match(part) and not _LOG_LEVEL.match(part)]
        if not (found := found or _exception_after_a_prefix(body)):
            # A line that is neither a frame nor an exception comes from another thread.
            return Placement(body, rank, is_source(body))
        exceptions = tuple([(self._close(rank), text) for text in found[: len(self.open)]])
        return Placement(body, rank, True, exceptions=exceptions)

    def _close(self, rank: int | None) -> Origin:
        origin = self.open[0]
        if len(self.open) > 1:
            own = [o for o in self.open if o["rank"] == rank] or self.open
            # A thread that took the GIL from another tends to keep it to the end of its traceback.
            origin = next((o for o in reversed(own) if o["cut_in"]), own[0])
        self.open.remove(origin)
        self.closed = [o for o in self.closed[-_MAX_OPEN:] if o["rank"] != origin["rank"]]
        self.closed.append(origin)
        self.sentences, self.paragraph_lines, self.in_frames = 0, 0, False
        self.announced = min(self.announced, len(self.open))
        return origin

    def _after(self, body: str, rank: int | None) -> Placement:
        if body.startswith(_CHAINS):
            return self._chain(body, rank)
        if self.closed and self.closed[-1].get("lone"):
            self.sentences += 1
        if (
            self.gap
            or self.sentences > _MAX_SENTENCES + _MAX_LONE_LINES
            or _FIGURES.fullmatch(body)
        ):
            return Placement(body, rank)
        indented, text = body[:1].isspace() or not body, body.lstrip()
        is_exception = bool(_NAMED_EXCEPTION.match(text) or _NCCL_REASON.match(text))
        self.in_frames = indented and not is_exception and (self.in_frames or text[:6] == 'File "')
        if self.after_colon and not text and not self.sentences:
            self.paragraph_lines, self.sentences = _MAX_PARAGRAPH_LINES, 1
        if indented or self.after_colon or body.startswith(BOILERPLATE) or WHAT in body:
            return Placement(body, rank, not parse_progress(body), self.in_frames)
        if self.paragraph_lines and not _LOGGED.match(body) and not parse_progress(body):
            self.paragraph_lines -= 1
            return Placement(body, rank, True)
        if self.sentences < _MAX_SENTENCES and (is_exception or _is_sentence(body)):
            self.sentences += 1
            return Placement(body, rank, True)
        return Placement(body, rank)

    def _chain(self, body: str, rank: int | None) -> Placement:
        rejoins = not self.open
        if earlier := self.latest(rank):
            self.open = [*self.open, earlier][-_MAX_OPEN:]
            self.announced += 1
        return Placement(body, rank, True, rejoins=rejoins)

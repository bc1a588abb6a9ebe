"""A cache of what each run and queued launch was, so that commands open only a few records.

It holds only facts that never change for an id, and each use compares it with the folders'
listings. So it stays right whoever writes or removes records, and it is rebuilt if it is damaged.
"""

from __future__ import annotations

import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common.files import DamagedRecord, parse_record, read_record, replacing, write_record
from ..common.messages import Member
from . import formats
from .workspace import Workspace

# While the queue has a file of this name and a number, no record from that number on counts.
DRAFT = ".draft-"


class Summary(NamedTuple):
    tag: str
    session: str
    release: str
    gpus: list[int] | None
    member: Member | None

    def belongs(self, tag: str | None, group: str | None) -> bool:
        """Whether it has this tag or, when no tag is given, was launched on this group."""
        if tag:
            return self.tag == tag
        return not group or bool(self.member and self.member["group"] == group)


class Index:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._path = workspace.private / "index"
        self._turns_path = workspace.private / "turns.json"
        self._listed: object = None
        self._unread: set[str] = set()
        self._turns: dict[str, list[int]] = {}
        self.runs: list[str] = []  # the most recently started first
        self.queue: list[str] = []  # the newest first
        self.summaries = self._read()  # it lacks the ids whose record was never readable

    @classmethod
    def of(cls, workspace: Workspace) -> Index:
        """Return the workspace's index, up to date."""
        if workspace.root not in _OPEN:
            _OPEN[workspace.root] = cls(workspace)
        _OPEN[workspace.root]._refresh()
        return _OPEN[workspace.root]

    def where(self, ids: list[str], wanted: Callable[[Summary], bool]) -> Iterator[str]:
        """Yield the ids that are wanted, and those that may be since nothing is known of them."""
        return (one for one in ids if not (known := self.summaries.get(one)) or wanted(known))

    def known(self, ids: list[str]) -> Iterator[Summary]:
        return filter(None, map(self.summaries.get, ids))

    def turn(self, run_id: str) -> list[int]:
        """Return what orders runs by their start."""
        return self._turns.get(run_id) or [number_of(run_id), 0]

    def note_start(self, run_id: str) -> None:
        """Record it if a queued run starts after runs with higher numbers than its own."""
        number, later = self.turn(self.runs[0]) if self.runs else (0, 0)
        if number > number_of(run_id):
            kept = {one: self._turns[one] for one in self.runs if one in self._turns}
            write_record(self._turns_path, {"turns": {**kept, run_id: [number, later + 1]}})

    def _refresh(self) -> None:
        workspace = self._workspace
        # The queue is listed first, since a queued launch may become a run meanwhile.
        queue, runs = _names(workspace.queue), _names(workspace.records)
        stamp = None
        with suppress(OSError):
            info = self._turns_path.stat()
            stamp = info.st_ino, info.st_mtime_ns, info.st_size
        if (queue, runs, stamp) != self._listed:
            self._listed = queue, runs, stamp
            record = read_record(self._turns_path, shape=formats.TURNS)
            self._turns = record["turns"] if record else {}
            self.queue = sorted({*_ids(queue)} - {*drafts(queue)}, key=number_of, reverse=True)
            self.runs = sorted(_ids(runs), key=self.turn if record else number_of, reverse=True)
            self._unread = {*self.queue, *self.runs}
            for gone in self.summaries.keys() - self._unread:
                del self.summaries[gone]
            self._unread -= self.summaries.keys()
        if found := {one: known for one in self._unread if (known := self._summarize(one))}:
            self.summaries |= found
            self._unread -= found.keys()
            self._write()

    def _summarize(self, run_id: str) -> Summary | None:
        for path, shape in (
            (self._workspace.records / run_id / "run.json", formats.RUN),
            (self._workspace.queue / f"{run_id}.json", formats.QUEUE_ENTRY),
        ):
            with suppress(DamagedRecord):  # it is named when a command wants this very record
                if record := parse_record(path, 1, {**shape, "id": run_id}):
                    return Summary._make(map(record.get, Summary._fields))
        return None

    def _read(self) -> dict[str, Summary]:
        with suppress(OSError):
            header, _, body = self._path.read_bytes().partition(b"\n")
            if header == _header(body):
                ids, *columns = json.loads(body)
                return dict(zip(ids, map(Summary._make, zip(*columns))))
        return {}

    def _write(self) -> None:
        body = json.dumps([list(self.summaries), *zip(*self.summaries.values())]).encode()
        with suppress(OSError), replacing(self._path) as file:  # the disk may be full
            file.write(_header(body) + b"\n" + body)


_OPEN: dict[Path, Index] = {}


def new_run_ids(workspace: Workspace) -> Iterator[str]:
    """Yield new ids: a counter, which orders runs whatever the clock does, and a random part."""
    index = Index.of(workspace)
    last = max(map(number_of, [*index.runs, *index.queue]), default=0)
    return (f"{number}-{os.urandom(8).hex()}" for number in itertools.count(last + 1))


def ids_in(folder: Path) -> list[str]:
    return _ids(_names(folder))


def drafts(names: list[str]) -> list[str]:
    """Return the ids in a listing of the queue that belong to a sweep that is not whole."""
    marks = [int(name.removeprefix(DRAFT)) for name in names if name.startswith(DRAFT)]
    return [one for one in _ids(names) if number_of(one) >= min(marks)] if marks else []


def number_of(run_id: str) -> int:
    return int(run_id.partition("-")[0])


def _names(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def _ids(names: list[str]) -> list[str]:
    return [name.removesuffix(".json") for name in names if name.partition("-")[0].isdecimal()]


def _header(body: bytes) -> bytes:
    """Return the columns and a checksum. An index that starts otherwise is not used."""
    return f"{' '.join(Summary._fields)} {zlib.crc32(body)}".encode()

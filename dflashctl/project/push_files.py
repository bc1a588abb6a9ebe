"""The local files that `push` sends: list them, and read them into frames."""

import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.agent.common.hashing import chunks_of, stamp_of
from dflashctl.agent.common.requests import Missed

MAX_PATHS = 200_000
_FRAME_BYTES = 1 << 18
_MAX_PIECES = 500
# Some file systems keep times this coarsely, so a newer file can change and keep its stamp.
_SETTLED_SECONDS = 2


class LocalFile(NamedTuple):
    path: str  # from the destination
    size: int
    stamp: int
    settled: bool


class Start(NamedTuple):
    """The part of a file that the host has already."""

    size: int
    digest: "hashlib._Hash"


@dataclass
class Sources:
    """Everything under some local paths. A link is followed to a file, or if it is named."""

    tops: dict[str, str] = field(default_factory=dict)  # each path by its last name
    folders: list[str] = field(default_factory=list)
    files: list[LocalFile] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    missed: list[Missed] = field(default_factory=list)

    def local(self, path: str) -> str:
        top, slash, rest = path.partition("/")
        return self.tops[top] + slash + rest

    def add(self, path: str, follow: bool = False) -> None:
        pending = [path]
        while pending:
            name = pending.pop()
            local = self.local(name)
            try:
                info = os.stat(local)
                if stat.S_ISREG(info.st_mode):
                    settled = abs(time.time() - info.st_ctime) > _SETTLED_SECONDS
                    self.files.append(LocalFile(name, info.st_size, stamp_of(info), settled))
                elif stat.S_ISDIR(info.st_mode) and (
                    (follow and name == path) or not os.path.islink(local)
                ):
                    inside = sorted(os.listdir(local), reverse=True)
                    pending += [f"{name}/{one}" for one in inside if not _is_ours(one)]
                    self.folders.append(name)
                else:
                    self.left_out.append(name)
            except OSError as error:
                self.missed.append(unreadable(name, error))
            if len(self.files) + len(self.folders) + len(pending) > MAX_PATHS:
                raise CheckFailed(
                    f"one push takes at most {MAX_PATHS:,} files and folders",
                    "push them in several parts, or pack them into an archive first",
                )

    def hash_start(self, path: str, size: int, advance: Callable[[int], None]) -> Start:
        digest = hashlib.sha256()
        with open(self.local(path), "rb", buffering=0) as file:
            for chunk in chunks_of(file.read, size):
                digest.update(chunk)
                advance(len(chunk))
        return Start(size, digest)


def list_sources(paths: Sequence[str]) -> Sources:
    if not paths or not all(paths):
        raise UsageError("there is nothing to push", "name a file or a folder")
    sources = Sources()
    for path in paths:
        name = os.path.basename(os.path.abspath(path))
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise UsageError(f"{path} is not a file or a folder on this machine", "check the path")
        if not name or _is_ours(name):
            raise UsageError(f"{path} cannot be pushed by that name", "name what is inside it")
        if not os.path.samefile(other := sources.tops.setdefault(name, path), path):
            raise UsageError(
                f"{other} and {path} would both land as {name}",
                "push them one at a time, each with its own --to",
            )
    for name in sources.tops:
        sources.add(name, follow=True)
    return sources


def unreadable(path: str, error: OSError) -> Missed:
    return {"path": path, "reason": f"{error.strerror} on this machine"}


def frames(
    sources: Sources, files: Iterable[LocalFile], starts: dict[str, Start], missed: list[Missed]
) -> Iterator[tuple[bytes, int]]:
    """Yield the frames of RECEIVE_FILES, each with the number of content bytes in it."""
    pieces: list[object] = []
    chunks: list[bytes] = []
    size = 0

    def frame() -> bytes:
        return b"".join([json.dumps(pieces).encode(), b"\n", *chunks])

    for file in files:
        try:
            for piece, chunk in _pieces(sources.local(file.path), file, starts.get(file.path)):
                pieces.append(piece)
                chunks.append(chunk)
                size += len(chunk)
                if size >= _FRAME_BYTES or len(pieces) >= _MAX_PIECES:
                    yield frame(), size
                    pieces, chunks, size = [], [], 0
        except OSError as error:
            missed.append(unreadable(file.path, error))
    yield frame(), size


def _pieces(local: str, file: LocalFile, start: Start | None) -> Iterator[tuple[object, bytes]]:
    """Read a file. If it has changed since it was listed, it never gets its last piece."""
    offset, digest = start or (0, hashlib.sha256())
    with open(local, "rb", buffering=0) as stream:
        if offset:
            stream.seek(offset)
        while True:
            chunk = stream.read(min(_FRAME_BYTES, file.size - offset))
            info, end = os.stat(local), offset + len(chunk)
            if stamp_of(info) != file.stamp or (not chunk and end < file.size):
                return
            digest.update(chunk)
            sha256 = digest.hexdigest() if end == file.size else None
            mode = info.st_mode & 0o777 | 0o600
            yield (file.path, offset, len(chunk), mode, info.st_mtime_ns, sha256), chunk
            if sha256:
                return
            offset = end


def _is_ours(name: str) -> bool:
    """Whether this is a local workspace, or what an interrupted transfer has left."""
    return name == ".dflashctl" or name.startswith(".dflashctl-")

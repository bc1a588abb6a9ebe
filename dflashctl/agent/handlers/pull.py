"""The host's half of `pull`: list files of a tag's folder, and send what the laptop lacks."""

from __future__ import annotations

import errno
import fnmatch
import glob
import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import IO

from ..common import requests
from ..common.errors import CheckFailed
from ..common.files import is_temporary
from ..common.hashing import chunks_of, hash_start
from ..common.requests import Missed, Output, Outputs, OutputsQuery, Wanted
from ..common.text import some
from ..store.checkout import Checkout
from ..store.context import Context, handles
from ..store.lookup import latest_run, outputs_tag
from ..store.tag_files import require_not_removed

MAX_FILES = 200_000
_LOST_AND_FOUND = "lost+found"


@handles(requests.LIST_OUTPUTS)
def list_outputs(context: Context, query: OutputsQuery) -> Outputs:
    workspace, tag = context.workspace, outputs_tag(context, query["tag"])
    folder = workspace.tag_folder(tag)
    if not folder.is_dir() and (run := latest_run(context, tag)):
        require_not_removed(run, "folder")
    checkout, paths = Checkout(context, folder), query["paths"]
    if not paths and not query["log"]:
        paths = [path.rstrip("/") for path in checkout.outputs()] + checkout.rewritten()
    listing, unmatched = _Listing(folder), []
    for path in paths:
        named = not query["paths"] or listing.may_exist(path)
        matches = [path] if named else sorted(listing.matches(path))
        unmatched += [] if matches else [path]
        for match in matches:
            # A link to a folder is entered only when it is named: it may lead to a whole dataset.
            listing.add(match, follow=bool(query["paths"] and named))
    if query["log"]:
        listing.add_file(workspace.log(tag).name, workspace.log(tag))
    if listing.left_out:
        context.notice(f"left out {some(listing.left_out)}: no plain file; name a link to enter it")
    for name in [name for name in listing.missed if name.rpartition("/")[2] == _LOST_AND_FOUND]:
        if name not in query["paths"]:
            context.notice(f"left out {name}, the file system's own: {listing.missed.pop(name)}")
    context.kept["outputs"] = listing.sources
    return {
        "tag": tag,
        "generation": checkout.generation,
        "files": list(listing.files.values()),
        "unmatched": unmatched,
        "missed": [{"path": name, "reason": why} for name, why in listing.missed.items()],
    }


@handles(requests.SEND_OUTPUTS)
def send_outputs(context: Context, wanted: list[Wanted]) -> None:
    for one in wanted:
        try:
            with context.kept["outputs"][one["path"]].open("rb", buffering=0) as file:
                _send(context, one, file)
        except FileNotFoundError:  # a job removes its old checkpoints
            context.emit(requests.FILE_GONE, one["path"])
        except ConnectionError:
            raise
        except OSError as error:
            context.emit(requests.FILE_UNREADABLE, Missed(path=one["path"], reason=_reason(error)))


class _Listing:
    """The files under some paths, at any depth. What cannot be read is noted, and passed over."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files: dict[str, Output] = {}
        self.sources: dict[str, Path] = {}
        self.left_out: list[str] = []
        self.missed: dict[str, str] = {}

    def may_exist(self, name: str) -> bool:
        try:
            os.lstat(self._folder / name)
        except OSError as error:
            return isinstance(error, PermissionError) and glob.escape(name) == name
        return True

    def matches(self, pattern: str) -> set[str]:
        """Expand a glob, but never let a wildcard lead through a symlink."""
        found, pending = set(), [("", pattern.split("/"))]
        while pending:
            prefix, (head, *rest) = pending.pop()
            is_wild = glob.escape(head) != head
            if head == "**" and rest:
                pending.append((prefix, rest))
            for name in fnmatch.filter(self._names(prefix.rstrip("/") or "."), head):
                path = prefix + name
                if name.startswith(".") and not head.startswith("."):
                    continue
                if not rest:
                    found.add(path)
                elif self._is_folder(path, follow=not is_wild):
                    pending.append((f"{path}/", [head, *rest] if head == "**" else rest))
        return found

    def add(self, top: str, follow: bool) -> None:
        pending = [top]
        while pending:
            name = pending.pop()
            if self._is_folder(name, follow and name == top):
                inside = sorted(filterfalse(is_temporary, self._names(name)), reverse=True)
                pending += [posixpath.normpath(f"{name}/{one}") for one in inside]
            else:
                self.add_file(name, self._folder / name)

    def add_file(self, name: str, path: Path) -> None:
        with self._noting(name):
            if not path.is_file():
                self.left_out += [name] if os.path.lexists(path) else []
                return
            self.files[name], self.sources[name] = _described(name, path.stat()), path
        _check_count(len(self.files))

    def _names(self, folder: str) -> list[str]:
        with self._noting(folder):
            return os.listdir(self._folder / folder)
        return []

    def _is_folder(self, name: str, follow: bool) -> bool:
        path = self._folder / name
        with self._noting(name):
            return (follow or not path.is_symlink()) and path.is_dir()
        return False

    @contextmanager
    def _noting(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            self.missed[name] = _reason(error)


def _reason(error: OSError) -> str:
    if error.errno == errno.ENAMETOOLONG:
        return "its path is too long for the host to open; move it to a shorter one"
    return f"{error.strerror} on the host"


def _send(context: Context, wanted: Wanted, file: IO[bytes]) -> None:
    before = os.fstat(file.fileno())
    output = _described(wanted["path"], before)
    size, offset = before.st_size, wanted["offset"]
    if wanted["whole"] and hash_start(file, size).hexdigest() == wanted["whole"]:
        context.emit(requests.FILE_UNCHANGED, output)
        return
    digest = hash_start(file, offset)
    if offset > size or digest.hexdigest() != wanted["start"]:
        digest, offset = hash_start(file, 0), 0
    context.emit(requests.FILE_BEGINS, (output, offset))
    for chunk in chunks_of(file.read, size - offset):
        digest.update(chunk)
        context.channel.send(chunk)
    after = os.fstat(file.fileno())
    # A log that only grew is sent as it was. A file that was rewritten fails the hash check.
    if (after.st_size, after.st_mtime_ns) != (size, before.st_mtime_ns):
        digest = hash_start(file, size)
    context.emit(requests.FILE_ENDS, digest.hexdigest())


def _described(name: str, info: os.stat_result) -> Output:
    runs = bool(info.st_mode & stat.S_IXUSR)
    return {"path": name, "size": info.st_size, "modified": info.st_mtime_ns, "executable": runs}


def _check_count(files: int) -> None:
    if files > MAX_FILES:
        raise CheckFailed(
            f"one pull takes at most {MAX_FILES:,} files",
            "name fewer, or pack them first: dflashctl exec -- tar cf all.tar FOLDER",
        )

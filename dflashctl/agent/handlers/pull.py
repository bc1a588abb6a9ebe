"""The host's half of `pull`: list files of a tag's folder, and send what the laptop lacks."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path
from typing import IO

from ..common import requests
from ..common.errors import CheckFailed
from ..common.files import is_temporary
from ..common.hashing import chunks_of, hash_start
from ..common.requests import Output, Outputs, OutputsQuery, Wanted
from ..common.text import some
from ..store.checkout import Checkout
from ..store.context import Context, handles
from ..store.lookup import outputs_tag

MAX_FILES = 200_000


@handles(requests.LIST_OUTPUTS)
def list_outputs(context: Context, query: OutputsQuery) -> Outputs:
    workspace, tag = context.workspace, outputs_tag(context, query["tag"])
    folder = workspace.tag_folder(tag)
    paths = query["paths"]
    if not paths and not query["log"]:
        checkout = Checkout(context, folder)
        paths = [path.rstrip("/") for path in checkout.outputs()] + checkout.rewritten()
    sources: dict[str, Path] = {}
    unmatched, left_out = [], []
    for path in paths:
        named = [str(folder / path)] if os.path.lexists(folder / path) else []
        matches = named or sorted(set(_matches(str(folder), path.split("/"))))
        unmatched += [] if matches else [path]
        for match in matches:
            # A link to a folder is entered only when it is named: it may lead to a whole dataset.
            for file in _walk(Path(match), follow=bool(query["paths"] and named)):
                name = file.relative_to(folder).as_posix()
                if file.is_file():
                    sources[name] = file
                else:
                    left_out.append(name)
                _check_count(len(sources))
    if query["log"]:
        sources[workspace.log(tag).name] = workspace.log(tag)
    if left_out:
        context.notice(f"left out {some(left_out)}: no plain file; name a link to enter it")
    context.kept["outputs"] = sources
    files = [_described(name, info) for name, p in sources.items() if (info := _stat(p))]
    return {"tag": tag, "files": files, "unmatched": unmatched}


@handles(requests.SEND_OUTPUTS)
def send_outputs(context: Context, wanted: list[Wanted]) -> None:
    for one in wanted:
        try:
            file = context.kept["outputs"][one["path"]].open("rb", buffering=0)
        except FileNotFoundError:  # a job removes its old checkpoints
            context.emit(requests.FILE_GONE, one["path"])
            continue
        with file:
            _send(context, one, file)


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


def _matches(folder: str, parts: list[str]) -> Iterator[str]:
    """Expand a glob, but never let a wildcard lead through a symlink."""
    head, *rest = parts
    found = glob.glob(f"{glob.escape(folder)}/{head}")
    if not rest:
        yield from found
        return
    if head == "**":
        yield from _matches(folder, rest)
    for path in filter(os.path.isdir, found):
        if not (os.path.islink(path) and glob.escape(head) != head):
            yield from _matches(path, parts if head == "**" else rest)


def _walk(path: Path, follow: bool) -> Iterator[Path]:
    if not path.is_dir() or (path.is_symlink() and not follow):
        yield path
    else:
        for name in sorted(filterfalse(is_temporary, os.listdir(path))):
            yield from _walk(path / name, follow=False)


def _stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _described(name: str, info: os.stat_result) -> Output:
    runs = bool(info.st_mode & stat.S_IXUSR)
    return {"path": name, "size": info.st_size, "modified": info.st_mtime_ns, "executable": runs}


def _check_count(files: int) -> None:
    if files > MAX_FILES:
        raise CheckFailed(
            f"one pull takes at most {MAX_FILES:,} files",
            "name fewer, or pack them first: dflashctl exec -- tar cf all.tar FOLDER",
        )

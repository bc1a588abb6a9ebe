"""Hash the selected files and run the checks that can refuse them, each only when it changed."""

import hashlib
import os
import re
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dflashctl import __version__
from dflashctl.agent.common.hashing import CHUNK
from dflashctl.agent.common.manifest import Manifest
from dflashctl.config.cache import JsonCache
from dflashctl.config.load import HostConfig
from dflashctl.project.checks.data import check_yaml
from dflashctl.project.checks.faults import Fault
from dflashctl.project.checks.python import check_python, is_python
from dflashctl.project.checks.shell import check_shell, is_shell
from dflashctl.project.listing import patterns
from dflashctl.project.selection import select, unreadable

MAX_CHECKED_BYTES = 5_000_000

# A file this new is not cached, since it could change again within one timestamp.
_SETTLED_SECONDS = 2


@dataclass(frozen=True)
class Scan:
    files: Manifest
    python_files: int
    faults: list[Fault]
    warnings: list[Fault]  # only those found while hashing; `find_warnings` adds the rest
    left_out: list[str]
    named: set[str]
    unchecked: set[str]
    partial: bool  # these are only some of a release's files


class _Read(NamedTuple):
    sha256: str
    size: int
    script: bool
    python: bool
    fault: Fault | None


def scan(config: HostConfig, paths: Sequence[Path] = ()) -> Scan:
    selection = select(config, paths)
    try:
        with JsonCache("scan", str(config.root), sys.version, __version__) as cache:
            read = {p: _look_up(cache, config.root, p, info) for p, info in selection.files.items()}
        found = [file.fault for file in read.values() if file.fault]
        found += _check_recipes(config, read)
    except OSError as error:
        raise unreadable(error) from None
    files: Manifest = {}
    for path, file in read.items():
        # Windows has no executable bit, so there a `#!` line stands for it.
        runs = file.script if os.name == "nt" else bool(selection.files[path].st_mode & 0o100)
        files[path] = {"sha256": file.sha256, "size": file.size, "executable": runs}
    unchecked = set()
    if config.settings.unchecked:
        unchecked = set(filter(patterns("unchecked", config.settings.unchecked).match_file, files))
    found = [one for one in found if one["file"] not in unchecked]
    return Scan(
        files=files,
        python_files=sum(file.python for file in read.values()),
        faults=[one for one in found if one["severity"] == "error"],
        warnings=[one for one in found if one["severity"] == "warning"],
        left_out=selection.left_out,
        named=selection.named,
        unchecked=unchecked,
        partial=bool(paths),
    )


def _check_recipes(config: HostConfig, read: dict[str, _Read]) -> list[Fault]:
    """Refuse broken YAML that `command` names. Elsewhere it may be a fixture or a draft."""
    named = re.findall(r"[^\s\"'=]+\.ya?ml\b", config.settings.command or "")
    paths = sorted({name.removeprefix("./") for name in named} & read.keys())
    small = (path for path in paths if read[path].size <= MAX_CHECKED_BYTES)
    found = (check_yaml(path, (config.root / path).read_bytes()) for path in small)
    return [{**one, "severity": "error"} for one in found if one]


def _look_up(cache: JsonCache, root: Path, path: str, info: os.stat_result) -> _Read:
    stamp = f"{info.st_size} {info.st_mtime_ns} {info.st_ctime_ns} {info.st_ino}"
    if (known := cache.known.get(path)) and known[0] == stamp:
        return _Read._make(known[1])
    settled = time.time() - max(info.st_mtime, info.st_ctime) > _SETTLED_SECONDS
    read = _read(root, path, info.st_size)
    if settled:
        cache.note(path, [stamp, read])
    return read


def _read(root: Path, path: str, expected_size: int) -> _Read:
    """Check and hash a file in one read, so that both see the same bytes."""
    with (root / path).open("rb") as file:
        head = file.read(256)
        python = is_python(path, head)
        shell = is_shell(path, head) and expected_size <= MAX_CHECKED_BYTES
        data = head + file.read() if python or shell else head
        digest, size = hashlib.sha256(data), len(data)
        while chunk := file.read(CHUNK):
            digest.update(chunk)
            size += len(chunk)
    found = check_python(path, data) if python else check_shell(path, data) if shell else None
    return _Read(digest.hexdigest(), size, head.startswith(b"#!"), python, found)

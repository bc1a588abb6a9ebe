"""Hash and check the selected files, each only when it has changed."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from dflashctl import __version__
from dflashctl.agent.manifest import Manifest
from dflashctl.agent.storage import CHUNK, replacing
from dflashctl.config.load import HostConfig
from dflashctl.project.checks import Fault, check_python, is_python
from dflashctl.project.selection import select, unreadable

# A file this new could change again without its times moving.
_SETTLED_SECONDS = 2


@dataclass(frozen=True)
class Scan:
    files: Manifest
    python_files: int
    faults: list[Fault]
    left_out: list[str]


class _Known(TypedDict):
    stamp: list[int]
    sha256: str
    size: int
    script: bool
    python: bool
    fault: Fault | None


def scan(config: HostConfig, paths: Sequence[Path] = ()) -> Scan:
    selection = select(config, paths)
    cache = _Cache(config.root)
    try:
        known = {path: cache.look_up(path, info) for path, info in selection.files.items()}
    except OSError as error:
        raise unreadable(error) from None
    cache.save()
    files: Manifest = {}
    for path, info in selection.files.items():
        # Windows has no run bit, so there a `#!` line stands for it.
        runs = known[path]["script"] if os.name == "nt" else bool(info.st_mode & 0o100)
        files[path] = {
            "sha256": known[path]["sha256"],
            "size": known[path]["size"],
            "executable": runs,
        }
    return Scan(
        files=files,
        python_files=sum(file["python"] for file in known.values()),
        faults=[file["fault"] for file in known.values() if file["fault"]],
        left_out=selection.left_out,
    )


class _Cache:
    """It only saves time, so one that cannot be read or written is done without."""

    def __init__(self, root: Path) -> None:
        self._root = root
        key = hashlib.sha256(os.fsencode(f"{root} {sys.version} {__version__}")).hexdigest()[:16]
        folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self._path = Path(folder, "dflashctl", f"{key}.json")
        self._known: dict[str, _Known] = {}
        self._changed = False
        with suppress(OSError, ValueError):
            self._known = json.loads(self._path.read_bytes())

    def look_up(self, path: str, info: os.stat_result) -> _Known:
        stamp = [info.st_size, info.st_mtime_ns, info.st_ctime_ns, info.st_ino]
        known = self._known.get(path)
        if known and known["stamp"] == stamp:
            return known
        settled = time.time() - max(info.st_mtime, info.st_ctime) > _SETTLED_SECONDS
        known = self._read(path, stamp)
        if settled:
            self._known[path], self._changed = known, True
        return known

    def save(self) -> None:
        if self._changed:
            with suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(self._path) as file:
                    file.write(json.dumps(self._known).encode())

    def _read(self, path: str, stamp: list[int]) -> _Known:
        """One pass, so the bytes that were checked are the bytes that were hashed."""
        with (self._root / path).open("rb") as file:
            head = file.read(256)
            python = is_python(path, head)
            data = head + file.read() if python else head
            digest, size = hashlib.sha256(data), len(data)
            while chunk := file.read(CHUNK):
                digest.update(chunk)
                size += len(chunk)
        return {
            "stamp": stamp,
            "sha256": digest.hexdigest(),
            "size": size,
            "script": head.startswith(b"#!"),
            "python": python,
            "fault": check_python(path, data) if python else None,
        }

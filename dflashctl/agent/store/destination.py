"""The folder that `push` writes into. A file gets its name there once it is whole and on disk."""

from __future__ import annotations

import ctypes
import hashlib
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..common.errors import HostError, UsageError
from ..common.hashing import CHUNK, hash_file, stamp_of
from ..common.requests import Placed, PushSurvey
from ..system.paths import require_space
from .workspace import Workspace

_PRIVATE = ".dflashctl"


class Arrived(NamedTuple):
    path: str
    partial: str
    sha256: str


class Destination:
    """Its methods take paths that start at the folder, and need the folder's lock."""

    def __init__(self, workspace: Workspace, folder: Path) -> None:
        self.folder = Path(os.path.realpath(folder))
        self._root, self._tags = map(os.path.realpath, (workspace.root, workspace.tags))
        self._own = {*map(os.path.realpath, (workspace.old_logs, workspace.saved))}
        # A lock on a network folder holds within one machine only, so each has its own partials.
        self.staging = self.folder / f".dflashctl-push-{os.getuid()}-{os.uname().nodename}"
        for above in (self.folder, *self.folder.parents):
            is_private = above.name == _PRIVATE and (above / "workspace.json").exists()
            if is_private or str(above) in self._own or self._is_log(str(above)):
                raise _reserved(str(above))

    def partial(self, path: str) -> str:
        return f"{self.staging}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:32]}"

    def survey(self, paths: Iterable[str]) -> PushSurvey:
        found = PushSurvey(files={}, partials={}, obstacles={})
        partials, disk = self.partials(), self.folder.stat().st_dev
        base, absent = str(self.folder).rstrip("/"), set()
        for path in paths:
            target = f"{base}/{path.rstrip('/')}"
            parent = target.rpartition("/")[0]
            is_tag = parent == self._tags and not (path.endswith("/") and os.path.isdir(target))
            if is_tag or target in self._own or self._is_log(target):
                raise _reserved(target)
            if partials and (size := partials.get(self.partial(path))):
                found["partials"][path] = size
            if parent in absent:
                absent.add(target)
                continue
            try:
                info = os.lstat(target)
            except (FileNotFoundError, NotADirectoryError):
                absent.add(target)
                continue
            except OSError as error:
                found["obstacles"][path] = f"{error.strerror} on the host"
                continue
            if obstacle := _obstacle(info, path.endswith("/"), disk):
                found["obstacles"][path] = obstacle
            elif not path.endswith("/"):
                found["files"][path] = (info.st_size, stamp_of(info))
        return found

    def partials(self) -> dict[str, int]:
        """Return the size of each partial file. Small ones are not worth resuming, so they go."""
        if not os.path.lexists(self.staging):
            return {}
        if not stat.S_ISDIR(self.staging.lstat().st_mode):
            raise HostError(f"{self.staging} is not a folder that a push made", "move it away")
        sizes = {entry.path: entry.stat().st_size for entry in os.scandir(self.staging)}
        for path in [path for path, size in sizes.items() if size < CHUNK]:
            os.unlink(path)
            del sizes[path]
        return sizes

    def prepare(self, folders: list[str], files: int, size: int) -> None:
        """Refuse what the disk has no room for, and make the folders."""
        folders = [name for name in folders if not os.path.isdir(f"{self.folder}/{name}")]
        disk, entries = os.statvfs(self.folder), files + len(folders)
        # Each file wastes half a block on average. Network disks report blocks of a megabyte.
        require_space(self.folder, size + entries * min(disk.f_frsize, 4096) // 2)
        if disk.f_files and disk.f_favail <= entries:  # btrfs has no fixed number
            raise HostError(
                f"the disk at {self.folder} has {disk.f_favail:,} free inodes, "
                f"and needs {entries + 1:,}",
                "remove some files there, or pack these into an archive",
            )
        self.staging.mkdir(mode=0o700, exist_ok=True)
        for name in folders:
            (self.folder / name).mkdir(exist_ok=True)

    def sync(self) -> None:
        """Write the whole disk's changes out. An fsync for each small file takes far longer."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(self.folder))
        finally:
            os.close(descriptor)

    def place(self, files: Iterable[Arrived], force: bool) -> Placed:
        placed = Placed(stamps={}, missed=[])
        for path, partial, sha256 in files:
            target = f"{self.folder}/{path}"
            try:
                if force or not os.path.lexists(target):
                    os.rename(partial, target)
                elif os.path.isfile(target) and hash_file(Path(target)) == sha256:
                    os.unlink(partial)
                else:
                    reason = "something else has put a file there meanwhile; --force replaces it"
                    placed["missed"].append({"path": path, "reason": reason})
                    continue
                placed["stamps"][path] = stamp_of(os.lstat(target))
            except OSError as error:
                placed["missed"].append({"path": path, "reason": f"{error.strerror} on the host"})
        return placed

    def tidy(self) -> int:
        """Remove the staging folder if nothing in it can be resumed. Return the bytes that stay."""
        left = sum(self.partials().values())
        with suppress(OSError):
            self.staging.rmdir()
        return left

    def _is_log(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        return folder == self._root and name.startswith("train_") and name.endswith(".log")


def _obstacle(info: os.stat_result, for_folder: bool, disk: int) -> str | None:
    if stat.S_ISLNK(info.st_mode):
        return "the host has a link there"
    if not for_folder:
        return None if stat.S_ISREG(info.st_mode) else "the host has a folder or a device there"
    if not stat.S_ISDIR(info.st_mode):
        return "the host has a file there, and this is a folder"
    return None if info.st_dev == disk else "the host has another disk mounted there"


def _reserved(path: str) -> UsageError:
    return UsageError(
        f"{path} is reserved for dflashctl's own files",
        "name another folder with --to, such as data, or a tag's folder: runs/TAG",
    )

"""Check that a launch can make each change that follows the stop of the old run."""

from __future__ import annotations

import fcntl
import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..common.errors import HostError
from ..common.files import nearest_existing
from ..common.hashing import hash_file
from ..common.manifest import FileEntry, Manifest, parents
from ..store.checkout import Checkout
from ..store.context import Context
from ..store.runs import history
from ..system.paths import require_space, require_writable
from .caches import mount_points

_FS_IOC_GETFLAGS = 0x80086601
_ATTRIBUTES = {0x10: ("immutable", "i"), 0x20: ("append-only", "a")}
_SLOW_TO_HASH = 1 << 20
_SPARE_INODES = 20  # for a run's records, their drafts and its log
_mounts = cache(mount_points)


def check_records_and_log(context: Context, tag: str) -> None:
    workspace = context.workspace
    private = workspace.private
    folders = [workspace.root, workspace.old_logs, private, workspace.records, workspace.checkouts]
    for folder in (*folders, private / "unfinished"):
        _require_folder(folder)
    _require_room(workspace.records, 0, 0)
    files = [workspace.log(tag), private / "turns.json", private / "boots.json"]
    previous = next(history(workspace, tag), None)
    if previous and not previous.damaged:  # its record gets the old log's new name
        files.append(previous.folder / "run.json")
    for file in files:
        _require_replaceable_file(file)


def check_tag_folder(
    context: Context, folder: Path, files: Manifest, links: dict[str, Path], fresh: bool
) -> None:
    _require_folder(folder)
    checkout = Checkout(context, folder)
    written = checkout.written()
    if fresh and checkout.outputs():
        written = []  # they go with the outputs, and any that cannot be moved stay
        _require_folder(context.workspace.saved)
        _require_room(folder, len(files), sum(entry["size"] for entry in files.values()))
    linked = {name for name, to in links.items() if _is_link(folder / name, to)}
    others = {*written, *links} - files.keys() - linked
    _check_checkout(context, checkout, files, others)


def check_overlay(context: Context, folder: Path, files: Manifest) -> None:
    _require_folder(folder, "copy_to")
    _check_checkout(context, Checkout(context, folder), files, ())


def _check_checkout(
    context: Context, checkout: Checkout, files: Manifest, others: Iterable[str]
) -> None:
    """Check the files that differ, and the `others`: links to make, and what is to be removed."""
    folder = checkout.folder
    _require_replaceable_file(checkout.ledger)
    new = [path for path in files if not os.path.lexists(folder / path)]
    changed = [path for path in files.keys() - new if _may_change(folder / path, files[path])]
    touched = [*new, *changed, *others]
    for parent in {path.rpartition("/")[0] for path in touched} - {""}:
        # A file or a link where a folder belongs is moved away.
        inside = [folder / name for name in (*parents(parent), parent)]
        if obstacle := next((p for p in inside if p.is_file() or p.is_symlink()), None):
            _require_replaceable(obstacle)
        else:
            _require_folder(folder / parent)
    existing = [path for path in touched if os.path.lexists(folder / path)]
    for path in existing:
        _require_replaceable(folder / path)
    if existing:  # any that somebody has edited is saved first
        _require_folder(context.workspace.saved)
    sizes = [files[path]["size"] for path in new]
    made = {parent for path in new for parent in parents(path)}
    _require_room(folder, len(new) + len(made), sum(sizes) + max(e["size"] for e in files.values()))


def _may_change(path: Path, entry: FileEntry) -> bool:
    info = path.lstat()
    if not stat.S_ISREG(info.st_mode) or not os.access(path, os.R_OK):
        return True
    if info.st_size > _SLOW_TO_HASH:
        with suppress(HostError):
            _require_replaceable(path)
            return True
    found = hash_file(path), bool(info.st_mode & 0o100)
    return found != (entry["sha256"], entry["executable"])


def _is_link(path: Path, target: Path) -> bool:
    return path.is_symlink() and path.readlink() == target


def _require_folder(folder: Path, setting: str = "workspace") -> None:
    """Check that files can be made and renamed in this folder, which need not exist yet."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        what = "a link to nothing" if not nearest.exists() else "not a folder"
        raise HostError(
            f"cannot write into {nearest} on the host: it is {what}",
            f"move it away, or set another `{setting}`",
        )
    _require_no_attribute(nearest)
    require_writable(nearest, setting)


def _require_replaceable_file(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise HostError(f"{path} on the host is not a file", "move it away")
    _require_replaceable(path)


def _require_replaceable(path: Path) -> None:
    """Check that whatever has this name can be renamed or removed."""
    if not os.path.lexists(path):
        return
    _require_folder(path.parent)
    if not path.is_symlink():
        _require_no_attribute(path)
        if path.resolve() in _mounts():
            raise HostError(f"{path} on the host is a mount point", "unmount it")
    folder = path.parent.stat()
    if folder.st_mode & stat.S_ISVTX and os.getuid() not in (0, folder.st_uid, path.lstat().st_uid):
        raise HostError(f"{path} on the host is another user's", "have that user move it away")


def _require_no_attribute(path: Path) -> None:
    flags = 0
    with suppress(OSError):  # many file systems have no attributes
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            flags = struct.unpack_from("i", fcntl.ioctl(descriptor, _FS_IOC_GETFLAGS, bytes(8)))[0]
        finally:
            os.close(descriptor)
    for bit, (name, letter) in _ATTRIBUTES.items():
        if flags & bit:
            raise HostError(f"{path} on the host is {name}", f"run `chattr -{letter}` on it")


def _require_room(folder: Path, files: int, size: int) -> None:
    require_space(folder, size)
    folder, needed = nearest_existing(folder), files + _SPARE_INODES
    disk = os.statvfs(folder)
    if disk.f_files and disk.f_favail < needed:  # btrfs has no fixed number
        raise HostError(
            f"the disk at {folder} has {disk.f_favail:,} free inodes, and needs {needed:,}",
            "remove some files there, and try again",
        )

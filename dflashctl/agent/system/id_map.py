"""Recognize files whose owner is outside the id map of an unprivileged container.

Not even the container's root may write, chown or chmod those, so only the host can repair them.
"""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from pathlib import Path

from ..common.errors import UnmappedOwner
from ..common.files import read_text

# The kernel's own files have unmapped owners in every unprivileged container, and must keep them.
_KERNEL_FOLDERS = ("/proc", "/sys", "/dev")


def unmapped_owner(path: Path, problem: str, tree: Path | None = None) -> UnmappedOwner | None:
    """Return the error for a `problem` with this path, if an unmapped owner explains it.

    The advice is to chown only this path, or else all of `tree`.
    """
    if any(map(path.resolve().is_relative_to, _KERNEL_FOLDERS)) or not _is_unmapped(path):
        return None
    path = (tree or path).resolve()
    owner = f"{_outside_id('uid', os.getuid())}:{_outside_id('gid', os.getgid())}"
    commands = [["chown", "-R", owner] if tree else ["chown", owner]]
    if is_open_to_all(path):
        commands.append(["chmod", "+t"])
    return UnmappedOwner(
        f"{problem}: its owner is outside the id map of this unprivileged container, "
        f"whose user is {owner} on the Proxmox host",
        str(path),
        commands,
    )


def with_unmapped_owner(error: Exception) -> UnmappedOwner | None:
    """Return a better error for a PermissionError that an unmapped owner explains."""
    if not isinstance(error, PermissionError) or not isinstance(error.filename, (str, Path)):
        return None
    path = Path(error.filename)
    nearest = next(filter(os.path.exists, (path, *path.parents)))
    # Replacing or removing a file takes permission on its folder.
    for cause in (nearest, nearest.parent) if nearest == path else (nearest,):
        if not os.access(cause, os.R_OK | os.W_OK):
            return unmapped_owner(cause, f"cannot use {cause} on the host")
    return None


def is_open_to_all(folder: Path) -> bool:
    """Whether any user may replace what is in this folder."""
    return folder.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH


def _is_unmapped(path: Path) -> bool:
    """The kernel shows an unmapped id as the overflow id, which is that of `nobody`."""
    with suppress(OSError):  # only the owner may, or a root whose id map has that owner
        os.close(os.open(path, os.O_RDONLY | os.O_NOATIME | os.O_NONBLOCK))
        return False
    info = path.stat()
    return any(
        _ranges(kind) != [(0, 0, 2**32 - 1)]
        and read_text(f"/proc/sys/kernel/overflow{kind}").strip() == str(shown)
        for kind, shown in (("uid", info.st_uid), ("gid", info.st_gid))
    )


def _outside_id(kind: str, inside: int) -> int:
    ids = (out + inside - low for low, out, length in _ranges(kind) if low <= inside < low + length)
    return next(ids, inside)


def _ranges(kind: str) -> list[tuple[int, ...]]:
    """Return each range's first id inside, its first id outside, and its length."""
    lines = read_text(f"/proc/self/{kind}_map").splitlines()
    return [tuple(map(int, line.split())) for line in lines] or [(0, 0, 2**32 - 1)]

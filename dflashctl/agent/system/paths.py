"""Paths on the host: the home, paths from the settings, and free space."""

from __future__ import annotations

import os
import pwd
import shutil
from pathlib import Path

from ..common.errors import HostError
from ..common.files import nearest_existing
from ..common.messages import SPARE_BYTES, Place
from ..common.text import size
from .id_map import unmapped_owner


def home(place: Place) -> Path:
    """Return the user's home. In a container, HOME is the Proxmox host's or is not set."""
    inherited = None if place["in_container"] else os.environ.get("HOME")
    return Path(inherited or pwd.getpwuid(os.getuid()).pw_dir)


def host_path(text: str, place: Place, base: Path | None = None) -> Path:
    """Resolve a path from the settings. A relative one starts at `base`, the project or home."""
    if text == "~" or text.startswith("~/"):
        return home(place) / text[2:]
    return Path(base or place["project_root"] or home(place), os.path.expanduser(text))


def require_space(folder: Path, needed: int) -> None:
    folder = nearest_existing(folder)
    free = shutil.disk_usage(folder).free
    if free < needed + SPARE_BYTES:
        raise HostError(
            f"the disk at {folder} has {size(free)} free, and needs {size(needed + SPARE_BYTES)}",
            "free some space there, and try again",
        )


def require_writable(folder: Path, setting: str) -> None:
    existing = nearest_existing(folder)
    if existing.is_dir() and os.access(existing, os.W_OK | os.X_OK):
        return
    problem, other = f"cannot write into {existing} on the host", f"set another `{setting}`"
    if not existing.is_dir():
        raise HostError(f"{problem}: it is not a folder", other)
    if is_read_only(existing):
        raise HostError(f"{problem}: it is mounted read-only", f"mount it writable, or {other}")
    raise unmapped_owner(existing, problem) or HostError(
        problem, f"make it a folder that this user can write, or {other}"
    )


def require_readable(target: Path) -> None:
    """Refuse a link's target that the container's id map hides from the job."""
    readable = os.access(target, os.R_OK | (os.X_OK if target.is_dir() else 0))
    problem = f"the job cannot read {target}, which one of `links` points to"
    if not readable and (error := unmapped_owner(target, problem, tree=target)):
        raise error


def is_read_only(path: Path) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)

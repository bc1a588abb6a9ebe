"""The folders that `launch` clears: which they are, which it refuses, and which are in use."""

from __future__ import annotations

import os
import pwd
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from .context import Context
from .errors import UsageError
from .processes import all_processes
from .runs import Run
from .workspace import home

# Nothing in these is a cache, except below /dev/shm.
_SYSTEM = ("/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr")
_SHARED = ("/dev/shm", "/var/cache", "/var/lib", "/var/log", "/var/tmp")


def inductor_cache(env: Mapping[str, str]) -> str:
    """Where torch.compile caches in this environment, by Inductor's own rule."""
    if env.get("TORCHINDUCTOR_CACHE_DIR"):
        return env["TORCHINDUCTOR_CACHE_DIR"]
    user = _first(env, "LOGNAME", "USER", "LNAME", "USERNAME")
    if not user:
        try:
            user = pwd.getpwuid(os.getuid()).pw_name
        except KeyError:
            user = f"uid_{os.getuid()}"
    name = "torchinductor_" + re.sub(r'[\\/:*?"<>|]', "_", user)
    return os.path.join(_first(env, "TMPDIR", "TEMP", "TMP") or "/tmp", name)


def check_clearable(context: Context, folder: Path, tag: str, precious: Mapping[Path, str]) -> None:
    """Refuse a folder that cannot be just a cache. `precious` adds paths, each with what it is."""
    if problem := _problem(context, folder, tag, precious):
        raise UsageError(
            f"`clear` refuses {folder}: {problem}",
            "name the cache's own folder in `clear` or TORCHINDUCTOR_CACHE_DIR, "
            "such as ~/.triton/cache, or add --keep-cache",
        )


def clear(context: Context, folders: Iterable[Path], other_runs: list[Run]) -> None:
    for folder in filter(Path.is_dir, folders):
        real = folder.resolve()
        users = [run.tag for run in other_runs if any(_overlap(real, c) for c in _caches_of(run))]
        if users:
            context.notice(f"kept {folder}: the live run {users[0]} uses it")
            continue
        try:
            _remove(folder, real)
        except OSError as error:
            # The old run is already gone, and a stale cache is better than no run.
            context.notice(f"could not clear {folder}: {error.strerror} at {error.filename}")
        else:
            context.notice(f"cleared {folder}")


def _remove(folder: Path, real: Path) -> None:
    for entry in real.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    if not folder.is_symlink():
        with suppress(OSError):  # a mount point stays, empty
            real.rmdir()


def _problem(context: Context, folder: Path, tag: str, precious: Mapping[Path, str]) -> str | None:
    workspace, real = context.workspace, folder.resolve()
    if folder.is_symlink() and folder.lstat().st_uid != os.getuid():
        return "it is another user's link"
    if real.exists() and not real.is_dir():
        return "it is not a folder"
    if len(real.parts) <= 2 or str(real) in _SHARED or real.parent == Path("/home"):
        return "it is a home" if real in _homes(context) else "it is a folder of the system"
    own_folder = workspace.tag_folder(tag)
    kept = {
        **dict.fromkeys(_homes(context), "a home"),
        workspace.root: "the workspace",
        own_folder: "the tag's folder",
        home(context.place) / ".ssh": "your ssh keys",
        **precious,
    }
    for path, what in kept.items():
        if path.resolve().is_relative_to(real):
            return f"it {'is' if path.resolve() == real else 'holds'} {what}"
    ours = (workspace.private, workspace.old_logs, workspace.saved, workspace.tags)
    if _inside(real, ours) and not _inside(real, [own_folder]):
        return "it is a part of the workspace"
    if _inside(real, map(Path, _SYSTEM)) and not _inside(real, [Path("/dev/shm")]):
        return "it is a folder of the system"
    if mounts := [mount for mount in _mount_points() if real in mount.parents]:
        return f"another file system is mounted in it, at {mounts[0]}"
    return None


def _caches_of(run: Run) -> Iterator[Path]:
    """Read from its processes too, since a start script may choose a cache of its own."""
    yield from (Path(folder).resolve() for folder in run.record["clear"])
    for process in run.job(all_processes()):
        if env := process.environment():
            yield (run.workspace.tag_folder(run.tag) / inductor_cache(env)).resolve()


def _homes(context: Context) -> list[Path]:
    people = [user for user in pwd.getpwall() if user.pw_uid == 0 or user.pw_uid >= 1000]
    return [home(context.place), *(Path(user.pw_dir) for user in people if user.pw_dir)]


def _mount_points() -> list[Path]:
    rows = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
    return [Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), r.split(" ")[4])) for r in rows]


def _inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder.resolve()) for folder in folders)


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


def _first(env: Mapping[str, str], *names: str) -> str | None:
    return next((env[name] for name in names if env.get(name)), None)

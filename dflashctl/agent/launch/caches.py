"""Choose the cache folders that `launch` clears, refuse unsafe ones, and clear the rest."""

from __future__ import annotations

import os
import pwd
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from ..common.errors import UsageError
from ..common.text import count, some
from ..store.context import Context
from ..store.runs import Run
from ..system.paths import home
from ..system.processes import all_processes
from .compile_cache import inductor_cache, remove_compiled

# Nothing in these is a cache, except below /dev/shm.
_SYSTEM = ("/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/sbin", "/sys", "/usr")
_SHARED = ("/dev/shm", "/var/cache", "/var/lib", "/var/log", "/var/tmp")


class Cache(NamedTuple):
    """A folder to clear. Its kind says what happens to files that torch.compile did not write.

    `default` is Inductor's own folder and `inductor` is TORCHINDUCTOR_CACHE_DIR: such files stay.
    `listed` is named by `clear`: they are removed. `outputs` is named by `clear` too, but lies in
    the tag's folder or behind one of its links: they are moved to saved/.
    """

    folder: Path
    kind: Literal["default", "inductor", "listed", "outputs"]


def find_caches(
    listed: list[Path] | None, env: Mapping[str, str], tag_folder: Path, links: Iterable[Path]
) -> list[Cache]:
    """Return the folders that `clear` lists, or if it is not set, the job's compile cache."""
    if listed is None:
        folder = tag_folder / inductor_cache(env)
        default = inductor_cache({**env, "TORCHINDUCTOR_CACHE_DIR": ""})
        return [Cache(folder, "default" if folder == Path(default) else "inductor")]

    def may_hold_outputs(folder: Path) -> bool:
        by_name = Path(os.path.normpath(folder)).is_relative_to(tag_folder)
        return by_name or _inside(folder.resolve(), [tag_folder, *links])

    return [Cache(one, "outputs" if may_hold_outputs(one) else "listed") for one in listed]


def check_clearable(
    context: Context, folder: Path, tag: str, protected: Mapping[Path, str]
) -> None:
    """Refuse a folder that cannot be a cache. `protected` maps more paths to what they are."""
    if problem := _problem(context, folder, tag, protected):
        raise UsageError(
            f"`clear` refuses {folder}: {problem}",
            "name the cache's own folder in `clear` or TORCHINDUCTOR_CACHE_DIR, "
            "such as ~/.triton/cache, or add --keep-cache",
        )


def clear_caches(context: Context, caches: Iterable[Cache], other_runs: list[Run]) -> None:
    """Clear each cache that no other live run uses, and say what went and what stayed."""
    for cache in caches:
        folder, real = cache.folder, cache.folder.resolve()
        if not folder.is_dir():
            continue
        users = [run.tag for run in other_runs if any(_overlap(real, c) for c in _caches_of(run))]
        if users:
            context.notice(f"kept {folder}: the live run {users[0]} uses it")
            continue
        try:
            _clear(context, cache)
        except OSError as error:
            # The old run is already gone, and a stale cache is better than no run.
            context.notice(f"could not clear {folder}: {error.strerror} at {error.filename}")
        except RecursionError:
            context.notice(f"could not clear {folder}: its folders are nested too deeply")


def _clear(context: Context, cache: Cache) -> None:
    folder, kind = cache
    removed = remove_compiled(folder, kind == "default")
    rest = sorted(folder.iterdir())
    names = some([entry.name for entry in rest])
    if not rest:
        if removed:
            context.notice(f"cleared {folder}")
    elif kind == "listed":
        for entry in rest:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        context.notice(f"cleared {folder}")
    elif kind == "outputs":
        saved = context.workspace.new_saved_folder(folder.name)
        saved.mkdir(parents=True)
        for entry in rest:
            shutil.move(entry, saved / entry.name)
        context.notice(f"cleared {folder}, and moved what may be outputs ({names}) to {saved}")
    else:
        done = (
            f"cleared {count(removed, 'compiled file')} from" if removed else "cleared nothing in"
        )
        context.notice(f"{done} {folder}, and kept what torch.compile did not write: {names}")
    if kind != "inductor" and not folder.is_symlink():
        with suppress(OSError):  # it is not empty, or it is a mount point
            folder.rmdir()


def _problem(context: Context, folder: Path, tag: str, protected: Mapping[Path, str]) -> str | None:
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
        **protected,
    }
    for path, what in kept.items():
        if path.resolve().is_relative_to(real):
            return f"it {'is' if path.resolve() == real else 'holds'} {what}"
    ours = (workspace.private, workspace.old_logs, workspace.saved, workspace.tags)
    if _inside(real, ours) and not _inside(real, [own_folder]):
        return "it is a part of the workspace"
    if _inside(real, map(Path, _SYSTEM)) and not _inside(real, [Path("/dev/shm")]):
        return "it is a folder of the system"
    if mounts := [mount for mount in mount_points() if real in mount.parents]:
        return f"another file system is mounted in it, at {mounts[0]}"
    return None


def _caches_of(run: Run) -> Iterator[Path]:
    """Yield a live run's caches, including any that its start script chose itself."""
    yield from (Path(folder).resolve() for folder in run.record["clear"])
    for process in run.job(all_processes()):
        if env := process.environment():
            yield (run.workspace.tag_folder(run.tag) / inductor_cache(env)).resolve()


def _homes(context: Context) -> list[Path]:
    people = [user for user in pwd.getpwall() if user.pw_uid == 0 or user.pw_uid >= 1000]
    return [home(context.place), *(Path(user.pw_dir) for user in people if user.pw_dir)]


def mount_points() -> list[Path]:
    rows = Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines()
    return [Path(re.sub(r"\\(\d{3})", lambda m: chr(int(m[1], 8)), r.split(" ")[4])) for r in rows]


def _inside(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder.resolve()) for folder in folders)


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)

"""Releases on the host: each content stored once under its hash, and a manifest for each."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypedDict

from ..common.errors import HostError
from ..common.files import read_record, replacing, write_record
from ..common.hashing import chunks_of, hash_file
from ..common.manifest import FileEntry, Manifest
from ..common.messages import GitState, Place
from ..common.text import some
from ..system.locks import shared
from . import formats
from .context import Context
from .workspace import Workspace


class Current(NamedTuple):
    release: str
    activated: float
    earlier: list[str] | None  # the rollback targets, nearest first; older records lack it
    order: list[str]  # all other releases, the most recently current first
    by: str | None  # who made it current


class Release(TypedDict):
    created: float
    files: Manifest
    git: GitState | None
    deployers: dict[str, list[str]]  # for each, the people on whose release they laid some files


class Releases:
    """A workspace's releases. With `protect_runs` in `place`, each person has a current one."""

    def __init__(self, workspace: Workspace, place: Place | None = None) -> None:
        self._workspace = workspace
        self._person = place.get("owner") if place else None
        self._personal = bool(place and place.get("protect_runs"))
        self._pointer = workspace.private / "current.json"
        self._set_aside = workspace.private / "current"  # each person's, once another's replaced it
        self._objects = f"{workspace.objects}/"

    def current(self) -> Current | None:
        latest = self.latest()
        if self._personal and self._person and latest and latest.by not in (None, self._person):
            own = _read_pointer(self._pointer_of(self._person))
            if own and self.manifest_path(own.release).exists():
                return own._replace(order=[latest.release, *latest.order])
        return latest

    def latest(self) -> Current | None:
        """Return the release that anybody last made current."""
        return _read_pointer(self._pointer)

    def set_aside(self) -> set[str]:
        """Return the releases that may still be current for someone."""
        pointers = map(_read_pointer, self._set_aside.glob("*.json"))
        return {pointer.release for pointer in pointers if pointer}

    def other_authors(self, release: str) -> list[str]:
        """Return the other people whose code is in a release, unless this person sent it all."""
        record = self.record(release)
        deployers = record["deployers"] if record else {}
        if self._person in deployers:
            return deployers[self._person]
        names = {name for one, others in deployers.items() for name in (one, *others)}
        return sorted(name for name in names if name != self._person)

    def require_readable_pointer(self) -> None:
        """Tell a damaged current.json from a workspace with no release yet."""
        if not self.current() and os.path.lexists(self._pointer):
            raise HostError(
                "the current release is not known, since its record is damaged",
                "run `dflashctl deploy`, or name one of `dflashctl releases` to `rollback`",
            )

    def names(self) -> list[str]:
        """Return the ids of the stored releases, the most recently current first."""
        stored, current = self._stored(), self.current()
        known = [current.release, *current.order] if current else []
        listed = [name for name in dict.fromkeys(known) if name in stored]
        # An older dflashctl kept no order.
        return listed + sorted(stored - {*listed}, key=self._created, reverse=True)

    def earlier(self) -> list[str]:
        """Return the releases that successive rollbacks would make current."""
        if not (current := self.current()):
            return []
        stack = self.names() if current.earlier is None else current.earlier
        others = self._stored() - {current.release}
        return [name for name in stack if name in others]

    def record(self, release: str) -> Release | None:
        record: Release | None = read_record(self.manifest_path(release), shape=formats.RELEASE)
        if record:
            record.setdefault("git", None)
            record.setdefault("deployers", {})
        return record

    def manifest(self, release: str) -> Manifest:
        """Return the release's files, or none if its manifest is missing or damaged."""
        record = self.record(release)
        return record["files"] if record else {}

    def content(self, entry: FileEntry) -> Path:
        return self._workspace.objects / entry["sha256"]

    def missing(self, files: Manifest) -> list[str]:
        """Return one path for each content that is not stored yet."""
        lacking = {e["sha256"]: path for path, e in files.items() if not self._has(e)}
        return sorted(lacking.values())

    def store(self, path: str, entry: FileEntry, read: Callable[[int], bytes]) -> None:
        """Take the next file from `read`, and keep it only if its hash is right."""
        digest = hashlib.sha256()
        with replacing(self.content(entry), 0o400) as file:
            for chunk in chunks_of(read, entry["size"]):
                digest.update(chunk)
                file.write(chunk)
            if digest.hexdigest() != entry["sha256"]:
                raise HostError(f"{path} arrived with the wrong hash", "deploy again")

    def save(self, release: str, files: Manifest, git: GitState | None, others: list[str]) -> None:
        """Save a manifest. Of several commits with these files, the first clean one is kept."""
        known = self.record(release)
        record = (known or Release(created=time.time(), files=files, git=git, deployers={})).copy()
        if (not record["git"] or record["git"]["dirty"]) and git and not git["dirty"]:
            record["git"] = git
        if self._person and record["deployers"].get(self._person) != []:
            record["deployers"] = {**record["deployers"], self._person: others}
        if record != known:
            write_record(self.manifest_path(release), record)

    def activate(self, release: str, rolling_back: bool = False) -> None:
        """Make a release current, by one atomic rename of the pointer file."""
        latest, current, earlier = self.latest(), self.current(), self.earlier()
        if self._personal and latest and latest.by and latest.by != self._person:
            write_record(self._pointer_of(latest.by), latest._replace(order=[])._asdict())
        elif latest and latest.release == release and (latest.by or not self._personal):
            return
        if rolling_back and release in earlier:
            earlier = earlier[earlier.index(release) + 1 :]
        elif current and current.release != release:
            earlier = [current.release, *(name for name in earlier if name != release)]
        order = [name for name in self.names() if name != release]
        pointer = Current(release, time.time(), earlier, order, self._person)
        write_record(self._pointer, pointer._asdict())

    def hold(self, release: str, context: Context) -> None:
        """Keep a release from being pruned until this agent holds another one or exits."""
        held = context.hold("release")
        with suppress(OSError):  # `verified` reports that
            held.enter_context(shared(self.manifest_path(release)))

    def is_held(self, release: str) -> bool:
        with shared(self.manifest_path(release)) as alone:
            return not alone()

    def verified(self, release: str) -> Manifest:
        """Return the manifest after checking each hash. A deploy resends any bad file."""
        files = self.manifest(release)
        damaged = [
            path
            for path, entry in files.items()
            if not self._has(entry) or hash_file(self.content(entry)) != entry["sha256"]
        ]
        for path in damaged:
            self.content(files[path]).unlink(missing_ok=True)
        if damaged or not files:
            raise HostError(
                f"release {release} is damaged on the host: {some(damaged) or 'its manifest'}",
                "repair it with: dflashctl deploy",
            )
        return files

    def _pointer_of(self, person: str) -> Path:
        return self._set_aside / f"{hashlib.sha256(os.fsencode(person)).hexdigest()[:16]}.json"

    def _stored(self) -> set[str]:
        folder = self._workspace.releases
        names = os.listdir(folder) if folder.is_dir() else []
        return {name.removesuffix(".json") for name in names if name.endswith(".json")}

    def _created(self, release: str) -> float:
        record = self.record(release)
        return record["created"] if record else 0

    def _has(self, entry: FileEntry) -> bool:
        try:
            return os.stat(self._objects + entry["sha256"]).st_size == entry["size"]
        except FileNotFoundError:
            return False

    def manifest_path(self, release: str) -> Path:
        return self._workspace.releases / f"{release}.json"


def _read_pointer(path: Path) -> Current | None:
    record = read_record(path, shape=formats.CURRENT)
    return Current._make(map({"order": [], **record}.get, Current._fields)) if record else None

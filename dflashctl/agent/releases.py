"""Releases on the host: each content stored once under its hash, and a manifest for each."""

from __future__ import annotations

import hashlib
import time
from pathlib import Path
from typing import IO, NamedTuple

from .errors import HostError
from .manifest import FileEntry, Manifest, release_id
from .storage import CHUNK, hash_file, read_record, replacing, write_record
from .text import some
from .workspace import Workspace


class Current(NamedTuple):
    release: str
    activated: float


class Releases:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._pointer = workspace.private / "current.json"

    def current(self) -> Current | None:
        record = read_record(self._pointer)
        return Current(record["release"], record["activated"]) if record else None

    def manifest(self, release: str) -> Manifest:
        """The release's files. A release whose manifest was removed has none."""
        record = read_record(self._manifest_path(release))
        files: Manifest = record["files"] if record else {}
        return files

    def content(self, entry: FileEntry) -> Path:
        return self._workspace.objects / entry["sha256"]

    def missing(self, files: Manifest) -> list[str]:
        """One path for each content that is not stored yet."""
        lacking = {e["sha256"]: path for path, e in files.items() if not self._has(e)}
        return sorted(lacking.values())

    def store(self, path: str, entry: FileEntry, source: IO[bytes]) -> None:
        """Take the next file from `source`, and keep it only if its hash is right."""
        digest, left = hashlib.sha256(), entry["size"]
        with replacing(self.content(entry), 0o400) as file:
            while chunk := source.read(min(CHUNK, left)):
                digest.update(chunk)
                file.write(chunk)
                left -= len(chunk)
            if digest.hexdigest() != entry["sha256"]:
                raise HostError(f"{path} arrived with the wrong hash", "deploy again")

    def activate(self, files: Manifest) -> None:
        """Make these files the current release. The rename of the pointer is the switch."""
        release = release_id(files)
        if not self._manifest_path(release).exists():
            write_record(self._manifest_path(release), {"created": time.time(), "files": files})
        current = self.current()
        if not current or current.release != release:
            write_record(self._pointer, {"release": release, "activated": time.time()})

    def verified(self, release: str) -> Manifest:
        """The manifest, once every file has its hash. Bad ones go, so a deploy sends them again."""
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

    def _has(self, entry: FileEntry) -> bool:
        try:
            return self.content(entry).stat().st_size == entry["size"]
        except FileNotFoundError:
            return False

    def _manifest_path(self, release: str) -> Path:
        return self._workspace.releases / f"{release}.json"

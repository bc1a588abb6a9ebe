"""Copy a release into a folder, and never lose what somebody else put there."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..common.files import is_temporary, read_record, replacing, unused_path, write_record
from ..common.hashing import hash_file
from ..common.manifest import FileEntry, Manifest, parents
from ..common.text import some
from . import formats
from .context import Context
from .releases import Releases

_SAVED_HERE = ".dflashctl-saved"


class Checkout:
    """A folder, with a ledger of the files and links that dflashctl last wrote into it."""

    def __init__(self, context: Context, folder: Path) -> None:
        self._context = context
        self._releases = Releases(context.workspace)
        self.folder = folder
        # A tag's ledger is named by its relative path, so it survives a move of the workspace.
        root = context.workspace.root
        key = folder.relative_to(root) if folder.is_relative_to(root) else folder
        name = hashlib.sha256(os.fsencode(key)).hexdigest()[:16]
        self.ledger = context.workspace.checkouts / f"{name}.json"
        ledger = read_record(self.ledger, shape=formats.CHECKOUT) or {"files": {}, "links": {}}
        self._files: dict[str, str] = ledger["files"]
        self._links: dict[str, str] = ledger["links"]
        self._saved: list[str] = []
        # It changes whenever the outputs begin anew. `pull` keeps the downloads of an earlier one.
        self.generation: str | None = ledger.get("generation")

    def written(self) -> list[str]:
        """Return the files and links that the last checkout put here."""
        return [*self._files, *self._links]

    def outputs(self) -> list[str]:
        """Return the files and folders here that no checkout wrote."""
        folders = {parent for path in [*self._files, *self._links] for parent in parents(path)}

        found, pending = [], [""] if self.folder.is_dir() else []
        while pending:
            prefix = pending.pop()
            try:
                entries = list(os.scandir(self.folder / prefix))
            except PermissionError:
                found.append(prefix or "./")
                continue
            for entry in entries:
                path, is_folder = prefix + entry.name, os.path.isdir(entry)
                if path in folders and is_folder:
                    pending.append(path + "/")
                elif not (path in self._files or path in self._links or is_temporary(entry.name)):
                    found.append(f"{path}/" if is_folder else path)
        return sorted(found, key=lambda path: path.split("/"))

    def rewritten(self) -> list[str]:
        """Return the release's files that have changed here since the checkout."""
        written = self.ledger.stat().st_mtime_ns if self._files else 0
        files = {path: self.folder / path for path in self._files}
        return [
            path
            for path, file in files.items()
            if os.path.isfile(file)
            and file.stat().st_ctime_ns >= written
            and _hash_if_readable(file) != self._files[path]
        ]

    def start_afresh(self, links: Mapping[str, Path]) -> None:
        """Move the earlier outputs aside. The folder stays, since it may be a link or a mount."""
        self.generation = os.urandom(8).hex()
        if outputs := self.outputs():
            saved, stuck = self._move_entries()
            if moved := [path for path in outputs if path.partition("/")[0] not in stuck]:
                self._context.notice(f"moved the earlier outputs ({some(moved)}) to {saved}")
            for name, reason in stuck.items():
                self._context.notice(f"--fresh could not move {self.folder / name}: {reason}")
        if self.folder.is_symlink():
            self._context.notice(f"{self.folder} stays a link to {self.folder.readlink()}")
        if links:
            named = some([f"{name} -> {target}" for name, target in links.items()])
            self._context.notice(
                f"--fresh moves nothing behind `links` ({named}): "
                "the job still finds any earlier outputs there"
            )

    def _move_entries(self) -> tuple[Path, dict[str, str]]:
        """Rename all but our links. Return their new folder, and why any entry stayed."""
        saved, stuck = self._saved_folder, {}
        saved.parent.mkdir(exist_ok=True)
        empty = unused_path(self.folder, ".dflashctl-fresh")
        empty.mkdir(self.folder.stat().st_mode)
        try:
            empty.rename(saved)
        except OSError:  # saved/ is on another mount: a copy could take hours, or fill that disk
            (self.folder / _SAVED_HERE).mkdir(exist_ok=True)
            saved = empty.rename(unused_path(self.folder / _SAVED_HERE, saved.name))
        for name in sorted(set(os.listdir(self.folder)) - {_SAVED_HERE}):
            entry = self.folder / name
            if name in self._links and _points_to(entry, Path(self._links[name])):
                continue
            try:
                entry.rename(saved / name)
            except OSError as error:
                stuck[name] = error.strerror or str(error)
        self._files = {}
        return saved, stuck

    def mirror(self, files: Manifest, links: Mapping[str, Path]) -> None:
        """Place this release and these links, and remove those of the last checkout."""
        self._remove_links(keep=links)
        for path in sorted(self._files.keys() - files.keys()):
            self._remove_file(path)
        for folder in sorted({parent for path in [*files, *links] for parent in parents(path)}):
            # Through a link, a write would land outside the tag's folder.
            if (self.folder / folder).is_symlink() or (self.folder / folder).is_file():
                self._save(folder, move=True)
        if not self.folder.is_dir():
            self.generation = os.urandom(8).hex()
            self.folder.mkdir(parents=True, exist_ok=True)
        for name, target in links.items():
            self._link(name, target)
        self.overlay(files)

    def overlay(self, files: Manifest) -> None:
        """Place these files, and delete nothing."""
        for path, entry in files.items():
            self._place(path, entry)
        record = {"folder": str(self.folder), "files": self._files, "links": self._links}
        write_record(self.ledger, {**record, "generation": self.generation})
        if self._saved:
            self._context.notice(
                f"{some(self._saved)} in {self.folder} differed from what dflashctl wrote: "
                f"saved in {self._saved_folder}"
            )

    def _place(self, path: str, entry: FileEntry) -> None:
        target = self.folder / path
        if target.is_file() and not target.is_symlink():
            found = _hash_if_readable(target)
            if found == entry["sha256"] and _is_executable(target) == entry["executable"]:
                self._files[path] = entry["sha256"]
                return
            if not found or found not in (entry["sha256"], self._files.get(path)):
                self._save(path, move=not found)
        elif os.path.lexists(target):
            self._save(path, move=True)
        _make_parents(self.folder, path)
        mode = 0o777 if entry["executable"] else 0o666
        if target.name.startswith(".env") or (
            target.exists() and not target.stat().st_mode & 0o077
        ):
            mode &= 0o700
        with self._releases.content(entry).open("rb") as source, replacing(target, mode) as file:
            shutil.copyfileobj(source, file)
        self._files[path] = entry["sha256"]

    def _remove_file(self, path: str) -> None:
        target, written = self.folder / path, self._files.pop(path)
        folders = [self.folder / parent for parent in reversed(parents(path))]
        if any(map(Path.is_symlink, [target, *folders])) or not target.is_file():
            return  # no longer the file that a release put there
        if _hash_if_readable(target) == written:
            target.unlink()
        else:
            self._save(path, move=True)
        with suppress(OSError):
            for folder in folders:
                folder.rmdir()

    def _remove_links(self, keep: Mapping[str, Path]) -> None:
        for name, target in list(self._links.items()):
            if keep.get(name) != Path(target):
                del self._links[name]
                if _points_to(self.folder / name, Path(target)):
                    (self.folder / name).unlink()

    def _link(self, name: str, target: Path) -> None:
        link = self.folder / name
        if not _points_to(link, target):
            if os.path.lexists(link):
                self._save(name, move=True)
            _make_parents(self.folder, name)
            link.symlink_to(target)
        self._links[name] = str(target)

    def _save(self, path: str, move: bool) -> None:
        copy = self._saved_folder / path
        _make_parents(self._saved_folder, path)
        (shutil.move if move else shutil.copy2)(self.folder / path, copy)
        self._saved.append(path)

    @cached_property
    def _saved_folder(self) -> Path:
        return self._context.workspace.new_saved_folder(self.folder.name)


def _make_parents(folder: Path, path: str) -> None:
    """Make the folders above a path in a loop, since `parents=True` recurses."""
    if not (folder / path).parent.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        for parent in parents(path):
            (folder / parent).mkdir(exist_ok=True)


def _hash_if_readable(path: Path) -> str | None:
    with suppress(PermissionError):
        return hash_file(path)
    return None


def _is_executable(path: Path) -> bool:
    return bool(path.stat().st_mode & 0o100)


def _points_to(link: Path, target: Path) -> bool:
    return link.is_symlink() and link.readlink() == target

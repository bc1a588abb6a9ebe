"""The folder that `pull` writes into. Nothing lands outside it, and no edit in it is lost."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from dflashctl.agent.common.errors import CheckFailed
from dflashctl.agent.common.files import unused_path
from dflashctl.agent.common.hashing import hash_file, hash_start
from dflashctl.agent.common.manifest import parents
from dflashctl.agent.common.requests import Output, Wanted
from dflashctl.config.cache import JsonCache

OUTPUTS = "outputs"
# The limit of 255 bytes for a name, less room for `.local` and a number.
_MAX_STEM_BYTES = 240


def default_folder(root: Path, tag: str) -> Path:
    """Return outputs/<tag>, and make git ignore it. Other files in outputs/ stay tracked."""
    ignore = root / OUTPUTS / ".gitignore"
    ignore.parent.mkdir(exist_ok=True)
    text = ignore.read_bytes() if ignore.exists() else b""
    if (line := f"/{tag}/".encode()) not in text.splitlines():
        with ignore.open("ab") as file:
            start = b"" if text.endswith(b"\n") else b"\n" if text else b"/.gitignore\n"
            file.write(start + line + b"\n")
    return ignore.parent / tag


def pulled_folders(root: Path) -> tuple[str, ...]:
    """Return the folders that `default_folder` has made, relative to the project root."""
    with suppress(OSError):
        lines = (root / OUTPUTS / ".gitignore").read_text("utf-8", "replace").splitlines()
        if "/.gitignore" in lines:
            return tuple(OUTPUTS + line for line in lines if line.endswith("/"))
    return ()


class PullFolder:
    """A local folder. `cache` holds each pulled file's stamp here, its origin and generation."""

    def __init__(self, folder: Path, cache: JsonCache, source: str, generation: str | None) -> None:
        self.folder, self._cache, self._source, self._generation = folder, cache, source, generation
        self._real = folder.resolve()

    def wanted(self, output: Output) -> Wanted | None:
        """Return what to ask for, or None if neither copy has changed since the last pull."""
        path = self._path(output["path"])
        here = _stamp(path)
        if here and self._cache.known.get(output["path"], [])[:2] == [here, self._origin(output)]:
            return None
        whole = hash_file(path) if here and here[0] == output["size"] else None
        offset, start = 0, None
        if partial := _stamp(_partial(path)):
            offset, start = partial[0], hash_file(_partial(path))
        return {"path": output["path"], "whole": whole, "offset": offset, "start": start}

    def open(self, output: Output, offset: int) -> tuple[IO[bytes], "hashlib._Hash"]:
        """Open the partial file cut to `offset`, and return it with the hash of its content."""
        partial = _partial(self._path(output["path"]))
        if not partial.parent.is_dir():
            for parent in parents(output["path"]):  # `parents=True` recurses, and fails when deep
                (self.folder / parent).mkdir(exist_ok=True)
        if not offset:
            partial.unlink(missing_ok=True)
        file = partial.open("r+b" if offset else "x+b")
        digest = hash_start(file, offset)
        file.truncate()
        return file, digest

    def discard(self, output: Output) -> None:
        _partial(self._path(output["path"])).unlink(missing_ok=True)

    def place(self, output: Output) -> tuple[Path, str] | None:
        """Rename the finished file into place. Return where a local file went, and why."""
        path = self._path(output["path"])
        partial, kept = _partial(path), None
        if output["executable"]:
            mode = partial.stat().st_mode
            partial.chmod(mode | (mode & 0o444) >> 2)
        os.utime(partial, ns=(output["modified"], output["modified"]))
        if os.path.lexists(path) and (why := self._why_to_keep(output, path)):
            stem = path.name
            while len(os.fsencode(stem)) > _MAX_STEM_BYTES:
                stem = stem[:-1]
            kept = path.rename(unused_path(path.parent, f"{stem}.local")), why
        partial.replace(path)
        self.note(output)
        return kept

    def note(self, output: Output) -> None:
        stamp = _stamp(self._path(output["path"]))
        self._cache.note(output["path"], [stamp, self._origin(output), self._generation])

    def _why_to_keep(self, output: Output, path: Path) -> str | None:
        """Replace only an unedited download that its own tag rewrote, or that has only grown."""
        known, here = self._cache.known.get(output["path"]), _stamp(path)
        if not (here and known and known[0] == here):
            return "was not as a pull left it"
        if known[1][0] == self._source and (known[2:] or [None]) == [self._generation]:
            return None
        with _partial(path).open("rb") as file:
            has_grown = hash_start(file, here[0]).hexdigest() == hash_file(path)
        return None if has_grown else "came from earlier or other outputs"

    def _origin(self, output: Output) -> list[object]:
        return [self._source, output["size"], output["modified"]]

    def _path(self, name: str) -> Path:
        parts = name.split("/")
        odd = os.name == "nt" and any(letter in name for letter in '\\:*?"<>|')
        if odd or {"", ".", ".."} & set(parts) or "\0" in name:
            raise CheckFailed("that cannot be a file's name here", "rename it on the host")
        path = self.folder.joinpath(*parts)
        if not path.parent.resolve().is_relative_to(self._real):
            raise CheckFailed(
                f"a link leads {path.parent} out of {self.folder}",
                "remove the link, or pull into the folder that it leads to, with --to",
            )
        return path


def _partial(path: Path) -> Path:
    """Return the partial file's path. It is a hash, since the name may be at the length limit."""
    return path.with_name(f".dflashctl-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")


def _stamp(path: Path) -> list[int] | None:
    if path.is_symlink() or not path.is_file():
        return None
    info = path.stat()
    return [info.st_size, info.st_mtime_ns, info.st_ctime_ns]

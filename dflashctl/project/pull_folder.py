"""The folder that `pull` writes into. Nothing lands outside it, and no edit in it is lost."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from dflashctl.agent.common.errors import CheckFailed
from dflashctl.agent.common.files import unused_path
from dflashctl.agent.common.hashing import hash_file, hash_start
from dflashctl.agent.common.requests import Output, Wanted
from dflashctl.project.cache import JsonCache

OUTPUTS = "outputs"


def default_folder(root: Path, tag: str) -> Path:
    """Only the tag's own folder is ignored: a project may keep files of its own in outputs/."""
    ignore = root / OUTPUTS / ".gitignore"
    ignore.parent.mkdir(exist_ok=True)
    text = ignore.read_bytes() if ignore.exists() else b""
    if (line := f"/{tag}/".encode()) not in text.splitlines():
        with ignore.open("ab") as file:
            file.write((b"\n" * (text[-1:] != b"\n") if text else b"/.gitignore\n") + line + b"\n")
    return ignore.parent / tag


def pulled_folders(root: Path) -> tuple[str, ...]:
    """Those that `default_folder` has made, from the project root."""
    with suppress(OSError):
        lines = (root / OUTPUTS / ".gitignore").read_text("utf-8", "replace").splitlines()
        if "/.gitignore" in lines:
            return tuple(OUTPUTS + line for line in lines if line.endswith("/"))
    return ()


class PullFolder:
    """`memo` holds, for each file that a pull wrote, its stamp here and its stamp on the host."""

    def __init__(self, folder: Path, cache: JsonCache, source: str) -> None:
        self.folder, self._cache, self._source = folder, cache, source
        self._real = folder.resolve()

    def wanted(self, output: Output) -> Wanted | None:
        """What to ask for; nothing, if neither side has changed since the last pull."""
        path = self._path(output["path"])
        here = _stamp(path)
        if here and self._cache.known.get(output["path"]) == [here, self._origin(output)]:
            return None
        whole = hash_file(path) if here and here[0] == output["size"] else None
        offset, start = 0, None
        if partial := _stamp(_partial(path)):
            offset, start = partial[0], hash_file(_partial(path))
        return {"path": output["path"], "whole": whole, "offset": offset, "start": start}

    def open(self, output: Output, offset: int) -> tuple[IO[bytes], "hashlib._Hash"]:
        """The unfinished file, cut to `offset`, and the hash of what it then holds."""
        partial = _partial(self._path(output["path"]))
        partial.parent.mkdir(parents=True, exist_ok=True)
        if not offset:
            partial.unlink(missing_ok=True)
        file = partial.open("r+b" if offset else "x+b")
        digest = hash_start(file, offset)
        file.truncate()
        return file, digest

    def discard(self, output: Output) -> None:
        _partial(self._path(output["path"])).unlink(missing_ok=True)

    def place(self, output: Output) -> Path | None:
        """Give the finished file its name. Returns where a file of the user's went, if one did."""
        path = self._path(output["path"])
        partial, kept = _partial(path), None
        if output["executable"]:
            mode = partial.stat().st_mode
            partial.chmod(mode | (mode & 0o444) >> 2)
        os.utime(partial, ns=(output["modified"], output["modified"]))
        if os.path.lexists(path) and not self._replaceable(output, path):
            kept = path.rename(unused_path(path.parent, f"{path.name}.local"))
        partial.replace(path)
        self.note(output)
        return kept

    def note(self, output: Output) -> None:
        self._cache.note(output["path"], [_stamp(self._path(output["path"])), self._origin(output)])

    def _replaceable(self, output: Output, path: Path) -> bool:
        """It is as a pull from the same place left it, or the new file starts with all of it."""
        if not (here := _stamp(path)):
            return False
        known = self._cache.known.get(output["path"])
        if known and known[0] == here and known[1][0] == self._source:
            return True
        with _partial(path).open("rb") as file:
            return hash_start(file, here[0]).hexdigest() == hash_file(path)

    def _origin(self, output: Output) -> list[object]:
        return [self._source, output["size"], output["modified"]]

    def _path(self, name: str) -> Path:
        parts = name.split("/")
        odd = os.name == "nt" and any(letter in name for letter in '\\:*?"<>|')
        if odd or {"", ".", ".."} & set(parts) or "\0" in name:
            raise CheckFailed(f"{name!r} cannot be a file's name here", "rename it on the host")
        path = self.folder.joinpath(*parts)
        if not path.parent.resolve().is_relative_to(self._real):
            raise CheckFailed(
                f"a link leads {path.parent} out of {self.folder}",
                "remove the link, or pull into the folder that it leads to, with --to",
            )
        return path


def _partial(path: Path) -> Path:
    """Of a fixed length, since the file's own name may be as long as a name can be."""
    return path.with_name(f".dflashctl-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}")


def _stamp(path: Path) -> list[int] | None:
    if path.is_symlink() or not path.is_file():
        return None
    info = path.stat()
    return [info.st_size, info.st_mtime_ns, info.st_ctime_ns]

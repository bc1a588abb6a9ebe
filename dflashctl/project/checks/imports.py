"""Find imports of the project's own modules that the release leaves out."""

import os
import sys
from collections.abc import Container, Iterable
from functools import cache
from pathlib import Path

from dflashctl.project.checks.faults import Fault, fault


class LeftOut:
    def __init__(self, root: Path, files: Container[str], links: Iterable[str]) -> None:
        self._root, self._files = root, files
        self._elsewhere = {*sys.stdlib_module_names, *(name.split("/")[0] for name in links)}
        self._listing = cache(self._list)
        self._reported: set[str] = set()

    def check(self, path: str, imports: Iterable[tuple[int, int, str]]) -> Iterable[Fault]:
        """Yield a warning for each missing module, at its first import."""
        parts = path.split("/")
        folder = "".join(f"{part}/" for part in parts[:-1])
        # A script imports from its own folder, and a package's module does not.
        roots = ["", "src/"] if f"{folder}__init__.py" in self._files else [folder, "", "src/"]
        for line, level, name in imports:
            top = name.partition(".")[0]
            if level:
                bases = ["".join(f"{p}/" for p in parts[:-level])] if level <= len(parts) else []
            else:
                bases = [] if top in self._elsewhere else roots
            base = next((one for one in bases if top in self._listing(one)), None)
            missing = None if base is None else self._missing(base, name)
            if missing and missing not in self._reported:
                self._reported.add(missing)
                message = f"it imports {missing}, which the release leaves out: add it to `files`"
                yield fault("left-out-import", path, message, line=line)

    def _missing(self, folder: str, name: str) -> str | None:
        for part in name.split("."):
            entry = self._listing(folder).get(part)
            if not entry:
                break
            file = folder + entry
            if entry.endswith("/"):
                folder, file = file, f"{file}__init__.py"
                if "__init__" not in self._listing(folder):
                    continue
            if file not in self._files:
                return file
            if entry.endswith(".py"):
                break
        return None

    def _list(self, folder: str) -> dict[str, str]:
        """Map each name that can be imported from a folder to its file or folder."""
        try:
            with os.scandir(self._root / folder) as found:
                entries = sorted(e.name + "/" if e.is_dir() else e.name for e in found)
        except OSError:
            return {}
        folders = {name[:-1]: name for name in entries if name.endswith("/")}
        return folders | {name[:-3]: name for name in entries if name.endswith(".py")}

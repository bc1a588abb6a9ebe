"""Select the files of a release, and say which were left out and why."""

import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.agent.common.text import size, some
from dflashctl.config.load import HostConfig
from dflashctl.project.listing import Tree, check_count, is_pattern
from dflashctl.project.pull_folder import pulled_folders

MAX_UNNAMED_BYTES = 50_000_000
MAX_BYTES = 50_000_000_000

_ENV_FILE = re.compile(r"\.env(\.(?!example$|sample$|template$).*)?", re.IGNORECASE)
_HOW_TO_SEND = "name it in `files` to send it"
_GLOB = re.compile(r"[*?\[]")


class Selection(NamedTuple):
    files: dict[str, os.stat_result]
    left_out: list[str]
    named: set[str]  # named singly, not by a folder or glob


def select(config: HostConfig, paths: Sequence[Path] = ()) -> Selection:
    """Select the files that hosts.yaml names, or `paths`, relative to the current folder."""
    settings = config.settings
    selector = _Selector(Tree(config.root, settings.exclude))
    try:
        if paths:
            for path in paths:
                selector.add(_from_current_folder(path, config.root))
        elif settings.files is None:
            selector.add_unnamed(selector.tree.unignored("", with_ignored=False).files)
        else:
            for entry in settings.files:
                selector.add(_from_root(entry, config.root))
    except OSError as error:
        raise unreadable(error) from None
    return selector.finish()


def is_env_file(path: str) -> bool:
    return bool(_ENV_FILE.fullmatch(path.rpartition("/")[2]))


def unreadable(error: OSError) -> CheckFailed:
    return CheckFailed(
        f"cannot read {error.filename}: {error.strerror}",
        "correct its permissions, or add it to `exclude` in hosts.yaml",
    )


class _Selector:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._files: dict[str, os.stat_result] = {}
        self._left_out: dict[str, str] = {}
        self._named: set[str] = set()

    def add(self, entry: str) -> None:
        path = self.tree.root / entry
        if self.tree.forbidden(entry + "/" if entry else ""):
            raise UsageError(
                f"{entry} is part of .git, a workspace or a virtual environment",
                "a release never includes those: leave it out",
            )
        if path.is_file():
            self._files[entry] = path.stat()
            self._named.add(entry)
        elif path.is_dir():
            self._add_folder(entry and entry + "/", "**")
        elif (glob := _GLOB.search(entry)) and is_pattern(entry):
            folder = entry[: entry.rfind("/", 0, glob.start()) + 1]
            if not self._add_folder(folder, entry.removeprefix(folder)):
                raise UsageError(
                    f"nothing matches {entry}", "correct it, or remove it from `files`"
                )
        else:
            raise UsageError(f"there is no {path}", "correct the name, or remove it from `files`")

    def add_unnamed(self, paths: list[str]) -> None:
        check_count(len(paths))
        for path in paths:
            try:
                info = os.stat(self.tree.root / path)
            except OSError:
                self._left_out[path] = "a broken link"
                continue
            if stat.S_ISDIR(info.st_mode):
                self._left_out[path] = "a link to a folder; name it in `files`, or use `links`"
            elif not stat.S_ISREG(info.st_mode):
                self._left_out[path] = "not a plain file"
            elif is_env_file(path):
                self._left_out[path] = f"it may hold secrets; {_HOW_TO_SEND}"
            elif info.st_size > MAX_UNNAMED_BYTES:
                self._left_out[path] = (
                    f"over {size(MAX_UNNAMED_BYTES)}; {_HOW_TO_SEND}, or `push` it"
                )
            else:
                self._files[path] = info

    def finish(self) -> Selection:
        check_count(len(self._files))
        total = sum(info.st_size for info in self._files.values())
        if total > MAX_BYTES:
            raise CheckFailed(
                f"a release holds at most {size(MAX_BYTES)}, and this one has {size(total)}",
                "keep data and weights on the host, and reach them with `links`",
            )
        if not self._files:
            raise UsageError("no file is selected", "check `files` and `exclude` in hosts.yaml")
        by_reason: dict[str, list[str]] = {}
        for path, reason in sorted(self._left_out.items()):
            if path not in self._files:
                by_reason.setdefault(reason, []).append(path)
        notes = [f"left out {some(paths)}: {reason}" for reason, paths in by_reason.items()]
        return Selection(dict(sorted(self._files.items())), notes, self._named)

    def _add_folder(self, folder: str, pattern: str) -> bool:
        """Add the matches that git does not ignore, or all matches if it ignores every one."""
        if not (self.tree.root / folder).is_dir():
            return False
        spec = GitIgnoreSpec.from_lines(["/" + pattern])

        def matching(paths: list[str]) -> list[str]:
            return [path for path in paths if spec.match_file(path.removeprefix(folder))]

        listing = self.tree.unignored(folder, with_ignored=True)
        if found := matching(listing.files):
            reason = f"git ignores it; {_HOW_TO_SEND}, or in `exclude` to drop this notice"
            self._left_out |= dict.fromkeys(matching(listing.ignored), reason)
        else:
            pulled = () if folder else pulled_folders(self.tree.root)
            found = [p for p in matching(self.tree.everything(folder)) if not p.startswith(pulled)]
        self.add_unnamed(found)
        return bool(found)


def _from_root(entry: str, root: Path) -> str:
    path = Path(os.path.normpath(root / entry))
    if not path.is_relative_to(root):
        raise UsageError(
            f"{entry} is outside the project root, {root}",
            "move or link it into the project, or move hosts.yaml up",
        )
    return "" if path == root else path.relative_to(root).as_posix()


def _from_current_folder(path: Path, root: Path) -> str:
    absolute = Path(os.path.abspath(path))
    if not absolute.is_relative_to(root):
        absolute = absolute.resolve()  # the project may be reached through a link
    return _from_root(str(absolute), root)

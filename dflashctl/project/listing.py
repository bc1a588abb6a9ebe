"""List a folder's files as git would, with git or without it."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec

from dflashctl.agent.common.errors import CheckFailed, UsageError
from dflashctl.agent.common.manifest import parents
from dflashctl.project.git import git

MAX_FILES = 100_000

_ALWAYS_EXCLUDED = frozenset({".git", ".dflashctl", "__pycache__"})
# What marks a folder as a virtual environment, a conda environment or a workspace.
_MARKERS = ("pyvenv.cfg", "conda-meta", ".dflashctl/workspace.json")

_Rules = list[tuple[str, GitIgnoreSpec]]


class Listing(NamedTuple):
    """Paths relative to the project root. An ignored folder is one entry, ending in a slash."""

    files: list[str]
    ignored: list[str]


class Tree:
    def __init__(self, root: Path, exclude: list[str]) -> None:
        self.root = root
        self._exclude = patterns("exclude", exclude)
        self._forbidden: dict[str, bool] = {}

    def forbidden(self, path: str) -> bool:
        """Whether this is, or lies in, something that no release ever holds."""
        return path.rpartition("/")[2] in _ALWAYS_EXCLUDED or any(map(self._forbids, parents(path)))

    def unignored(self, folder: str, with_ignored: bool) -> Listing:
        """List the files that git does not ignore. `folder` is empty, or ends in a slash."""
        names = self._git(folder, "--cached", "--others")
        if not names:  # no git, or a repository further up ignores the whole project
            rules = [rule for parent in ["", *parents(folder)][:-1] for rule in self._rules(parent)]
            return self._walk(folder, rules)
        ignored = self._git(folder, "--others", "--ignored", "--directory") if with_ignored else []
        listing = Listing([], list(filter(self._wanted, ignored)))
        for name in filter(self._wanted, names):
            path = self.root / name
            if path.is_dir() and not path.is_symlink():  # a submodule, or another repository
                if self._wanted(inner := name.rstrip("/") + "/"):
                    listing.files.extend(self.unignored(inner, False).files)
            elif os.path.lexists(path):
                listing.files.append(name)
        return listing

    def everything(self, folder: str) -> list[str]:
        return self._walk(folder, None).files

    def _wanted(self, path: str) -> bool:
        return not self.forbidden(path) and not self._exclude.match_file(path)

    def _forbids(self, folder: str) -> bool:
        if folder not in self._forbidden:
            self._forbidden[folder] = folder.rpartition("/")[2] in _ALWAYS_EXCLUDED or any(
                os.path.exists(self.root / folder / marker) for marker in _MARKERS
            )
        return self._forbidden[folder]

    def _git(self, folder: str, *which: str) -> list[str]:
        names = git(self.root / folder, "ls-files", "-z", "--exclude-standard", *which).split("\0")
        return [folder + name for name in dict.fromkeys(names) if name not in ("", "./")]

    def _walk(self, start: str, rules: _Rules | None) -> Listing:
        """Walk a folder without entering ignored ones. If `rules` is None, ignore nothing."""
        listing, pending = Listing([], []), [(start, rules)]
        while pending:
            folder, rules = pending.pop()
            rules = None if rules is None else rules + self._rules(folder.rstrip("/"))
            with os.scandir(self.root / folder) as entries:
                names = [e.name + ("/" if e.is_dir(follow_symlinks=False) else "") for e in entries]
            for path in filter(self._wanted, (folder + name for name in names)):
                if rules and _is_ignored(path, rules):
                    listing.ignored.append(path)
                elif path.endswith("/"):
                    pending.append((path, rules))
                else:
                    listing.files.append(path)
            check_count(len(listing.files))
        return listing

    def _rules(self, folder: str) -> _Rules:
        file = self.root / folder / ".gitignore"
        if not file.is_file():
            return []
        lines = file.read_text("utf-8-sig", errors="replace").splitlines()
        return [(folder and folder + "/", GitIgnoreSpec.from_lines(filter(is_pattern, lines)))]


def patterns(setting: str, lines: list[str]) -> GitIgnoreSpec:
    if wrong := [line for line in lines if not is_pattern(line)]:
        raise UsageError(f"`{setting}` cannot read {wrong[0]!r}", "write it as in a .gitignore")
    return GitIgnoreSpec.from_lines(lines)


def is_pattern(line: str) -> bool:
    """Whether this is a valid ignore pattern. git skips a bad one, but pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def check_count(files: int) -> None:
    if files > MAX_FILES:
        raise CheckFailed(
            f"a release holds at most {MAX_FILES:,} files, and this one would hold more",
            "narrow `files` or `exclude` in hosts.yaml, and reach data on the host with `links`",
        )


def _is_ignored(path: str, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.removeprefix(folder)).include
        if verdict is not None:
            return verdict
    return False

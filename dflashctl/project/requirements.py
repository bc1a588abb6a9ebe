"""What a project needs installed, from requirements.txt or pyproject.toml, as lines for pip.

pip runs on the host before any deploy, so nothing that is handed to it may lead to a local file.
"""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from dflashctl.agent.common.errors import UsageError
from dflashctl.agent.common.host_facts import ToolInput
from dflashctl.agent.common.text import some
from dflashctl.config.text_file import read_at_most

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 10_000_000

_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]+://|file:/|git\+|\$\{", re.IGNORECASE)
_THE_PROJECT = re.compile(r"(?:file:)?\.[/\\]?\s*(?:\[([^\]]*)\])?(?: +--.*)?")
# pip wants shell quoting after these options, but people leave spaces and backslashes bare.
_LOCATION = re.compile(
    r"""(-[rcef]|--(?:requirement|constraint|editable|find-links))[ =]*(["']?)(.*)\2"""
)
_LOCAL = re.compile(
    r"[.~]|file:|[A-Za-z]:[/\\]|[^\s@;]*[/\\]|[^\s@]+\.(whl|zip|tar\.gz)(\s|$)|\S+\s*@\s*(file:)?\."
)


@dataclass
class Requirements:
    sources: list[str] = field(default_factory=list)  # the files that were read
    lines: list[str] = field(default_factory=list)  # for pip
    constraints: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    tool: ToolInput | None = None  # for uv or conda, which runs before pip
    listed: list[str] = field(default_factory=list)  # what the project asks of that tool
    needs_git: bool = False

    @property
    def installer(self) -> Literal["pip", "uv", "conda"]:
        return self.tool["name"] if self.tool else "pip"

    def names(self, *packages: str) -> bool:
        firsts = (re.match(r"(?:[\w/-]+::)?([\w.-]*)", line) for line in self.listed + self.lines)
        return any(first and canonicalize_name(first[1]) in packages for first in firsts)


class Reader:
    """Reads a project's files into `found`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.found = Requirements()
        self._done: set[tuple[Path, int]] = set()

    def hand_to(
        self, tool: Literal["uv", "conda"], files: dict[str, str], folder: str, arguments: list[str]
    ) -> None:
        if self.found.tool:
            raise UsageError(
                "an environment is built from one uv.lock or environment.yml, and --from names two",
                "drop one of them",
            )
        self.found.tool = ToolInput(
            name=tool, files=files, folder=folder, arguments=arguments, check=True
        )

    def add_file(self, path: Path, into: list[str], parents: tuple[Path, ...]) -> None:
        real = Path(os.path.realpath(path))
        if real in parents:
            raise UsageError(f"{self.name(path)} includes itself", "remove that -r or -c line")
        if (real, id(into)) in self._done:
            return
        self._done.add((real, id(into)))
        self.add_lines(self.read(path), path, into, (*parents, real))

    def add_lines(
        self, text: str, path: Path, into: list[str], parents: tuple[Path, ...], first: int = 1
    ) -> None:
        """Add requirements in pip's format, which start at line `first` of the file `path`."""
        for number, line, wanted, options in _parse_lines(text):
            where = f"{self.name(path)}:{number + first - 1}"
            included = options.requirements + options.constraints
            if included and not _URL.match(included[0]):
                file = path.parent / included[0].replace("\\", "/")
                if not file.is_file():
                    message = f"{where}: there is no file {included[0]}"
                    raise UsageError(message, "correct that line")
                target = into if options.requirements else self.found.constraints
                self.add_file(file, target, parents)
            elif own := _THE_PROJECT.fullmatch(wanted):
                self._add_own(where, re.findall(r"[\w.-]+", own[1] or ""), into)
            else:
                locations = options.editables + options.find_links if _LOCATION.match(line) else []
                _refuse_local(where, wanted, locations)
                if wanted and not _URL.search(line) and not wanted.startswith("/"):
                    _parse(wanted, where)
                if options.requirements:
                    line = f"-r {included[0]}"
                # An editable one would be cloned into whichever folder pip runs in.
                into.append(wanted if options.editables else line)

    def add_project(
        self, path: Path, extras: Sequence[str], into: list[str], lines: Sequence[str] | None = None
    ) -> None:
        """Add a pyproject.toml's dependencies, or else these `lines` of it, and its extras."""
        where = self.name(path)
        data = self.read_toml(path)
        project = data.get("project")
        project = project if isinstance(project, dict) else {}
        dynamic = _texts(project.get("dynamic", []), where, "dynamic")
        if lines is None and (not project or "dependencies" in dynamic):
            self.found.notes.append(
                f"{where} lists no dependencies under [project]: "
                "if a tool keeps them, export them to requirements.txt"
            )
        optional = project.get("optional-dependencies")
        groups: dict[str, Any] = {
            canonicalize_name(name): lines
            for name, lines in (optional.items() if isinstance(optional, dict) else ())
        }
        own_name = canonicalize_name(str(project.get("name", "")))
        seen: set[tuple[str, str]] = set()

        def add_extra(extra: str, marker: str) -> None:
            name = canonicalize_name(extra)
            if name not in groups:
                known = f"it has {some(sorted(groups), 20)}" if groups else "it has none"
                if name in _group_names(data):
                    known = f"that is a dependency group: use --group {extra}"
                raise UsageError(f"{where} has no extra {extra!r}", known)
            if (name, marker) not in seen:
                seen.add((name, marker))
                add_all(_texts(groups[name], where, extra), marker)

        def add_all(lines: list[str], marker: str) -> None:
            for line in lines:
                wanted = _parse(line, where)
                own = f"({wanted.marker})" if wanted.marker else ""
                both = marker if own in marker else " and ".join(filter(None, [marker, own]))
                if canonicalize_name(wanted.name) == own_name:
                    for extra in sorted(wanted.extras):
                        add_extra(extra, both)
                elif wanted.url and not _URL.match(wanted.url):
                    raise UsageError(
                        f"{where}: {line} is a path on this machine, and pip runs on the host",
                        "name it by a URL",
                    )
                elif marker:
                    wanted.marker = None
                    into.append(f"{wanted} ; {both}")
                else:
                    into.append(line.strip())

        dependencies = _texts(project.get("dependencies", []), where, "dependencies")
        add_all(dependencies if lines is None else list(lines), "")
        for extra in extras:
            add_extra(extra, "")

    def add_groups(self, path: Path, groups: Sequence[str], into: list[str]) -> None:
        """Add these `[dependency-groups]` of a pyproject.toml. Name the others in a note."""
        from packaging.dependency_groups import resolve_dependency_groups
        from packaging.errors import ExceptionGroup

        where, data = self.name(path), self.read_toml(path)
        known = _group_names(data)
        for group in groups:
            if canonicalize_name(group) not in known:
                hint = f"it has {some(known, 20)}" if known else "it has none"
                raise UsageError(f"{where} has no dependency group {group!r}", hint)
        if unused := sorted({*known} - {*map(canonicalize_name, groups)}):
            note = f"--group NAME adds a dependency group of {where}: {some(unused, 20)}"
            self.found.notes.append(note)
        if groups:
            try:
                lines = resolve_dependency_groups(data["dependency-groups"], *groups)
            except (ExceptionGroup, ValueError, TypeError, RecursionError) as error:
                cause = str(getattr(error, "exceptions", [error])[0]).splitlines()[0]
                raise UsageError(f"{where}: {cause}", "correct [dependency-groups]") from None
            self.add_project(path, (), into, lines)

    def read_toml(
        self, path: Path, hint: str = "correct it, or name another with --from"
    ) -> dict[str, Any]:
        try:
            return tomllib.loads(self.read(path))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise UsageError(f"{self.name(path)}: {error}", hint) from None

    def _add_own(self, where: str, extras: list[str], into: list[str]) -> None:
        pyproject = self.root / "pyproject.toml"
        if extras or pyproject.is_file():
            self.add_project(pyproject, extras, into)
            what = "so only the dependencies in pyproject.toml are installed"
        else:
            what = "and with no pyproject.toml its own dependencies are unknown: list them there"
        self.found.notes.append(
            f"{where} names the project itself. `deploy` sends its code, {what}"
        )

    def read(self, path: Path) -> str:
        name = self.name(path)
        data = read_at_most(MAX_BYTES, path, name, "check --from, --extra and --group")
        # In a legacy encoding, the characters that do not decode are most likely in comments.
        text = data.decode(json.detect_encoding(data), errors="replace")
        if "\0" in text:
            raise UsageError(f"{name} is not text", "save it as UTF-8")
        if name not in self.found.sources:
            self.found.sources.append(name)
        # What editors and `cat` leave behind.
        return re.sub(r"\r+\n?", "\n", text).replace("\ufeff", "").rstrip("\x1a")

    def name(self, path: Path) -> str:
        path = Path(os.path.abspath(path))
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()


def _group_names(pyproject: dict[str, Any]) -> list[str]:
    table = pyproject.get("dependency-groups")
    return sorted(map(canonicalize_name, table)) if isinstance(table, dict) else []


def _parse_lines(text: str) -> Iterator[tuple[int, str, str, Any]]:
    """Yield each line's number, text, requirement and options, as pip's own parser reads them."""
    from pip_requirements_parser import OptionParsingError, get_line_parser, preprocess

    def parse(line: str) -> Any:
        try:
            return get_line_parser()(line)
        except (OptionParsingError, ValueError):  # an option that only the host's pip may know
            return parse(line.rpartition(" --")[0])

    # pip would trip over pasted spaces, and join the next line to a comment that ends in `\`.
    text = re.sub(r"(?m)(^| +)#.*| +$", "", re.sub(r"[^\S\n]", " ", text))
    for number, line in preprocess(text):
        option = _LOCATION.fullmatch(line)
        wanted, options, _ = parse(shlex.join(option.group(1, 3)) if option else line)
        yield number, line, options.editables[0] if options.editables else wanted, options


def _refuse_local(where: str, requirement: str, locations: list[str]) -> None:
    for value in [*locations, requirement] if _LOCAL.match(requirement) else locations:
        if not _URL.match(value) and not value.startswith("/"):
            raise UsageError(
                f"{where}: {value} is a path on this machine, and pip runs on the host",
                "name it by a URL or by its absolute path on the host; "
                "or let `deploy` send its code, and list its dependencies here",
            )


def _parse(line: str, where: str) -> Requirement:
    try:
        return Requirement(line.strip())
    except InvalidRequirement as error:
        raise UsageError(
            f"{where}: {line!r} is not a requirement: {str(error).splitlines()[0]}",
            "write it as pip reads it, such as torch>=2.11",
        ) from None


def _texts(value: object, where: str, key: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise UsageError(f"{where}: `{key}` is not a list of strings", 'write it as ["a", "b"]')
    return value

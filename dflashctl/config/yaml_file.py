"""Read YAML with every scalar as text, and remember the line of every key.

PyYAML's own typing reads `no` as false and `010` as 8, and lets a duplicate key win silently.
"""

import json
from pathlib import Path

import yaml

from dflashctl.agent.common.errors import UsageError
from dflashctl.config.text_file import read_at_most

Location = tuple[str | int, ...]

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # with aliases expanded
_MAX_DEPTH = 20
_QUOTE = (
    "indent with spaces, and quote a value that contains ': ' or ' #' or starts with one of "
    "* & ! % @ { ["
)
_PASTED = "the file contains no-break spaces, as pasted text does: retype its spaces"


class YamlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Location, int] = {}
        self._values = 0
        text = self._read()
        try:
            root = yaml.compose(text, yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            hint = _PASTED if "\xa0" in text else _QUOTE
            where = f"{path}:{mark.line + 1 if mark else 1}"
            raise UsageError(f"{where}: {error.problem}", hint) from None
        except yaml.YAMLError as error:
            raise UsageError(f"{path}: {str(error).splitlines()[0]}", "save it as UTF-8") from None
        except RecursionError:
            raise UsageError(f"{path} is nested too deeply", "check its brackets") from None
        self.data = self._convert(root, ()) if root else None

    def where(self, location: Location) -> str:
        """Return the `file:line` of this key, or of the nearest enclosing one."""
        while location and location not in self._lines:
            location = location[:-1]
        return f"{self.path}:{self._lines.get(location, 1)}"

    def _read(self) -> str:
        hint = "check --config or DFLASHCTL_CONFIG"
        data = read_at_most(MAX_BYTES, self.path, str(self.path), hint)
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise UsageError(f"{self.path}:{line}: this is not UTF-8", "save it as UTF-8") from None

    def _convert(self, node: yaml.Node, location: Location) -> object:
        self._values += 1
        if self._values > MAX_VALUES or len(location) > _MAX_DEPTH:
            raise UsageError(
                f"{self.path} expands to over {MAX_VALUES:,} values or {_MAX_DEPTH} levels",
                "look for aliases that repeat each other",
            )
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, location)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._lines[(*location, index)] = item.start_mark.line + 1
            return [self._convert(item, (*location, i)) for i, item in enumerate(node.value)]
        # A bare ~ is the home folder here, as in `copy_to: ~`.
        return None if node.tag.endswith(":null") and node.value != "~" else node.value

    def _convert_mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, object]:
        own: dict[str, object] = {}
        merged: dict[str, object] = {}
        for key, value in node.value:
            where = f"{self.path}:{key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise UsageError(f"{where}: a key must be plain text", "quote it")
            if key.value in own:
                raise UsageError(f"{where}: duplicate key {key.value!r}", "keep one of the two")
            self._lines[(*location, key.value)] = key.start_mark.line + 1
            converted = self._convert(value, (*location, key.value))
            if key.value != "<<":
                own[key.value] = converted
                continue
            for source in converted if isinstance(converted, list) else [converted]:
                if not isinstance(source, dict):
                    raise UsageError(f"{where}: << merges mappings only", "point it at one")
                merged = {**source, **merged}
        return {**merged, **own}

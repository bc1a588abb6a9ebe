"""Reading a YAML recipe, with errors that name the line."""

import difflib
from pathlib import Path
from typing import Any

import yaml

from trainer.config import settings
from trainer.utils.errors import InputError
from trainer.utils.text_io import as_text, open_bytes, require_decoded

_FORMAT_HINT = "a recipe holds one `key: value` per line, such as `steps: 400`"
_MAX_CHARACTERS = 2**16


def read_recipe(path: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in _entries(path):
        name, line = key.value, key.start_mark.line + 1
        where = f"{path}:{line}"
        if not isinstance(key, yaml.ScalarNode):
            raise InputError(f"{where}: a key must be a plain name", _FORMAT_HINT)
        if name not in settings.FIELDS:
            nearest = difflib.get_close_matches(name.lower(), settings.FIELDS, n=1, cutoff=0)[0]
            raise InputError(f"{where}: unknown key {name!r}", f"the nearest key is {nearest!r}")
        if name in lines:
            raise InputError(
                f"{where}: {name!r} is already set on line {lines[name]}", "remove one of the two"
            )
        lines[name] = line
        try:
            values[name] = settings.parse(name, _text(name, node))
        except ValueError as error:
            raise InputError(f"{where}: {name} {error}", "correct or remove the line") from None
    return values


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    with open_bytes(path) as file:
        text = as_text(file, path).read(_MAX_CHARACTERS + 1)
    require_decoded(text, path, 1)
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{path} is longer than {_MAX_CHARACTERS:,} characters", _FORMAT_HINT)
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InputError(f"{path}:{line}: not valid YAML: {problem}", _FORMAT_HINT) from None
    except RecursionError:
        raise InputError(f"{path} nests too deeply", _FORMAT_HINT) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{path}:{line}: control character {chr(error.character)!r}", "remove it"
        ) from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise InputError(
            f"{path}:{root.start_mark.line + 1}: not a mapping of settings", _FORMAT_HINT
        )
    return list(root.value)


def _text(name: str, node: yaml.Node) -> str:
    """Convert a YAML value to the text that its flag would take."""
    is_list = name in settings.LISTS and isinstance(node, yaml.SequenceNode)
    items = node.value if is_list else [node]
    if not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise ValueError("must be a flat list" if name in settings.LISTS else "takes one value")
    if node.tag.endswith(":null"):
        raise ValueError("has no value")
    if sum(len(item.value) for item in items) > _MAX_CHARACTERS:
        raise ValueError(
            f"is longer than {_MAX_CHARACTERS:,} characters, with its aliases expanded"
        )
    return ",".join(item.value for item in items)

"""The JSON Schema of hosts.yaml, for editors. docs/generate.py writes it to its file.

An editor gives YAML scalars a type, but the loader reads them all as text. So where pydantic's
schema has one type, this one lists every type that the loader accepts.
"""

import ast
import inspect
import itertools
import json
import re
from pathlib import Path
from typing import Any

from dflashctl.config.settings import Settings

SCHEMA_FILE = Path(__file__).with_name("hosts.schema.json")
TITLE = "dflashctl hosts.yaml"

_Schema = dict[str, Any]
_SCALAR = ["string", "number", "boolean"]
_TRUTHS = ("true", "false", "yes", "no", "on", "off", "t", "f", "y", "n", "1", "0")
_DURATION = r"^\s*[0-9]+(\.[0-9]+)?\s*[smhdSMHD]?\s*$"
_LINK = re.compile(r"\[([^][]+)\]\([^)]+\)")
_VARIABLE = "^[A-Za-z_][A-Za-z0-9_]*$"


def descriptions(links: bool = False) -> dict[str, str]:
    """Return each setting's docstring on one line, with its Markdown links or without them."""
    # pydantic's `use_attribute_docstrings` would parse the source at the start of every command.
    body = ast.parse(inspect.getsource(Settings)).body[0].body  # type: ignore[attr-defined]
    texts = {
        ast.unparse(field.target): " ".join(docstring.value.value.split())
        for field, docstring in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign)
    }
    return texts if links else {name: _LINK.sub(r"\1", text) for name, text in texts.items()}


def schema() -> _Schema:
    generated = Settings.model_json_schema()["properties"]
    for name, text in descriptions().items():
        generated[name]["description"] = text
    settings = {name: _setting(strict) for name, strict in generated.items()}
    settings["env"]["propertyNames"] = {"pattern": _VARIABLE}
    settings["env"]["additionalProperties"] = {"type": [*_SCALAR, "null"]}
    references = {name: {"$ref": f"#/definitions/{name}"} for name in settings}
    host = {"type": ["object", "null"], "properties": references, "additionalProperties": False}
    members = {"type": "array", "minItems": 1, "items": {"type": _SCALAR}}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": TITLE,
        "type": "object",
        "required": ["hosts"],
        "properties": {
            "default": {
                "description": "The host or group of a command that names none.",
                "type": [*_SCALAR, "null"],
            },
            "hosts": {
                "description": "The places to run, by name, each with settings of its own.",
                "type": "object",
                "minProperties": 1,
                "additionalProperties": host,
            },
            "groups": {
                "description": "Names for lists of hosts.",
                "type": ["object", "null"],
                "additionalProperties": members,
            },
            **references,
        },
        "additionalProperties": False,
        "definitions": settings,
    }


def schema_text() -> str:
    return json.dumps(schema(), indent=2) + "\n"


def _setting(strict: _Schema) -> _Schema:
    """Return one setting's schema. Each may be null, which means its default."""
    [kind] = [one for one in strict.get("anyOf", [strict]) if one.get("type") != "null"]
    loose = _loosen(kind)
    notes = {key: strict[key] for key in ("description", "default") if strict.get(key) is not None}
    return {**notes, **loose, "type": [*loose["type"], "null"]}


def _loosen(strict: _Schema) -> _Schema:
    """Widen a schema to all types that the loader accepts. `pattern` applies to strings only."""
    kind = strict["type"]
    if "enum" in strict:
        return {
            "type": ["string"],
            "pattern": _any_case(strict["enum"]),
            "examples": strict["enum"],
        }
    if kind == "boolean":
        bounds = {"minimum": 0, "maximum": 1}
        return {"type": ["boolean", "string", "integer"], "pattern": _any_case(_TRUTHS), **bounds}
    if kind == "integer":
        bounds = {key: strict[key] for key in ("minimum", "maximum") if key in strict}
        return {"type": ["integer", "string"], "pattern": r"^\s*\+?[0-9][0-9_]*\s*$", **bounds}
    if kind == "number":  # every float setting is a duration
        least = "exclusiveMinimum" if {"gt", "exclusiveMinimum"} & strict.keys() else "minimum"
        return {"type": ["number", "string"], "pattern": _DURATION, least: 0}
    if kind == "array":
        return {"type": ["array", *_SCALAR], "items": _loosen(strict["items"])}
    if kind == "object":
        return {"type": ["object"], "additionalProperties": _loosen(strict["additionalProperties"])}
    return {"type": _SCALAR, **{key: strict[key] for key in ("minLength",) if key in strict}}


def _any_case(words: list[str] | tuple[str, ...]) -> str:
    """Return a pattern for these words in any case, since JSON Schema has no regex flags."""
    spelled = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return f"^({'|'.join(spelled)})$"

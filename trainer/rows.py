"""Reading JSONL training data into conversations and plain texts."""

import difflib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer import log
from trainer.errors import InputError
from trainer.files import read_lines

Message = dict[str, Any]

_ROLES = ("system", "user", "assistant", "tool")
_PROMPTS = ("prompt", "question")
_RESPONSES = ("response", "completion", "answer", "output")
_SHAPES = (
    'each line holds one object: {"messages": [...]}, {"prompt": ..., "response": ...}, '
    '{"prompt": ...} or {"text": ...}'
)
_FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Row:
    """A conversation, or a plain text when `messages` is empty."""

    where: str
    messages: tuple[Message, ...] = ()
    text: str = ""
    unfinished: bool = False
    """The last response hit a length limit, so no end-of-turn token belongs after it."""

    @property
    def needs_response(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] != "assistant"

    def to_json(self) -> dict[str, Any]:
        if not self.messages:
            return {"text": self.text}
        ending = {"finish_reason": "length"} if self.unfinished else {}
        return {"messages": list(self.messages), **ending}


def read_rows(path: Path, limit: int | None = None) -> list[Row]:
    rows: list[Row] = []
    faults: list[str] = []
    for number, line in read_lines(path):
        if not line.strip():
            continue
        if len(rows) == limit:
            log.notice(f"data: using only the first {log.count(limit, 'row')} of {path} (max_rows)")
            break
        if not rows and not faults:
            _refuse_other_formats(path, line.strip())
        try:
            rows.append(parse_row(line, f"{path}:{number}"))
        except ValueError as error:
            faults.append(f"{path}:{number}: {error}")
    if faults:
        shown = faults[:_FAULTS_SHOWN]
        if len(faults) > len(shown):
            shown.append(f"and {len(faults) - len(shown)} more")
        raise InputError("\n  ".join([f"{log.count(len(faults), 'bad row')}", *shown]), _SHAPES)
    if not rows:
        raise InputError(f"{path} holds no rows", _SHAPES)
    return rows


def _refuse_other_formats(path: Path, first_line: str) -> None:
    if first_line.startswith("[") or first_line == "{":
        each = ".[]" if first_line.startswith("[") else "."
        raise InputError(
            f"{path} holds a JSON array or indented JSON, not one object a line",
            f"convert it with: jq -c '{each}' {path} > rows.jsonl",
        )
    if first_line.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer", "fetch the data with: git lfs pull")


def parse_row(line: str, where: str) -> Row:
    """Raises ValueError with what is wrong."""
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg} (column {error.colno})") from None
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    # Exported tables hold null in every column that a row does not use.
    record = {key: value for key, value in record.items() if value is not None}
    unfinished = record.get("finish_reason") == "length"
    if "messages" in record:
        return Row(where, _messages(record["messages"]), unfinished=unfinished)
    if any(key in record for key in _PROMPTS):
        return Row(where, _pair(record), unfinished=unfinished)
    if "text" in record:
        return Row(where, text=_string(record, "text"))
    raise ValueError(f"no messages, prompt or text among the keys {list(record)}")


def _messages(turns: Any) -> tuple[Message, ...]:
    if not isinstance(turns, list) or not turns:
        raise ValueError("messages must be a list with at least one turn")
    for number, turn in enumerate(turns, 1):
        if not isinstance(turn, dict) or turn.get("role") not in _ROLES:
            raise ValueError(f"turn {number} needs a role out of {', '.join(_ROLES)}")
        _string(turn, "content", f"the content of turn {number}")
    if turns[0]["role"] == "assistant":
        raise ValueError("the first turn is the assistant's, so it answers no prompt")
    return tuple(turns)


def _pair(record: dict[str, Any]) -> tuple[Message, ...]:
    turns = []
    for role, keys in (("system", ("system",)), ("user", _PROMPTS), ("assistant", _RESPONSES)):
        found = [key for key in keys if key in record]
        if len(found) > 1:
            raise ValueError(f"both {found[0]} and {found[1]} are set; keep one")
        turns += [{"role": role, "content": _string(record, key)} for key in found]
    if turns[-1]["role"] == "user":
        # Otherwise the target would quietly answer a prompt whose response has a misspelt key.
        for key in record:
            if near := difflib.get_close_matches(key.lower(), _RESPONSES, n=1, cutoff=0.85):
                raise ValueError(f"unknown key {key!r}; did you mean {near[0]!r}?")
    return tuple(turns)


def _string(record: dict[str, Any], key: str, label: str | None = None) -> str:
    value = record.get(key)
    if not isinstance(value, str):
        raise ValueError(f"{label or key} must be a string, not {json.dumps(value)[:40]}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{label or key} holds half of a \\u surrogate pair") from None
    return value

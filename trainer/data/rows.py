"""A row of training data, parsed from any of the common JSON layouts."""

import difflib
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from trainer.data.traffic import (
    CONVERSATIONS,
    PROMPTS,
    REASONING,
    RESPONSES,
    decoded,
    from_log,
    normalized,
    request_of,
)

Message = dict[str, Any]

SHAPES = (
    'a row is {"messages": [...]}, {"conversations": [...]}, {"prompt": ..., "response": ...}, '
    '{"prompt": ...} or {"text": ...}'
)

_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


@dataclass(frozen=True)
class Row:
    """A conversation, or a plain text when `messages` is empty."""

    where: str
    messages: tuple[Message, ...] = ()
    text: str = ""
    unfinished: bool = False
    """The last response hit a length limit, so no end-of-turn token belongs after it."""
    tools: tuple[dict[str, Any], ...] = ()

    @property
    def needs_response(self) -> bool:
        return bool(self.messages) and self.messages[-1]["role"] != "assistant"

    @property
    def is_plain(self) -> bool:
        """Whether no turn has reasoning, tool calls or a weight of 0."""
        special = ("tool_calls", *REASONING)
        return not any(turn.get("weight") == 0 or turn.keys() & special for turn in self.messages)

    def as_request(self) -> "Row":
        """The row without the responses at its end."""
        turns = list(self.messages)
        while turns and turns[-1]["role"] == "assistant":
            turns.pop()
        return replace(self, messages=tuple(turns), unfinished=False)

    def to_json(self) -> dict[str, Any]:
        """The canonical form. Checkpoints and response files hash it, so never change it."""
        if not self.messages:
            return {"text": self.text}
        ending = {"finish_reason": "length"} if self.unfinished else {}
        tools = {"tools": list(self.tools)} if self.tools else {}
        return {"messages": list(self.messages), **ending, **tools}


def parse_row(record: Any, where: str, *, legacy: bool = False) -> Row:
    """Parse one record. Raises ValueError with what is wrong with it.

    `legacy` reads it as release 0.2.0 did, which knew no logs of traffic.
    """
    if not isinstance(record, dict):
        raise ValueError("not a JSON object")
    record = normalized(record)
    if legacy:
        return _row(record, where)
    try:
        return _row(from_log(record), where)
    except ValueError:
        # A logged response may be unusable, as a refusal is. The target then answers instead.
        for simpler in (record, from_log(request_of(record))):
            with suppress(ValueError):
                return _row(simpler, where)
        raise


def _row(record: dict[str, Any], where: str) -> Row:
    if key := next((key for key in CONVERSATIONS if key in record), None):
        turns = _turns(record[key], key)
    elif any(key in record for key in PROMPTS):
        turns = _pair(record)
    elif "text" in record:
        return _storable(Row(where, text=_string(record["text"], "text")))
    else:
        raise ValueError(f"no messages, prompt or text among the keys {list(record)[:20]}")
    if turns[0]["role"] == "assistant":
        raise ValueError("the first turn is the assistant's, so it answers no prompt")
    if record.get("system") and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": _string(record["system"], "system")})
    unfinished = record.get("finish_reason") == "length"
    return _storable(Row(where, tuple(turns), unfinished=unfinished, tools=_tools(record)))


def _turns(turns: Any, key: str) -> list[Message]:
    if not isinstance(turns, list) or not turns:
        raise ValueError(f"{key} must be a list with at least one turn")
    return [_turn(turn, number) for number, turn in enumerate(turns, 1)]


def _turn(stored: Any, number: int) -> Message:
    turn = normalized(stored) if isinstance(stored, dict) else {}
    speaker = turn.pop("from", None)
    role = _ROLES.get(str(turn.get("role", speaker)).lower())
    if role is None:
        raise ValueError(f"turn {number} needs a role: system, user, assistant or tool")
    content = turn.pop("value", "" if turn.get("tool_calls") else None)
    content = turn.get("content", content)
    if isinstance(content, list):
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ValueError(f"turn {number} holds a part that is not text, such as an image")
        content = "".join(part["text"] for part in content)
    return turn | {"role": role, "content": _string(content, f"the content of turn {number}")}


def _pair(record: dict[str, Any]) -> list[Message]:
    turns: list[Message] = []
    for role, keys in (("user", PROMPTS), ("assistant", RESPONSES)):
        found = [key for key in keys if key in record]
        if len(found) > 1:
            raise ValueError(f"both {found[0]} and {found[1]} are set; keep one")
        for key in found:
            if isinstance(record[key], list):
                turns += _turns(record[key], key)
                continue
            content = _string(record[key], key)
            if key == "instruction" and record.get("input"):
                content += "\n\n" + _string(record["input"], "input")
            turns.append({"role": role, "content": content})
    if turns[-1]["role"] == "user":
        # Otherwise the target would quietly answer a prompt whose response has a misspelt key.
        for key in record:
            if near := difflib.get_close_matches(key, RESPONSES, n=1, cutoff=0.85):
                raise ValueError(f"unknown key {key!r}; did you mean {near[0]!r}?")
    return turns


def _tools(record: dict[str, Any]) -> tuple[dict[str, Any], ...]:
    # Tables keep them as JSON text, since each tool has a schema of its own.
    tools = decoded(record.get("tools") or [])
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError("tools must be a list of JSON schemas")
    return tuple(tools)


def _string(value: Any, label: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{label} must be a string, not {json.dumps(value, default=repr)[:40]}")
    return value


def _storable(row: Row) -> Row:
    try:
        json.dumps(row.to_json(), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ValueError("the row holds half of a \\u surrogate pair") from None
    except (TypeError, RecursionError) as error:
        raise ValueError(f"a turn holds a value that is not JSON: {error}") from None
    return row

"""Rewriting logs of API traffic, and ShareGPT's tool calls, as plain rows of `messages`.

Nothing is refused here: what is not recognised is left as it is, for `parse_row` to judge.
"""

import json
import re
from typing import Any

CONVERSATIONS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction")
RESPONSES = ("response", "completion", "answer", "output")
REASONING = ("reasoning_content", "reasoning", "thinking")
"""The names that servers and chat templates give to a turn's reasoning."""
CUT_OFF = ("length", "abort", "content_filter", "error")
"""The finish reasons of a response that the target did not end."""

_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}
_AWAITING_A_RESPONSE = ("system", "user", "human", "tool", "observation", "function_response")
_BODIES = ("chat.completion", "chat.completion.chunk", "text_completion", "response", "error")
"""The values of `object` in the bodies of OpenAI's API."""
# Server-sent events, which may begin with comments and an event's name.
_STREAM = re.compile(r"(?:(?:(?:event|id|retry)?:[^\n]*|\r)?\n)*data: ?\{")


def normalized(record: dict[str, Any]) -> dict[str, Any]:
    """The record with lower-case keys and no nulls, which tables hold in every unused column."""
    used = {key: value for key, value in record.items() if value is not None}
    return {key.lower(): used.get(key.lower(), value) for key, value in used.items()}


def decoded(value: Any) -> Any:
    """The value that a JSON text stands for. Anything else is returned unchanged."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def request_of(record: dict[str, Any]) -> dict[str, Any]:
    """A normalized log's request, without its response. Empty for a plain prompt or text."""
    if record.keys() & CONVERSATIONS:
        return {key: value for key, value in record.items() if key not in (*RESPONSES, "choices")}
    return _nested_request(record)


def _nested_request(record: dict[str, Any]) -> dict[str, Any]:
    """The request under `request` or `body`, unless the record has a prompt of its own."""
    if record.keys() & (*CONVERSATIONS, *PROMPTS, "text"):
        return {}
    request = decoded(record.get("request", record.get("body")))
    return normalized(request) if isinstance(request, dict) else {}


def from_log(record: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a normalized record."""
    record = record | _nested_request(record)
    status = decoded(record.get("status_code", record.get("status")))
    has_failed = status is not None and status in range(400, 600)
    record = record | {k: {} if has_failed else _body(record[k]) for k in RESPONSES if k in record}
    answer, finish_reason = _completion(record)
    key = next((key for key in CONVERSATIONS if key in record), None)
    if key and isinstance(record[key], list) and record[key]:
        turns = [_turn(turn) for turn in record[key]]
        if _role(turns[-1]) not in _AWAITING_A_RESPONSE:
            answer, finish_reason = [], None
        elif not answer:
            answer = _response(record)
        record = record | {key: [*turns, *map(_turn, answer)]}
    elif answer:
        record = {key: value for key, value in record.items() if key not in RESPONSES}
        record["response"] = answer
    for key in (*PROMPTS, *RESPONSES):
        if isinstance(record.get(key), list):
            record = record | {key: [_turn(turn) for turn in record[key]]}
    return {"finish_reason": "length"} | record if finish_reason in CUT_OFF else record


def _body(response: Any) -> Any:
    """Decode a server's body that a log kept as text. The target's own text stays, even as JSON."""
    if isinstance(response, str) and _STREAM.match(response):
        return {}
    match body := decoded(response):
        case {"object": kind} | [{"object": kind}, *_] if kind in _BODIES:
            return body
        case {"error": _, **others} if not others or others.get("type") == "error":
            return body
        case (
            {"choices": [{"finish_reason": _}, *_]}
            | {"type": "message", "role": "assistant"}  # Anthropic's API.
            | {"message": {"role": "assistant"}, "done": _}  # Ollama's.
        ):
            return body
    return response


def _completion(record: dict[str, Any]) -> tuple[list[Any], Any]:
    """The turn and the finish reason of a chat completion, in the record or under `response`."""
    response = record.get("response")
    # OpenAI's batch files keep it one level further down.
    for body in (record, response, response.get("body") if isinstance(response, dict) else None):
        match body:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                return [{"role": "assistant"} | normalized(message)], choice.get("finish_reason")
            case {"choices": [{"text": str(text), "finish_reason": reason}, *_]}:
                return [{"role": "assistant", "content": text}], reason
            case {"type": "message", "content": content, "stop_reason": reason}:
                is_cut = reason == "max_tokens"
                return [{"role": "assistant", "content": content}], "length" if is_cut else None
    return [], None


def _response(record: dict[str, Any]) -> list[Any]:
    """The turns that stand beside a conversation as its response."""
    beside = {key: record[key] for key in ("reasoning_content", "tool_calls") if record.get(key)}
    match next((record[key] for key in RESPONSES if key in record), None):
        case str(text):
            return [{"role": "assistant", "content": text, **beside}]
        case dict(message) if message.keys() & {"content", "tool_calls"}:
            return [{"role": "assistant"} | message]
        case [{"role": _} | {"from": _}, *_] as turns:
            return list(turns)
    return []


def _role(turn: Any) -> str:
    return str(turn.get("role", turn.get("from"))).lower() if isinstance(turn, dict) else ""


def _turn(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    turn = normalized(stored)
    role = _role(turn)
    if role in _ROLES:
        turn["role"] = _ROLES[role]
    if role == "function_call" and (calls := _calls(turn.get("content", turn.get("value")))):
        turn |= {"content": "", "tool_calls": calls}
    elif not turn.get("tool_calls") and (calls := _calls(turn.get("function_call"))):
        turn["tool_calls"] = calls
    if isinstance(calls := decoded(turn.get("tool_calls")), list):
        turn["tool_calls"] = calls
    if isinstance(turn.get("weight"), str) and decoded(turn["weight"]) == 0:
        turn["weight"] = 0
    if "value" not in turn and any(turn.get(key) for key in REASONING):
        turn.setdefault("content", "")
    return turn


def _calls(stored: Any) -> list[dict[str, Any]]:
    """OpenAI's `tool_calls` for one or more {"name": ..., "arguments": ...}, or else nothing."""
    calls = decoded(stored)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        return []
    return [
        {
            "type": "function",
            "function": {
                "name": call["name"],
                "arguments": call.get("arguments", call.get("parameters", {})),
            },
        }
        for call in calls
    ]

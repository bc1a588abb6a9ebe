"""Tool calls, in the forms that servers and chat templates take.

Their arguments are JSON text in OpenAI's format, and objects in most chat templates.
"""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.data.rows import Message
from trainer.data.traffic import decoded


def with_arguments(call: Any, *, as_text: bool) -> Any:
    """The call with its arguments as JSON text or as an object. Broken JSON stays text."""
    match call:
        case {"function": dict(function)}:
            return call | {"function": with_arguments(function, as_text=as_text)}
        case {"name": _}:
            arguments = call.get("arguments") or {}
            if not as_text and isinstance(parsed := decoded(arguments), dict):
                arguments = parsed
            elif not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            return call | {"arguments": arguments}
    return call


def with_ids(turns: Iterable[Message]) -> Iterator[Message]:
    """Number the calls that have no id, as in ShareGPT, and match the results to them in order."""
    waiting: list[Any] = []
    for number, turn in enumerate(turns):
        if isinstance(calls := turn.get("tool_calls"), list) and calls:
            # Mistral's templates demand nine letters and digits.
            calls = [
                call | {"id": call.get("id") or f"c{number:05}{index:03}"}
                if isinstance(call, dict)
                else call
                for index, call in enumerate(calls)
            ]
            waiting = [call["id"] for call in calls if isinstance(call, dict)]
            yield turn | {"tool_calls": calls}
        elif turn["role"] == "tool" and waiting:
            yield {"tool_call_id": waiting.pop(0)} | turn
        else:
            yield turn


def lacks_name(call: Any) -> bool:
    function = call.get("function") or call if isinstance(call, dict) else None
    return isinstance(function, dict) and not function.get("name")


def broken_arguments(call: Any) -> str:
    """The call's arguments if they are text that is not a JSON object, or else the empty string."""
    match call:
        case {"function": {"arguments": str(text)}} | {"arguments": str(text)}:
            return "" if isinstance(decoded(text), dict) else text
    return ""

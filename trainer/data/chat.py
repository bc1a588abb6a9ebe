"""Rendering conversations with the target's chat template, and locating the assistant's text.

Many templates have no generation tags. So a response is defined as whatever the template adds to
the prompt that a server would build for it. What a template does with a part of a turn is found by
rendering the turn with a marker in that part.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from trainer.data.rows import Message, Row
from trainer.data.tool_calls import broken_arguments, lacks_name, with_arguments, with_ids
from trainer.data.traffic import REASONING
from trainer.utils.errors import BadRow, InputError

# Between private-use characters, so that no row holds it.
_MARKER = "\ue000MARKER\ue000"
_GREETING = {"role": "user", "content": "Hello"}


@dataclass(frozen=True)
class Passage:
    text: str
    spans: tuple[tuple[int, int], ...]
    """The supervised ranges of characters."""
    without_reasoning: bool = False
    """The last turn's reasoning was left out, because thinking is off."""


class Chat:
    def __init__(
        self, tokenizer: Any, stop_ids: Sequence[int], thinking: bool | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self.options = {} if thinking is None else {"enable_thinking": thinking}
        self._stops: list[str] = [tokenizer.decode([token]) for token in stop_ids]

    def prompt(self, row: Row) -> str:
        """Render the prompt that a server would give the target for the row's last response."""
        return self._render(self._as_served(row), len(row.as_request().messages), as_prompt=True)

    def passages(self, row: Row) -> list[Passage]:
        """One passage for the row, or several if the template rewrites earlier turns.

        Qwen3, for one, drops a turn's reasoning once another turn follows. Each response is then
        trained in the context that it has when it is served.
        """
        row = self._as_served(row)
        passages: list[Passage] = []
        for index, message in enumerate(row.messages):
            if not self._is_supervised(message):
                continue
            prompt = self._render(row, index, as_prompt=True)
            unfinished = row.unfinished and index == len(row.messages) - 1
            so_far = replace(row, messages=row.messages[: index + 1], unfinished=unfinished)
            response, lost = self._response(so_far, prompt)
            continues = passages and prompt.startswith(passages[-1].text)
            earlier = passages.pop() if continues else Passage("", ())
            spans = (*earlier.spans, (len(prompt), len(prompt + response)))
            passages.append(Passage(prompt + response, spans, lost or earlier.without_reasoning))
        return passages

    def _is_supervised(self, turn: Message) -> bool:
        return bool(turn["role"] == "assistant" and turn.get("weight") != 0)

    def _as_served(self, row: Row) -> Row:
        """The row in the form in which a server would hand it to this template."""
        turns = []
        for stored in with_ids(row.messages):
            turn = _without(stored, "tool_calls", *REASONING)
            if reasoning := next(filter(None, map(stored.get, REASONING)), None):
                turn |= dict.fromkeys(REASONING, reasoning)
            if calls := stored.get("tool_calls"):
                if not isinstance(calls, list) or any(map(lacks_name, calls)):
                    raise BadRow(f"{row.where}: tool_calls must be a list of calls with names")
                as_text = self._takes_arguments_as_text
                turn["tool_calls"] = [with_arguments(call, as_text=as_text) for call in calls]
            turns.append(turn)
        return replace(row, messages=tuple(turns))

    def _response(self, row: Row, prompt: str) -> tuple[str, bool]:
        """What the target writes after `prompt` for the last turn, and if its reasoning is lost."""
        turn = row.messages[-1]
        if calls := turn.get("tool_calls"):
            if row.unfinished and broken_arguments(calls[-1]):
                # The length limit fell inside this call, and a template would complete it.
                return self._response(_ending_in(row, _without_last_call(turn)), prompt)
            self._require_calls_shown(row)
        reasoning = turn.get("reasoning_content")
        if not reasoning:
            return self._answer(row, prompt), False
        if not isinstance(reasoning, str):
            raise BadRow(f"{row.where}: the reasoning of turn {len(row.messages)} must be a string")
        still_open = row.unfinished and not turn["content"] and not calls
        marked = self._text(_ending_in(row, turn | dict.fromkeys(REASONING, reasoning + _MARKER)))
        if _MARKER in marked and marked.startswith(prompt):
            response = marked.partition(_MARKER)[0] if still_open else self._text(row)
            return response[len(prompt) :], False
        bare = _ending_in(row, _without(turn, *REASONING))
        if tag := self._opened_tag(prompt):
            # R1's prompt opens <think>, and its template keeps no reasoning in any turn.
            answer = self._answer(bare, prompt).lstrip("\n")
            closed = reasoning.strip("\n") + f"\n</{tag}>\n\n{answer}"
            return (reasoning if still_open else closed), False
        if _MARKER in marked or self.options.get("enable_thinking") is False:
            # With thinking off, the prompt has already closed an empty reasoning section.
            return self._answer(bare, prompt), True
        raise BadRow(
            f"{row.where}: the target's chat template has no place for the reasoning "
            f"of turn {len(row.messages)}",
            "pass --thinking false to train without it",
        )

    def _answer(self, row: Row, prompt: str) -> str:
        """What the target writes after `prompt` for a last turn that has no reasoning."""
        turn = row.messages[-1]
        verbatim = str(turn["content"]) + ("" if row.unfinished else self._ending[0])
        try:
            text = self._text(row)
        except BadRow:
            # gpt-oss refuses a turn that holds its own special tokens, as `prepare` decodes them.
            if any(token in turn["content"] for token in self._tokenizer.get_added_vocab()):
                return verbatim
            raise
        if not turn.get("tool_calls"):
            # The prompt may open something, such as <think>, that a stored turn does not show.
            if row.unfinished or not text.startswith(prompt):
                return verbatim
        elif not text.startswith(prompt):
            # The response then begins where a stored turn's content would.
            marked = self._text(_ending_in(row, {"role": "assistant", "content": _MARKER}))
            prompt = marked.partition(_MARKER)[0]
            if not text.startswith(prompt):
                raise self._no_place_for_call(row)
        return text[len(prompt) :]

    def _require_calls_shown(self, row: Row) -> None:
        turn, text = row.messages[-1], self._text(row)
        if text == self._text(_ending_in(row, _without_last_call(turn))):
            raise self._no_place_for_call(row)
        if not all(broken_arguments(call) in text for call in turn["tool_calls"]):
            raise BadRow(
                f"{row.where}: the arguments of a tool call in turn {len(row.messages)} "
                "are not a JSON object"
            )

    def _no_place_for_call(self, row: Row) -> BadRow:
        return BadRow(
            f"{row.where}: the target's chat template has no place for a tool call "
            f"of turn {len(row.messages)}",
            'give that turn "weight": 0',
        )

    def _opened_tag(self, prompt: str) -> str | None:
        """The name of a tag, such as <think>, that the prompt opens and the template knows."""
        opened = re.search(r"<(\w+)>\s*\Z", prompt[-64:])
        known = opened and f"</{opened[1]}>" in str(self._tokenizer.chat_template)
        return opened[1] if opened and known else None

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Whether the template pastes a call's arguments in, so that an object would spoil it."""

        def rendered(arguments: Any) -> str | None:
            function = {"name": "probe", "arguments": arguments}
            call = {"id": "call00000", "type": "function", "function": function}
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            try:
                return self._render(Row("a tool call", (_GREETING, turn)), 2)
            except BadRow:
                return None

        of_object = rendered({"key": "value"})
        spoiled = of_object is None or "{'key': 'value'}" in of_object
        return spoiled and rendered('{"key": "value"}') is not None

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """The text after a response: the part that the model writes, and the template's rest."""
        turns = (_GREETING, {"role": "assistant", "content": _MARKER})
        ending = self._render(Row("a two-turn conversation", turns), 2).rpartition(_MARKER)[2]
        stops = [ending.index(stop) + len(stop) for stop in self._stops if stop and stop in ending]
        cut = min(stops, default=len(ending.rstrip()))
        return ending[:cut], ending[cut:]

    def _text(self, row: Row) -> str:
        """Render the row up to the last character that the target writes."""
        closing, trailer = self._ending
        text = self._render(row, len(row.messages)).removesuffix(trailer)
        return text.removesuffix(closing) if row.unfinished else text

    def _render(self, row: Row, turns: int, *, as_prompt: bool = False) -> str:
        if not self._tokenizer.chat_template:
            raise InputError(
                f"{row.where}: this row is a conversation, but the target has no chat template",
                'use the model\'s chat version, or give rows of {"text": ...}',
            )
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(row.messages[:turns]),
                tools=list(row.tools) or None,
                tokenize=False,
                add_generation_prompt=as_prompt,
                **self.options,
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(
                f"{row.where}: the target's chat template refuses this row: {error}"
            ) from error
        return text


def _ending_in(row: Row, turn: Message) -> Row:
    return replace(row, messages=(*row.messages[:-1], turn))


def _without(turn: Message, *keys: str) -> Message:
    return {key: value for key, value in turn.items() if key not in keys}


def _without_last_call(turn: Message) -> Message:
    earlier = turn["tool_calls"][:-1]
    return turn | {"tool_calls": earlier} if earlier else _without(turn, "tool_calls")

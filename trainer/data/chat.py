"""Rendering conversations with the target's chat template, and locating the assistant's text.

Many templates have no generation tags. So a response is defined as whatever the template adds to
the prompt that a server would build for it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from trainer.data.rows import Row
from trainer.utils.errors import BadRow, InputError

_REASONING = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class Passage:
    text: str
    spans: tuple[tuple[int, int], ...]
    """The supervised ranges of characters."""


class Chat:
    def __init__(
        self, tokenizer: Any, stop_ids: Sequence[int], thinking: bool | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self.options = {} if thinking is None else {"enable_thinking": thinking}
        self._stops: list[str] = [tokenizer.decode([token]) for token in stop_ids]

    def prompt(self, row: Row) -> str:
        """Render the prompt that a server would give the target for the row's last response."""
        return self._render(row, len(row.as_request().messages), as_prompt=True)

    def passages(self, row: Row) -> list[Passage]:
        """One passage for the row, or several if the template rewrites earlier turns.

        Qwen3, for one, drops a turn's reasoning once another turn follows. Each response is then
        trained in the context that it has when it is served.
        """
        passages: list[Passage] = []
        for index, message in enumerate(row.messages):
            if message["role"] != "assistant":
                continue
            prompt = self._render(row, index, as_prompt=True)
            text = prompt + self._response(row, index, prompt)
            continues = passages and prompt.startswith(passages[-1].text)
            earlier = passages.pop().spans if continues else ()
            passages.append(Passage(text, (*earlier, (len(prompt), len(text)))))
        return passages

    def _response(self, row: Row, index: int, prompt: str) -> str:
        """The text that the target writes after `prompt` to produce turn `index`."""
        message, (closing, trailer) = row.messages[index], self._ending
        text = self._render(row, index + 1).removesuffix(trailer)
        unfinished = row.unfinished and index == len(row.messages) - 1
        if not any(message.get(key) for key in ("tool_calls", *_REASONING)):
            # The prompt may open something, such as <think>, that a stored turn does not show.
            if unfinished or not text.startswith(prompt):
                return str(message["content"]) + ("" if unfinished else closing)
        elif not text.startswith(prompt):
            # With thinking off, the prompt has already closed an empty reasoning section.
            bare = {key: value for key, value in message.items() if key not in _REASONING}
            row = replace(row, messages=(*row.messages[:index], bare))
            text = self._render(row, index + 1).removesuffix(trailer)
        mismatches = (n for n, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b)
        response = text[next(mismatches, len(prompt)) :]
        return response.removesuffix(closing) if unfinished else response

    @cached_property
    def _ending(self) -> tuple[str, str]:
        """The text after a response: the part that the model writes, and the template's rest."""
        marker = "THE-RESPONSE"
        turns = ({"role": "user", "content": "Hello"}, {"role": "assistant", "content": marker})
        ending = self._render(Row("a two-turn conversation", turns), 2).rpartition(marker)[2]
        stops = [ending.index(stop) + len(stop) for stop in self._stops if stop and stop in ending]
        cut = min(stops, default=len(ending.rstrip()))
        return ending[:cut], ending[cut:]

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

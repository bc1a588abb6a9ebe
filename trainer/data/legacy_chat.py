"""Rendering as release 0.2.0 did, faults included, for the runs that it began. Never change it."""

from dataclasses import replace

from trainer.data.chat import Chat
from trainer.data.rows import Message, Row

_REASONING = ("reasoning_content", "reasoning", "thinking")


class LegacyChat(Chat):
    def _is_supervised(self, turn: Message) -> bool:
        return bool(turn["role"] == "assistant")

    def _as_served(self, row: Row) -> Row:
        return row

    def _response(self, row: Row, prompt: str) -> tuple[str, bool]:
        *earlier, turn = row.messages
        closing, trailer = self._ending
        text = self._render(row, len(row.messages)).removesuffix(trailer)
        if not any(turn.get(key) for key in ("tool_calls", *_REASONING)):
            if row.unfinished or not text.startswith(prompt):
                return str(turn["content"]) + ("" if row.unfinished else closing), False
        elif not text.startswith(prompt):
            bare = {key: value for key, value in turn.items() if key not in _REASONING}
            row = replace(row, messages=(*earlier, bare))
            text = self._render(row, len(row.messages)).removesuffix(trailer)
        mismatches = (n for n, (a, b) in enumerate(zip(prompt, text, strict=False)) if a != b)
        response = text[next(mismatches, len(prompt)) :]
        return (response.removesuffix(closing) if row.unfinished else response), False

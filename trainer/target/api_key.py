"""The server's key, which must show in no message and no file, even if the server repeats it."""

import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trainer.utils.errors import InputError

_HIDDEN = "[OPENAI_API_KEY]"


@dataclass(frozen=True)
class ApiKey:
    value: str = field(repr=False)

    @staticmethod
    def of_environment() -> "ApiKey":
        value = os.environ.get("OPENAI_API_KEY", "").strip()
        # The HTTP library would refuse it too, but it quotes the header.
        if not (value.isascii() and value.isprintable()):
            raise InputError(
                "OPENAI_API_KEY holds a line break or a character that is not ASCII",
                "set it to the key alone",
            )
        return ApiKey(value)

    def hidden_in(self, message: str) -> str:
        return self._pattern.sub(_HIDDEN, message) if self.value else message

    def hidden_in_data(self, value: Any) -> Any:
        """Hide the key in each string of a JSON value, unless it is a placeholder such as EMPTY.

        A response may hold a word or a short number by chance, and hiding that would spoil it.
        """
        if len(self.value) < (12 if self.value.isalpha() else 8):
            return value
        match value:
            case str():
                return self.hidden_in(value)
            case list():
                return list(map(self.hidden_in_data, value))
            case dict():
                return {self.hidden_in(k): self.hidden_in_data(v) for k, v in value.items()}
        return value

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Matches the key as it is, or escaped for JSON, a URL or HTML."""

        def spelt(character: str) -> str:
            if character.isalnum():
                return character
            code = f"{ord(character):02x}"
            return rf"(?i:\\{{0,7}}(?:{re.escape(character)}|u00{code})|%{code}|&#?\w{{2,5}};)"

        return re.compile("".join(map(spelt, self.value)))

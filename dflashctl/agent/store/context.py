"""What a request's handler has at hand: the workspace, and the line back to the CLI."""

from __future__ import annotations

import select
import sys
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from ..common.messages import Place
from ..common.protocol import Channel
from ..common.text import redact
from .workspace import Workspace


class Context:
    def __init__(self, channel: Channel, place: Place, cleanup: ExitStack) -> None:
        self.channel = channel
        self.place = place
        self.cleanup = cleanup  # unwound when the agent exits
        self.secrets: list[str] = []
        self.kept: dict[str, Any] = {}  # what one request leaves for the next

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace.open(self.place)

    def send(self, **message: object) -> None:
        """Tell the CLI, if it still listens. Work that was begun goes on without it."""
        with suppress(OSError):
            self.channel.send(message)

    def notice(self, text: str) -> None:
        self.send(event="notice", data=redact(text, self.secrets))

    def pause(self, seconds: float) -> None:
        """Sleep, or raise EOFError once the CLI has gone. It sends nothing while it waits."""
        if select.select([sys.stdin], [], [], seconds)[0]:
            raise EOFError

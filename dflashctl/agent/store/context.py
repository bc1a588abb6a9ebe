"""What a request's handler works with: the workspace, and the connection to the CLI."""

from __future__ import annotations

import select
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from ..common.files import damage
from ..common.messages import Place
from ..common.protocol import Channel
from ..common.redaction import Masking, redact_all
from ..common.requests import NOTICE, PROGRAM_STARTED, A, Event, R, Request
from ..common.secrets import learn
from ..system.env_file import secrets_in
from ..system.paths import host_path
from .workspace import Workspace

HANDLERS: dict[str, Callable[[Context, Any], object]] = {}


def handles(request: Request[A, R]) -> Callable[[Callable[[Context, A], R]], None]:
    """Register a function as the handler of a request. mypy checks that their types agree."""

    def register(handler: Callable[[Context, A], R]) -> None:
        HANDLERS[request.name] = handler

    return register


class Context:
    """A handler's context. It outlasts a request, which can leave state for the next in `kept`."""

    def __init__(self, channel: Channel, place: Place, cleanup: ExitStack) -> None:
        self.channel, self.place, self._cleanup = channel, place, cleanup
        self.kept: dict[str, Any] = {}
        self._held: dict[str, ExitStack] = {}
        self._verbatim = False
        damage.report = self.notice

    @cached_property
    def workspace(self) -> Workspace:
        return Workspace.open(self.place)

    def mask_replies(self, masking: Masking) -> None:
        """Learn what to mask in the replies to the request that has just arrived."""
        learn(masking["secrets"])
        if masking["env_file"]:
            learn(secrets_in(host_path(masking["env_file"], self.place)))
        self._verbatim = masking["verbatim"]

    def hold(self, purpose: str) -> ExitStack:
        """Release what was held for this purpose, and return the stack that holds the next.

        Locks and sockets on that stack outlast the request, and are released when the agent exits.
        """
        if purpose not in self._held:
            self._held[purpose] = self._cleanup.enter_context(ExitStack())
        self._held[purpose].close()
        return self._held[purpose]

    def send(self, **message: object) -> None:
        """Send to the CLI if it still listens. Work that has begun continues without it."""
        is_text = "error" in message or message.get("event") in (NOTICE.name, PROGRAM_STARTED.name)
        with suppress(OSError):
            self.channel.send(message if self._verbatim and not is_text else redact_all(message))

    def emit(self, event: Event[A], data: A) -> None:
        self.send(event=event.name, data=data)

    def notice(self, text: str) -> None:
        self.emit(NOTICE, text)

    def pause(self, seconds: float) -> None:
        """Sleep, or raise EOFError if the CLI has disconnected."""
        if select.select([sys.stdin], [], [], seconds)[0]:
            raise EOFError

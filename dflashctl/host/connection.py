"""The conversation with one agent, which lasts for one command."""

import logging
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from dflashctl.agent.common import errors
from dflashctl.agent.common.errors import HostError
from dflashctl.agent.common.messages import Place
from dflashctl.agent.common.protocol import HANDSHAKE, Channel
from dflashctl.config.load import HostConfig
from dflashctl.host.machine import Machine, NoPython
from dflashctl.host.payload import ARGUMENTS, agent_payload
from dflashctl.host.transport import Command, no_answer

# On top of `connect_timeout`: time for pct to start, and for a person to type a passphrase.
_HANDSHAKE_TIMEOUT = 60
_INSTALL = "install it with: "
# sshd drops logins at random once ten are under way.
_MAX_LOGINS = 8
_LOGINS: dict[str | None, threading.Semaphore] = {}

_log = logging.getLogger(__name__)


class ConnectionLost(HostError):
    """The agent was at work, and the line to it broke."""


class Host:
    """It connects at the first request, so local checks come before any connection."""

    def __init__(self, config: HostConfig, notice: Callable[[str], None]) -> None:
        self.config = config
        self.notice = notice
        self._agent: _Agent | None = None

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.config)

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def disconnect(self) -> None:
        """The next request connects anew."""
        agent, self._agent = self._agent, None
        if agent:
            agent.command.finish(timeout=0)
        if machine := vars(self).pop("machine", None):
            machine.transport.close()

    def request(
        self,
        name: str,
        arguments: object,
        on_event: Callable[[str, Any], None] | None = None,
        frames: Iterable[bytes] = (),
    ) -> Any:
        """Call the agent's function `name`, and return its result or raise its error.

        `frames` follow the request. Bytes that come back are events of the kind `bytes`.
        """
        verbose, began = _log.isEnabledFor(logging.DEBUG), time.monotonic()
        request = {"name": name, "arguments": arguments, "place": self._place(), "verbose": verbose}
        try:
            if self._agent:
                self._agent.send(request, frames)
            else:
                self._agent = self._start_agent(request)
            reply = self._answer(self._agent, on_event or (lambda kind, data: None))
        except BaseException:
            self.disconnect()  # in mid-conversation, so this agent is of no more use
            raise
        _log.debug("%s: %s took %.2f s", self.config.name, name, time.monotonic() - began)
        if "error" in reply:
            raise errors.BY_NAME[reply["error"]](reply["message"], self._typed(reply["hint"]))
        return reply["result"]

    def send(self, message: object) -> None:
        """Tell the agent more while it works on a request. Any thread may."""
        if agent := self._agent:
            agent.send(message)

    def _answer(self, agent: "_Agent", on_event: Callable[[str, Any], None]) -> Any:
        while True:
            reply = self._receive(agent)
            if isinstance(reply, bytes):
                on_event("bytes", reply)
            elif "event" not in reply:
                return reply
            elif reply["event"] == "notice":
                self.notice(reply["data"])
            elif reply["event"] == "trace":
                _log.debug("%s: the agent runs %s", self.config.name, shlex.join(reply["data"]))
            else:
                on_event(reply["event"], reply["data"])

    def _place(self) -> Place:
        config = self.config
        return {
            "workspace": config.workspace,
            "project": config.project,
            "in_container": config.settings.container is not None,
            "project_root": str(config.root) if config.is_local else None,
            "group": config.group,
        }

    def _start_agent(self, first_request: object) -> "_Agent":
        """The agent and the request leave at once, so neither costs a round trip."""
        config = self.config
        workspace = config.root / os.path.expanduser(config.workspace) if config.is_local else None
        payload = partial(agent_payload, str(workspace or config.workspace))
        timeout = config.settings.connect_timeout + _HANDSHAKE_TIMEOUT
        failures = []
        for python in self.machine.interpreters():
            with _LOGINS.setdefault(self.config.settings.ssh, threading.Semaphore(_MAX_LOGINS)):
                agent = _Agent(self.machine.start([python, *ARGUMENTS]))
                if agent.greet(payload(), first_request, timeout):
                    return agent
            failures.append(self.machine.explain(*agent.command.finish(timeout=5)))
            if not isinstance(failures[-1], NoPython):
                raise failures[-1]
        raise failures[0]

    def _receive(self, agent: "_Agent") -> Any:
        try:
            return agent.channel.receive()
        except (EOFError, OSError):
            _, detail = agent.command.finish(timeout=5)
            last_words = "".join(f"\n{line}" for line in detail.strip().splitlines()[-20:])
            # An agent that crashed would do so again.
            raise (HostError if "Traceback (most" in detail else ConnectionLost)(
                f"lost the connection to {self.config.place}{last_words}",
                "a run goes on without it, and so does a launch that has begun: "
                "see `dflashctl status`",
            ) from None

    def _typed(self, hint: str) -> str:
        """The agent does not know how it was reached, so its install commands get that here."""
        if hint.startswith(_INSTALL):
            return _INSTALL + self.machine.typed(hint.removeprefix(_INSTALL))
        return hint


class _Agent:
    """A write that fails is passed over: the read that follows finds out why."""

    def __init__(self, command: Command) -> None:
        self.command = command
        self.channel = Channel(self._read, command.write)
        self._early = b""

    def send(self, request: object, frames: Iterable[bytes] = ()) -> None:
        with suppress(OSError, EOFError, ValueError):  # ValueError: another thread has closed it
            self.channel.send(request)
            self.channel.send_frames(frames)

    def greet(self, payload: bytes, request: object, timeout: float) -> bool:
        """Whether the agent has started. What a login shell prints before it is dropped."""
        timer = threading.Timer(timeout, self.command.abandon)
        timer.daemon = True
        timer.start()
        try:
            with suppress(OSError, EOFError):
                self.command.write(payload)
            self.send(request)
            seen = b""
            while HANDSHAKE not in seen and (chunk := self.command.read(4096)):
                seen = seen[-len(HANDSHAKE) :] + chunk
            self._early = seen.partition(HANDSHAKE)[2]
            if HANDSHAKE not in seen and timer.finished.wait(0.05):
                raise no_answer(timeout)
            return HANDSHAKE in seen
        finally:
            timer.cancel()

    def _read(self, size: int) -> bytes:
        data, self._early = self._early[:size], self._early[size:]
        return data or self.command.read(size)

"""The connection to one host's agent: start the agent, send requests, and receive replies."""

import logging
import math
import os
import shlex
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, cast

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import HostError, MissingPackage, UnmappedOwner, decode_error
from dflashctl.agent.common.messages import Place
from dflashctl.agent.common.protocol import HANDSHAKE, Channel
from dflashctl.agent.common.requests import A, ExecInput, Listener, R, Request
from dflashctl.agent.common.text import redact
from dflashctl.config.load import HostConfig
from dflashctl.config.owner import owner_name
from dflashctl.host.machine import AgentFailed, Machine, NoPython
from dflashctl.host.payload import ARGUMENTS, agent_payload
from dflashctl.host.proxmox.ownership import ownership_hint
from dflashctl.host.proxmox.pct import Frozen
from dflashctl.host.redaction import masking
from dflashctl.host.watchdog import Watchdog

# Added to `connect_timeout`, for pct to start and for a person to type a passphrase.
_HANDSHAKE_TIMEOUT = 60
# sshd drops logins at random once ten are under way.
_MAX_LOGINS = 8
_LOGINS: dict[str | None, threading.Semaphore] = {}

_log = logging.getLogger(__name__)


class ConnectionLost(HostError):
    """The agent went out of reach while it was working on a request."""


class Host:
    """One host. It connects at the first request, so local checks run before any connection."""

    def __init__(self, config: HostConfig, notice: Callable[[str], None]) -> None:
        self.config = config
        self._on_notice = notice
        self._agent: _Agent | None = None
        self._deadline = math.inf
        self._was_frozen = False

    @cached_property
    def machine(self) -> Machine:
        return Machine(self.config, self.notice, self._deadline)

    def set_deadline(self, deadline: float) -> None:
        """After this time on the monotonic clock, a request fails as soon as the host is silent."""
        self._deadline = deadline
        if machine := vars(self).get("machine"):
            machine.deadline = deadline

    def __enter__(self) -> "Host":
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def notice(self, text: str) -> None:
        self._on_notice(redact(text, self.config.secrets))

    def disconnect(self) -> None:
        """Close the connection. The next request opens a new one."""
        agent, self._agent = self._agent, None
        if agent:
            agent.command.finish(timeout=0)
        if machine := vars(self).pop("machine", None):
            machine.transport.close()

    def request(
        self,
        request: Request[A, R],
        argument: A,
        *listeners: Listener,
        frames: Iterable[bytes] = (),
    ) -> R:
        """Send a request, and return the agent's result or raise its error, with secrets masked.

        The listeners get the events that arrive meanwhile. `frames` are sent after the request.
        """
        message = {"name": request.name, "module": request.module, "argument": argument}
        message |= {"place": self._place(), "verbose": _log.isEnabledFor(logging.DEBUG)}
        message["masking"] = masking(self.config, request)
        began = time.monotonic()
        try:
            running = self._agent
            agent = self._agent = running or self._start_agent(message)
            with agent.watchdog.watching():
                if running:
                    agent.send(message, frames)
                reply = self._await_reply(agent, dict(listeners))
        except BaseException:
            self.disconnect()  # the agent is in the middle of a request, so it cannot be reused
            raise
        _log.debug("%s: %s took %.2f s", self.config.name, request.name, time.monotonic() - began)
        if "error" not in reply:
            return cast(R, reply["result"])
        error = decode_error(reply["error"])
        if isinstance(error, MissingPackage):  # only this side knows how the host is reached
            error.hint = self.machine.install_hint(error.package)
        if isinstance(error, UnmappedOwner):
            error.hint = ownership_hint(self.machine, self.config.settings, error)
        raise error

    def send(self, message: ExecInput) -> None:
        """Send input for the command that an EXEC request runs. Any thread may call this."""
        if agent := self._agent:
            agent.send(message)

    def _await_reply(
        self, agent: "_Agent", listeners: dict[str, Callable[[Any], object]]
    ) -> dict[str, Any]:
        """Pass events to their listeners until the result or the error arrives."""
        for_people = dict(
            [requests.NOTICE.to(self.notice), requests.PROGRAM_STARTED.to(self._trace)]
        )
        while True:
            reply = self._receive(agent)
            if isinstance(reply, bytes):
                listeners[requests.BYTES.name](reply)
                continue
            event = reply.pop("event", None)
            if event is None:
                return cast(dict[str, Any], reply)
            if listener := for_people.get(event) or listeners.get(event):
                listener(reply["data"])

    def _trace(self, argv: list[str]) -> None:
        _log.debug("%s: the agent runs %s", self.config.name, shlex.join(argv))

    def _place(self) -> Place:
        config = self.config
        return {
            "workspace": config.workspace,
            "project": config.project,
            "in_container": config.settings.container is not None,
            "project_root": str(config.root) if config.is_local else None,
            "group": config.group,
            "owner": owner_name(),
            "protect_runs": config.settings.protect_runs,
        }

    def _start_agent(self, first_request: object) -> "_Agent":
        """Start the agent, and send the first request with it to save a round trip."""
        config = self.config
        workspace = config.root / os.path.expanduser(config.workspace) if config.is_local else None
        payload = partial(agent_payload, str(workspace or config.workspace))
        timeout = config.settings.connect_timeout + _HANDSHAKE_TIMEOUT
        # Each try at a frozen container would leave a process in it, so look from outside first.
        if self._was_frozen and isinstance(self.machine.find_obstacle(), Frozen):
            raise self.machine.explain_freeze()
        self._was_frozen = False
        failures = []
        for python in self.machine.interpreters():
            with _LOGINS.setdefault(self.config.settings.ssh, threading.Semaphore(_MAX_LOGINS)):
                agent = _Agent(Watchdog(self.machine, self.machine.start([python, *ARGUMENTS])))
                if agent.greet(payload(), first_request, timeout):
                    return agent
            if error := self._abandoned(agent):
                raise error
            failures.append(self.machine.explain(*agent.command.finish(timeout=5)))
            if not isinstance(failures[-1], NoPython):
                break
        failure = failures[0] if isinstance(failures[-1], NoPython) else failures[-1]
        raise (isinstance(failure, AgentFailed) and self.machine.find_obstacle()) or failure

    def _abandoned(self, agent: "_Agent") -> HostError | None:
        """Return the reason, if the watchdog gave the agent up."""
        if error := agent.watchdog.error:
            self._was_frozen = isinstance(error, Frozen)
            agent.command.finish(timeout=0)
        return error

    def _receive(self, agent: "_Agent") -> Any:
        with suppress(EOFError, OSError):
            return agent.channel.receive()
        if error := self._abandoned(agent):
            later = "what this command has asked for may still happen: see `dflashctl status` then"
            raise ConnectionLost(error.message, f"{error.hint}\n{later}")
        code, stderr = agent.command.finish(timeout=5)
        if error := agent.watchdog.machine.explain_signal(code):
            raise ConnectionLost(error.message, error.hint)
        stderr = redact(stderr, self.config.secrets)
        ending = "".join(f"\n{line}" for line in stderr.strip().splitlines()[-20:])
        hint = "runs, and launches that have begun, continue without it: see `dflashctl status`"
        if "Traceback (most" in stderr:  # it would crash again, so this is not worth a reconnect
            raise AgentFailed(f"dflashctl's agent crashed on {self.config.place}{ending}", hint)
        raise ConnectionLost(f"lost the connection to {self.config.place}{ending}", hint)


class _Agent:
    """A running agent. Failed writes are ignored, since the next read reports the cause."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog, self.command = watchdog, watchdog.command
        self.channel = Channel(self._read, watchdog.write)
        self._early = b""

    def send(self, request: object, frames: Iterable[bytes] = ()) -> None:
        with suppress(OSError, EOFError, ValueError):  # ValueError: another thread has closed it
            self.channel.send(request)
            self.channel.send_frames(frames)

    def greet(self, payload: bytes, request: object, timeout: float) -> bool:
        """Send the agent and return whether it started. Output of a login shell is dropped."""
        seen = b""
        with self.watchdog.watching(timeout):
            with suppress(OSError, EOFError):
                self.watchdog.write(payload)
            self.send(request)
            while HANDSHAKE not in seen and (chunk := self.watchdog.read(4096)):
                seen = seen[-len(HANDSHAKE) :] + chunk
        self._early = seen.partition(HANDSHAKE)[2]
        self.watchdog.started = HANDSHAKE in seen
        return self.watchdog.started

    def _read(self, size: int) -> bytes:
        data, self._early = self._early[:size], self._early[size:]
        return data or self.watchdog.read(size)

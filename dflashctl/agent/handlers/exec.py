"""The host's half of `exec`, `shell` and `attach`: run a command and relay its streams.

The pty is made here and not by ssh, so the job's variables travel as data on every kind of host. An
output frame starts with its stream's number. An empty input frame ends the input, and each other
one is answered with INPUT_TAKEN, so that the CLI cannot fill the agent's memory.
"""

from __future__ import annotations

import fcntl
import glob
import os
import queue
import select
import signal
import struct
import subprocess
import termios
import threading
from contextlib import suppress
from pathlib import Path

from ..common import requests
from ..common.errors import DflashctlError, HostError, UsageError
from ..common.messages import Terminal, TerminalSize
from ..common.protocol import write_all
from ..common.requests import ExecuteRequest
from ..store.context import Context, handles
from ..store.host_runs import supervised_run
from ..store.lookup import latest_run, outputs_tag, require_run
from ..store.runs import Run
from ..system.env_file import with_env_file
from ..system.environment import (
    TAG_VARIABLE,
    find_interpreter,
    find_program,
    job_environment,
    with_src_layout,
)
from ..system.paths import home
from ..system.surroundings import prepare_command
from ..system.tmux import Tmux

_CHUNK = 1 << 18
_POLL = 0.05
_EXIT_TIMEOUT = 5.0
_TERMINFO = ("/etc/terminfo", "/lib/terminfo", "/usr/share/terminfo", "~/.terminfo")


@handles(requests.EXEC)
def execute(context: Context, request: ExecuteRequest) -> None:
    try:
        request = with_env_file(request, request["env_file"], context.place)
    except DflashctlError as error:  # people create and mend that file through these commands
        context.notice(f"going on without `env_file`: {error.message}")
    argv, folder, env = _command(context, request)
    if terminal := request["terminal"]:
        env["TERM"] = _known_term(terminal["term"])
    try:
        command = _Command(argv, folder, {**env, "PWD": str(folder)}, terminal)
    except OSError as error:
        missing = isinstance(error, FileNotFoundError)
        hint = "; no shell reads it, so write: bash -c 'A | B'" if " " in argv[0] else ""
        context.notice(f"cannot run {argv[0]}: {error.strerror}{hint}")
        context.emit(requests.COMMAND_EXITED, 127 if missing else 126)
        return
    context.emit(requests.COMMAND_STARTED, None)
    threading.Thread(target=command.feed, args=(context,), daemon=True).start()
    threading.Thread(target=command.relay, args=(context,), daemon=True).start()
    try:
        while (message := context.channel.receive()) is not None:
            if isinstance(message, bytes):
                command.input.put(message)
            else:
                command.resize(message)
    finally:
        command.end()


def _command(context: Context, request: ExecuteRequest) -> tuple[list[str], Path, dict[str, str]]:
    workspace, place, tag = context.workspace, context.place, request["tag"]
    run = (require_run if request["kind"] == "attach" else latest_run)(context, tag)
    tag = run.tag if run else tag and outputs_tag(context, tag)
    folder = workspace.tag_folder(tag) if tag else workspace.root
    if not folder.is_dir() or not tag:
        folder = workspace.root if workspace.root.is_dir() else home(place)
        context.notice(f"there is no tag's folder yet, so this runs in {folder}")
    python = find_interpreter(request["python"], place)
    env = job_environment(request, python, place, tag, run.record["gpus"] if run else None)
    env = with_src_layout(env, folder) if tag else env
    if run and request["kind"] == "attach":
        return _attach(context, request, run, env)
    if request["kind"] == "shell":
        return [find_program(env.get("SHELL") or "bash", place) or "sh"], folder, env
    return request["argv"], folder, env


def _attach(
    context: Context, request: ExecuteRequest, run: Run, env: dict[str, str]
) -> tuple[list[str], Path, dict[str, str]]:
    """Give new windows the job's variables, except secrets, which tmux would show to anyone."""
    tmux, supervisor = Tmux(context.place, request["secrets"]), run.supervisor()
    panes = tmux.panes()
    pane = next((p for p in panes if supervisor and p.pid == supervisor.pid), None)
    left = [p for p in panes if p.session == run.session]
    if not pane and supervisor and not run.outcome():
        raise HostError(
            f"the run of {run.tag} is live, but no tmux server that answers has its pane",
            "if its session was killed, it is stopping; `watch`, `shell` and `stop` need no tmux",
        )
    if not pane and left and not any(map(supervised_run, left)):
        context.notice(f"the run of {run.tag} has ended, and other windows keep its session open")
        pane = left[0]
    if not pane:
        raise UsageError(
            f"the run of {run.tag} has no tmux session any more",
            "read its log with `dflashctl watch`, or look around with `dflashctl shell`",
        )
    names = {*request["env"], "PATH", TAG_VARIABLE, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"}
    public = {
        name: env[name]
        for name in sorted(names & env.keys())
        if not any(secret in env[name] for secret in request["secrets"])
    }
    for name, value in public.items():
        tmux.set_variable(pane, name, value)
    folder = context.workspace.tag_folder(run.tag)
    utf8 = bool(request["terminal"] and request["terminal"]["utf8"])
    argv = tmux.attach_command(pane, folder, utf8, request["read_only"])
    return argv, folder, dict(tmux.env)


def _known_term(term: str) -> str:
    """Return a TERM that the host knows, since tmux refuses an unknown one."""
    for folder in map(os.path.expanduser, _TERMINFO):
        if term and glob.glob(f"{folder}/*/{glob.escape(term)}"):
            return term
    return "xterm-256color"


class _Command:
    def __init__(
        self, argv: list[str], folder: Path, env: dict[str, str], terminal: Terminal | None
    ) -> None:
        self.input: queue.Queue[bytes] = queue.Queue()
        self._on_a_terminal = bool(terminal)
        if terminal:
            self._stdin, slave = os.openpty()
            self._outputs, theirs = {self._stdin: b"\1"}, [slave] * 3
            self.resize(terminal)
        else:
            (stdin, self._stdin), (out, stdout), (err, stderr) = os.pipe(), os.pipe(), os.pipe()
            self._outputs, theirs = {out: b"\1", err: b"\2"}, [stdin, stdout, stderr]
        try:
            self._process = subprocess.Popen(
                argv,
                stdin=theirs[0],
                stdout=theirs[1],
                stderr=theirs[2],
                cwd=folder,
                env=env,
                start_new_session=True,
                preexec_fn=self._prepare,
            )
        finally:
            for descriptor in set(theirs):
                os.close(descriptor)

    def _prepare(self) -> None:
        prepare_command()
        if self._on_a_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def resize(self, size: TerminalSize) -> None:
        packed = struct.pack("HHHH", size["rows"], size["columns"], 0, 0)
        fcntl.ioctl(self._stdin, termios.TIOCSWINSZ, packed)

    def feed(self, context: Context) -> None:
        with suppress(OSError):  # the command has closed its stdin
            while chunk := self.input.get():
                write_all(self._stdin, chunk)
                context.emit(requests.INPUT_TAKEN, None)
        if not self._on_a_terminal:
            os.close(self._stdin)

    def relay(self, context: Context) -> None:
        """Send output until the command exits, without waiting for its background jobs."""
        outputs, left = self._outputs, 1 << 20  # more than a pipe holds
        with suppress(OSError):
            while outputs and left > 0:
                ended = self._process.poll() is not None
                ready = select.select(list(outputs), [], [], _POLL)[0]
                if ended and not ready:
                    break
                for descriptor in ready:
                    if chunk := _read(descriptor):
                        context.channel.send(outputs[descriptor] + chunk)
                        left -= len(chunk) if ended else 0
                    else:
                        del outputs[descriptor]
        code = self._process.wait()
        context.emit(requests.COMMAND_EXITED, 128 - code if code < 0 else code)

    def end(self) -> None:
        """Interrupt the command if it still runs, because the CLI has finished or gone."""
        self.input.put(b"")
        for number in (signal.SIGHUP if self._on_a_terminal else signal.SIGINT, signal.SIGKILL):
            if self._process.poll() is None:
                with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                    os.killpg(self._process.pid, number)
                    self._process.wait(_EXIT_TIMEOUT)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _CHUNK)
    except OSError:  # a pty ends in EIO
        return b""

"""Control the user's default tmux server."""

from __future__ import annotations

import os
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

from ..common.errors import HostError, MissingPackage
from ..common.messages import Place
from .environment import base_environment, find_program
from .locales import with_usable_locale

# A server keeps the environment of the client that started it, and shows it to whoever asks.
_PASSED_ON = ("HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TMUX_TMPDIR", "USER")
_PASSED_PREFIXES = ("LC_", "XDG_")
# A server exits with its last session, and a client can catch it on the way out.
_EXITING = ("server exited unexpectedly", "lost server")
_NO_SERVER = ("no server running", "error connecting to", "no current target", *_EXITING)
_TIMEOUT = 30


class Pane(NamedTuple):
    session: str
    id: str
    pid: int
    server: int
    dead: bool


class Tmux:
    def __init__(self, place: Place, secrets: list[str]) -> None:
        program = find_program("tmux", place)
        if not program:
            raise MissingPackage("tmux")
        self._program = program
        self.env = {
            name: value
            for name, value in with_usable_locale(base_environment(place)).items()
            if name in _PASSED_ON or (name.startswith(_PASSED_PREFIXES) and value not in secrets)
        }

    def socket_folder(self) -> Path:
        """Return the socket folder of this user's server, which all workspaces share."""
        base = self.env.get("TMUX_TMPDIR", "")
        folder = Path(base if os.path.isdir(base) else "/tmp", f"tmux-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder

    def panes(self) -> list[Pane]:
        layout = "#{pane_id} #{pane_pid} #{pid} #{pane_dead} #{session_name}"
        listing = self._run("list-panes", "-a", "-F", layout, harmless=_NO_SERVER)
        rows = (line.split(" ", 4) for line in listing.splitlines())
        return [
            Pane(name, id, int(pid), int(server), dead == "1")
            for id, pid, server, dead, name in rows
        ]

    def kill_session(self, name: str) -> None:
        self._run("kill-session", "-t", f"={name}:", harmless=("can't find", *_NO_SERVER))

    def new_session(self, name: str, argv: list[str]) -> int:
        """Run `argv` in a new session, with no shell, and return its pid."""
        target = f"={name}:"
        for _ in range(20):
            answer = self._run(
                *("new-session", "-d", "-P", "-F", "#{pane_pid}", "-s", name, "--", *argv),
                # Whatever the user's tmux.conf says, the session lasts just as long as its run.
                *(";", "set-option", "-t", target, "destroy-unattached", "off"),
                *(";", "set-option", "-w", "-t", target, "remain-on-exit", "off"),
                harmless=_EXITING,
            )
            if answer:
                return int(answer.split()[0])
            time.sleep(0.05)
        raise HostError("the tmux server keeps exiting", "run `tmux new` on the host to see why")

    def set_variable(self, session: str, name: str, value: str) -> None:
        arguments = ("set-environment", "-t", f"={session}:", name, _literal(value))
        self._run(*arguments, harmless=("too long",))

    def attach_command(self, session: str, folder: Path, utf8: bool, read_only: bool) -> list[str]:
        start = _literal(str(folder).replace("#", "##"))
        attach = ["attach-session", "-t", f"={session}:", "-c", start]
        return [self._program, *(["-u"] if utf8 else []), *attach, *(["-r"] if read_only else [])]

    def _run(self, *arguments: str, harmless: tuple[str, ...]) -> str:
        hint = "run `tmux ls` on the host to see what is wrong with its server"
        try:
            done = subprocess.run(
                [self._program, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=self.env,
                cwd=self.env["HOME"] if os.path.isdir(self.env["HOME"]) else "/",
                timeout=_TIMEOUT,
            )
        except subprocess.TimeoutExpired:
            raise HostError(f"tmux gave no answer in {_TIMEOUT} s", hint) from None
        if done.returncode == 0:
            return done.stdout
        if any(text in done.stderr for text in harmless):
            return ""
        raise HostError(f"tmux {arguments[0]} failed: {done.stderr.strip()}", hint)


def _literal(argument: str) -> str:
    """Escape a final `;`, which tmux would take as the end of the command."""
    return argument[:-1] + "\\;" if argument.endswith(";") else argument

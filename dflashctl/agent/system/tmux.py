"""Control tmux: the user's default server, and one of our own for when that could harm a run."""

from __future__ import annotations

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..common.errors import HostError, MissingPackage
from ..common.messages import Place
from . import tmux_hazards
from .environment import base_environment, find_program
from .locales import with_usable_locale
from .surroundings import is_more_confined
from .tmux_sockets import DEFAULT, OWN, recover, servers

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
    socket: str  # its name, as `tmux -L` takes it


class Tmux:
    def __init__(
        self, place: Place, secrets: list[str], notice: Callable[[str], None] = lambda _: None
    ) -> None:
        program = find_program("tmux", place)
        if not program:
            raise MissingPackage("tmux")
        self._program, self._notice = program, notice
        self.env = {
            name: value
            for name, value in with_usable_locale(base_environment(place)).items()
            if name in _PASSED_ON or (name.startswith(_PASSED_PREFIXES) and value not in secrets)
        }

    def socket_folder(self) -> Path:
        """Return the socket folder of this user's servers, which all workspaces share."""
        base = self.env.get("TMUX_TMPDIR", "")
        folder = Path(base if os.path.isdir(base) else "/tmp", f"tmux-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder

    def recover_sockets(self) -> None:
        recover(self.socket_folder())

    def panes(self) -> list[Pane]:
        """Return the panes of every server that may hold a run, even one that lost its socket."""
        self.recover_sockets()
        return [pane for socket in servers(self.socket_folder()) for pane in self._panes(socket)]

    def kill_session(self, name: str) -> None:
        gone = ("can't find", *_NO_SERVER)
        for socket in servers(self.socket_folder()):
            self._run(socket, "kill-session", "-t", f"={name}:", harmless=gone)

    def new_session(self, name: str, argv: list[str]) -> int:
        """Run `argv` in a new session, with no shell, and return its pid."""
        target = f"={name}:"
        for _ in range(20):
            hazard = self._hazard()
            answer = self._run(
                OWN if hazard else DEFAULT,
                *("new-session", "-d", "-P", "-F", "#{pane_pid}", "-s", name, "--", *argv),
                # Whatever the user's tmux.conf says, the session lasts just as long as its run.
                *(";", "set-option", "-t", target, "destroy-unattached", "off"),
                *(";", "set-option", "-w", "-t", target, "remain-on-exit", "off"),
                harmless=_EXITING,
            )
            if answer:
                if hazard:
                    self._notice(
                        f"{hazard}, so the session is on a tmux server of its own: "
                        f"use `dflashctl attach`, or `tmux -L {OWN} attach -t {name}`"
                    )
                return int(answer.split()[0])
            time.sleep(0.05)
        raise HostError("the tmux server keeps exiting", "run `tmux new` on the host to see why")

    def set_variable(self, pane: Pane, name: str, value: str) -> None:
        arguments = ("set-environment", "-t", f"={pane.session}:", name, _literal(value))
        self._run(pane.socket, *arguments, harmless=("too long",))

    def attach_command(self, pane: Pane, folder: Path, utf8: bool, read_only: bool) -> list[str]:
        start = _literal(str(folder).replace("#", "##"))
        attach = ["attach-session", "-t", f"={pane.session}:", "-c", start]
        client = [*self._client(pane.socket), *(["-u"] if utf8 else [])]
        return [*client, *attach, *(["-r"] if read_only else [])]

    def _panes(self, socket: str) -> list[Pane]:
        layout = "#{pane_id} #{pane_pid} #{pid} #{pane_dead} #{session_name}"
        listing = self._run(socket, "list-panes", "-a", "-F", layout, harmless=_NO_SERVER)
        rows = (line.split(" ", 4) for line in listing.splitlines())
        return [
            Pane(name, id, int(pid), int(server), dead == "1", socket)
            for id, pid, server, dead, name in rows
        ]

    def _hazard(self) -> str | None:
        """Return why the default server is no place for a run, if it is not."""
        server = servers(self.socket_folder()).get(DEFAULT)
        # A server with no panes may be on its way out, and the next one reads the files anew.
        if not (server and self._panes(DEFAULT)) and (
            line := tmux_hazards.in_config_files(self.env)
        ):
            return f"{line} could end a run"
        if not server:
            return None
        if is_more_confined(server):
            return "the running tmux server has lower limits or priority than this login"
        shown = self._run(
            DEFAULT,
            *("show-options", "-s", "exit-unattached", ";", "show-hooks", "-g"),
            *(";", "show-options", "-gwH"),
            harmless=("usage:", *_NO_SERVER),  # tmux 2 has no -H
        )
        setting = tmux_hazards.in_settings(shown)
        return f"tmux's {setting} could end a run" if setting else None

    def _client(self, socket: str) -> list[str]:
        if socket == DEFAULT:
            return [self._program]
        return [self._program, "-L", socket, "-f", os.devnull]

    def _run(self, socket: str, *arguments: str, harmless: tuple[str, ...]) -> str:
        hint = "run `tmux ls` on the host to see what is wrong with its server"
        try:
            done = subprocess.run(
                [*self._client(socket), *arguments],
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

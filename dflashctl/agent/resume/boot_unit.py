"""Install, check and remove the systemd unit of `on_reboot: resume`. boot.py is what it runs."""

from __future__ import annotations

import hashlib
import os
import pkgutil
import pwd
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from .. import launch
from ..common.errors import HostError, ProbeFailed
from ..common.files import read_record, read_text, replacing, write_record
from ..common.requests import BootUnit
from ..doctor.subprocesses import run
from ..launch.boot_guard import exposed
from ..store.workspace import Workspace
from ..system.id_map import unmapped_owner
from ..system.systemd import has_systemd, this_boot

_HEADER = "# Written by `dflashctl setup`, which removes it once `on_reboot` is not `resume`.\n"
_TEXT = """\
[Unit]
Description=dflashctl: resume training runs at boot, and let them save at shutdown
RequiresMountsFor={workspace}
{order}
[Service]
# With `-`, a failure at boot does not cost the runs their time to save.
ExecStart=-{command} unit start
ExecStop={command} unit stop
RemainAfterExit=yes
UMask={umask:04o}
# Each run's supervisor enforces its own `stop_timeout`.
TimeoutStopSec=infinity
# The tmux server that this starts holds later runs too, and nothing may limit or end them.
KillMode=process
OOMPolicy=continue
TasksMax=infinity

[Install]
WantedBy={target}
"""
# At a shutdown the order is reversed, so jobs save and notify while these are still there.
_ORDER = """\
Wants=network-online.target
After=network-online.target remote-fs.target nvidia-persistenced.service
"""
_TIMEOUT = 60


class UnitState(TypedDict):
    done_in: str  # the boot in which the unit has last done its work, or was installed
    installed_after: int  # launches up to this number are resumed whatever their `on_reboot`
    gpus: int  # how many the host had then


class Unit:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._root = workspace, workspace.root.resolve()
        self._user = pwd.getpwuid(os.getuid()) if os.getuid() else None
        name = f"dflashctl-{hashlib.sha256(os.fsencode(self._root)).hexdigest()[:8]}.service"
        folder = (
            f"{self._user.pw_dir}/.config/systemd/user" if self._user else "/etc/systemd/system"
        )
        self._target = "default.target" if self._user else "multi-user.target"
        self._path = Path(folder, name)
        self._guard = self._path.with_suffix(".py")
        self._agent = self._root / workspace.agents.relative_to(workspace.root) / "boot.pyz"
        self._state_path = workspace.private / "unit.json"

    def describe(self) -> BootUnit:
        unit = BootUnit(path=str(self._path), installed=self._is_ours(), problem=None, fix=None)
        try:
            self._require_a_safe_place()
            enabled = self._path.parent / f"{self._target}.wants" / self._path.name
            if not (unit["installed"] and enabled.exists() and self._agent.exists()):
                raise HostError("its systemd unit is not installed")
            if not self._lingers():
                raise HostError("this user's systemd does not start at boot")
        except HostError as error:
            unit["problem"], unit["fix"] = error.message, error.hint or None
        return unit

    def install(self, archive: Path, state: UnitState) -> None:
        self._require_a_safe_place()
        if self._path.exists() and not self._is_ours():
            raise HostError(f"{self._path} was not written by dflashctl", "move it away")
        self._start_lingering()
        self.save_state(state)
        self.use_agent(archive)
        words = [sys.executable, "-I", "-S", str(self._guard), str(self._agent)]
        os.umask(umask := os.umask(0o022))
        text = _TEXT.format(
            umask=umask,
            workspace=_quoted(str(self._root)),
            order="" if self._user else _ORDER,
            command=" ".join(_quoted(word.replace("$", "$$")) for word in words),
            target=self._target,
        )
        guard = pkgutil.get_data(launch.__name__, "boot_guard.py") or b""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        for path, content in ((self._guard, guard), (self._path, os.fsencode(_HEADER + text))):
            with replacing(path, 0o644) as file:
                file.write(content)
        self._systemctl("enable", "--now", self._path.name)  # it must be active to see a shutdown
        os.sync()

    def remove(self) -> None:
        """Remove the unit. Runs go on, and so does lingering, which other units may need."""
        if self._is_ours():
            self._systemctl("disable", "--now", self._path.name)
            for path in (self._guard, self._agent, self._state_path, self._path):
                path.unlink(missing_ok=True)
            self._systemctl("daemon-reload")

    def use_agent(self, archive: Path) -> None:
        """Have the unit run this copy of the agent, which reads the tickets that it writes."""
        if self._agent.resolve().name != archive.name:
            draft = self._agent.with_name(f".dflashctl-{os.urandom(6).hex()}")
            draft.symlink_to(archive.name)
            draft.replace(self._agent)

    def state(self) -> UnitState:
        shape = {"done_in": str, "installed_after": int, "gpus": int}
        stored: UnitState | None = read_record(self._state_path, shape=shape)
        return stored or UnitState(done_in="", installed_after=0, gpus=0)

    def save_state(self, state: UnitState) -> None:
        write_record(self._state_path, {**state, "done_in": this_boot()})

    def _is_ours(self) -> bool:
        return read_text(self._path).startswith(_HEADER)

    def _require_a_safe_place(self) -> None:
        if not has_systemd():
            hint = "remove `on_reboot`, and run `dflashctl resume` after a reboot"
            raise HostError("the host does not run systemd", hint)
        if culprit := exposed(self._agent):
            message = f"another user can write {culprit}, and so choose what runs at boot"
            hint = f"make it this user's, and run there: chmod go-w {shlex.quote(str(culprit))}"
            raise unmapped_owner(culprit, message) or HostError(message, hint)

    def _lingers(self) -> bool:
        return not self._user or os.path.exists(f"/var/lib/systemd/linger/{self._user.pw_name}")

    def _start_lingering(self) -> None:
        if self._user and not self._lingers():
            command = ["loginctl", "enable-linger", self._user.pw_name]
            for argv in ([*command, "--no-ask-password"], ["sudo", "-n", *command]):
                with suppress(ProbeFailed):
                    run(argv, None, _TIMEOUT)
                    return
            raise HostError(
                f"the systemd of {self._user.pw_name} does not start at boot",
                f"run this there as root, and then setup again: {shlex.join(command)}",
            )

    def _systemctl(self, *arguments: str) -> None:
        env = {"PATH": os.defpath, "XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}"}
        argv = ["systemctl", *(["--user"] if self._user else []), *arguments]
        try:
            run(argv, env, _TIMEOUT)
        except ProbeFailed as error:
            message = f"`{shlex.join(argv)}` failed: {error.message}"
            raise HostError(message, "correct what it reports, and run setup again") from None


def _quoted(word: str) -> str:
    """Quote a word for a unit file, in which `%` starts a specifier."""
    for plain, escaped in (("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%")):
        word = word.replace(plain, escaped)
    return f'"{word}"'

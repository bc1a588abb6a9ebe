"""What the user's ssh config says about a destination.

`ssh -G` is the authority. paramiko's parser serves only where there is no ssh client.
"""

import getpass
import glob
import os
import re
import shlex
import shutil
import socket
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dflashctl.agent.common.errors import HostError, UsageError
from dflashctl.config.values import Destination

_DEFAULT_KEYS = [f"~/.ssh/id_{kind}" for kind in ("rsa", "ecdsa", "ed25519")]
_MAX_INCLUDE_DEPTH = 16
# ServerAliveInterval and ServerAliveCountMax. A silent peer is given up after 25 s.
_ALIVE_INTERVAL, _ALIVE_COUNT = 5, 4


@dataclass(frozen=True)
class SshTarget:
    destination: Destination
    config_file: Path | None
    options: dict[str, list[str]]

    @classmethod
    def resolve(cls, destination: Destination, config_file: Path | None) -> "SshTarget":
        if config_file and not config_file.is_file() and str(config_file) != os.devnull:
            raise UsageError(
                f"there is no file {config_file}", "correct `ssh_config` in hosts.yaml"
            )
        ask = _ask_ssh if shutil.which("ssh") else _ask_paramiko
        return cls(destination, config_file, ask(cls(destination, config_file, {})))

    def get(self, name: str, default: str = "") -> str:
        value = self.options.get(name, [default])[0]
        return "" if value == "none" else value

    @property
    def hostname(self) -> str:
        return self.get("hostname", self.destination.host)

    @property
    def port(self) -> int:
        return self.destination.port or int(self.get("port", "22"))

    @property
    def user(self) -> str:
        return self.destination.user or self.get("user") or getpass.getuser()

    @property
    def key_name(self) -> str:
        """The host's name in known_hosts."""
        plain = self.hostname if self.port == 22 else f"[{self.hostname}]:{self.port}"
        return (self.get("hostkeyalias") or plain).lower()

    def keepalive(self) -> tuple[int, int]:
        """Return ServerAliveInterval and ServerAliveCountMax: the user's, if they are quicker."""
        texts = self.get("serveraliveinterval", "0"), self.get("serveralivecountmax", "3")
        interval, count = (int(text) if text.isdecimal() else 0 for text in texts)
        if count and 0 < interval * (count + 1) < _ALIVE_INTERVAL * (_ALIVE_COUNT + 1):
            return interval, count
        return _ALIVE_INTERVAL, _ALIVE_COUNT

    def identity_files(self) -> list[Path]:
        return [self.path(name) for name in self.options.get("identityfile", _DEFAULT_KEYS)]

    def known_hosts_files(self) -> list[Path]:
        names = [
            self.get("userknownhostsfile", "~/.ssh/known_hosts"),
            self.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts"),
        ]
        # `ssh -G` joins the names with spaces, which a name may also hold.
        split = r" +(?=[~/%]|[A-Za-z]:|__PROGRAMDATA__)"
        return [self.path(name) for line in names if line for name in re.split(split, line)]

    def arguments(self) -> list[str]:
        """Return the options that lead ssh and scp to this destination."""
        arguments = ["-F", str(self.config_file)] if self.config_file else []
        if self.destination.port:
            arguments += ["-o", f"Port={self.destination.port}"]
        if self.destination.user:
            arguments += ["-o", f"User={self.destination.user}"]
        return arguments

    def command_line(self, *options: str) -> str:
        """Return the ssh command that a person would type."""
        config = ["-F", str(self.config_file)] if self.config_file else []
        port = ["-p", str(self.destination.port)] if self.destination.port else []
        return shlex.join(["ssh", *config, *port, *options, self.destination.login])

    def path(self, text: str) -> Path:
        return Path(os.path.expanduser(os.path.expandvars(self.expand(text))))

    def expand(self, text: str) -> str:
        tokens = {
            "%": "%",
            "d": os.path.expanduser("~"),
            "h": self.hostname,
            "l": socket.gethostname(),
            "n": self.destination.host,
            "p": str(self.port),
            "r": self.user,
            "u": getpass.getuser(),
        }
        return re.sub(r"%(.)", lambda found: tokens.get(found[1], found[0]), text)


def _ask_ssh(target: SshTarget) -> dict[str, list[str]]:
    command = ["ssh", "-G", *target.arguments(), "--", target.destination.host]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode != 0:
        detail = done.stderr.decode(errors="replace").strip()
        raise HostError(f"ssh cannot read its config: {detail}", "correct that line")
    options: dict[str, list[str]] = {}
    for line in os.fsdecode(done.stdout).splitlines():
        name, _, value = line.partition(" ")
        options.setdefault(name, []).append(value)
    return options


def _ask_paramiko(target: SshTarget) -> dict[str, list[str]]:
    import paramiko

    file = target.config_file or Path(os.path.expanduser("~/.ssh/config"))
    try:
        config = paramiko.SSHConfig.from_text("\n".join(_flattened(file, "Host *", 0)))
        found = config.lookup(target.destination.host)
    except (paramiko.SSHException, OSError, ValueError) as error:
        raise HostError(f"cannot read {file}: {error}", "correct it, or install OpenSSH") from None
    return {k: v if isinstance(v, list) else [v] for k, v in found.items() if v is not None}


def _flattened(file: Path, section: str, depth: int) -> Iterator[str]:
    """Yield the file's lines with Includes expanded and comments removed, for paramiko."""
    if not file.is_file() or depth > _MAX_INCLUDE_DEPTH:
        return
    for line in file.read_text("utf-8-sig", errors="replace").splitlines():
        keyword, _, value = re.sub(r"\s*=\s*|\s+", " ", line.strip(), count=1).partition(" ")
        if not keyword.lower().endswith("command"):
            value = re.sub(r"\s+#.*", "", value)
        if keyword.lower() in ("host", "match"):
            section = f"{keyword} {value}"
        if keyword.lower() != "include":
            yield f"{keyword} {value}"
            continue
        for pattern in shlex.split(value.replace("\\", "/")):
            pattern = os.path.join(os.path.expanduser("~/.ssh"), os.path.expanduser(pattern))
            for name in sorted(glob.glob(pattern)):
                yield from _flattened(Path(name), section, depth + 1)
                yield section

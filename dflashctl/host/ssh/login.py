"""Log in through paramiko with what ssh would try: the agent, key files, then a password."""

import getpass
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import paramiko
from paramiko.agent import AgentSSH
from paramiko.auth_strategy import AuthSource, AuthStrategy, InMemoryPrivateKey, Password

from dflashctl.host.ssh.config import SshTarget
from dflashctl.host.transport import can_ask

_KEY_TYPES = (paramiko.Ed25519Key, paramiko.ECDSAKey, paramiko.RSAKey)


class Login(AuthStrategy):
    def __init__(self, target: SshTarget, password: str | None) -> None:
        super().__init__(paramiko.SSHConfig())
        self._target, self._password = target, password

    def get_sources(self) -> Iterator[AuthSource]:
        """Yield the ways to log in lazily, so that no unneeded password is asked for."""
        user, password = self._target.user, self._password
        if password:  # before the keys, which could use up the server's tries
            yield Password(user, lambda: password)
        if self._target.get("pubkeyauthentication") not in ("no", "false"):
            for key in self._keys():
                yield InMemoryPrivateKey(user, key)
        if not password and self._may_ask():
            prompt = f"{user}@{self._target.hostname}'s password: "
            yield Password(user, lambda: getpass.getpass(prompt))

    def _keys(self) -> Iterator[paramiko.PKey]:
        files = self._target.identity_files()
        named = {_public_half(file) for file in files}
        held = sorted(self._agent_keys(), key=lambda key: key.get_base64() not in named)
        only_named = self._target.get("identitiesonly") == "yes"
        yield from (key for key in held if key.get_base64() in named or not only_named)
        for file in filter(Path.is_file, files):
            in_agent = _public_half(file) in {key.get_base64() for key in held}
            if not in_agent and (key := self._load(file)):
                yield key

    def _agent_keys(self) -> tuple[paramiko.PKey, ...]:
        path = self._target.get("identityagent", "SSH_AUTH_SOCK")
        with suppress(OSError, paramiko.SSHException):
            if path == "SSH_AUTH_SOCK" or (path and os.name == "nt"):
                return paramiko.Agent().get_keys()
            if path:
                return _AgentAt(self._target.path(path)).get_keys()
        return ()

    def _load(self, file: Path, passphrase: str | None = None) -> paramiko.PKey | None:
        for kind in _KEY_TYPES:
            try:
                key = kind.from_private_key_file(str(file), passphrase)
            except paramiko.PasswordRequiredException:
                if passphrase is None and self._may_ask():
                    return self._load(file, getpass.getpass(f"Enter passphrase for {file}: "))
                return None
            except (paramiko.SSHException, OSError, ValueError):
                continue
            named = map(self._target.path, self._target.options.get("certificatefile", []))
            for certificate in filter(Path.is_file, [Path(f"{file}-cert.pub"), *named]):
                with suppress(ValueError):
                    key.load_certificate(str(certificate))
            return key
        return None

    def _may_ask(self) -> bool:
        return can_ask() and self._target.get("batchmode") != "yes"


class _AgentAt(AgentSSH):
    """The ssh agent that IdentityAgent names. paramiko's own reads only SSH_AUTH_SOCK."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(path))
        self._connect(connection)  # type: ignore[attr-defined]


def _public_half(file: Path) -> str | None:
    """Return a key's public half in base64. IdentityFile may name the public key itself."""
    with suppress(OSError, ValueError, IndexError):
        return Path(str(file).removesuffix(".pub") + ".pub").read_text().split()[1]
    return None

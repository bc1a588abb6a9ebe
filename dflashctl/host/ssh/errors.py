"""The ways that ssh fails, in the same words on both transports."""

import os
import shlex

from dflashctl.agent.common.errors import HostError
from dflashctl.host.ssh.config import SshTarget


class AuthError(HostError):
    """A login, account or host key was refused. Retrying cannot help, and may lead to a ban."""


class BadHostKey(AuthError):
    """The host's key is unknown, changed or revoked."""


def unknown_host_key(target: SshTarget, key_line: str | None = None) -> HostError:
    files = [path for path in target.known_hosts_files()[:1] if str(path) != os.devnull]
    connect = target.command_line("-o", "StrictHostKeyChecking=ask")
    hint = f"connect once, compare the fingerprint and accept it: {connect} true"
    if not files:
        hint = f"give it a UserKnownHostsFile that keeps keys, in your ssh config; then {hint}"
    elif key_line:
        hint += f"\nwith no ssh client, check this key and add the line to {files[0]}:\n{key_line}"
    return BadHostKey(f"the host key of {target.key_name} is not known", hint)


def changed_host_key(target: SshTarget, file: str) -> HostError:
    remove = shlex.join(["ssh-keygen", "-f", file, "-R", target.key_name])
    return BadHostKey(
        f"the host key of {target.key_name} has changed: the machine was reinstalled, "
        "or another one is answering",
        f"if you know why, remove the old key: {remove}\n"
        f"then connect once and accept the new one: {target.command_line()} true",
    )


def revoked_host_key(target: SshTarget) -> HostError:
    return BadHostKey(
        f"the host key of {target.key_name} is marked as revoked in known_hosts",
        "ask whoever runs that machine to give it a new key",
    )


def login_refused(target: SshTarget) -> HostError:
    return AuthError(
        f"{target.hostname} refused the login of {target.user}",
        f"install your key: ssh-copy-id{target.command_line().removeprefix('ssh')}\n"
        "or unlock it with ssh-add, or check `password` in hosts.yaml",
    )


def commands_refused(target: SshTarget, answer: str) -> HostError:
    quoted = f" (it answers: {answer})" if answer else ""
    return AuthError(
        f"the account {target.user} on {target.hostname} may log in, but not run commands{quoted}",
        "use another account in `ssh`, or give this one a shell: look for ForceCommand in "
        "sshd_config, `command=` in its authorized_keys, a nologin shell, and an `exec` or `exit` "
        f"in its start-up files\nthis has to print ok: {target.command_line()} echo ok",
    )


def unreachable(target: SshTarget, reason: str) -> HostError:
    return HostError(
        f"cannot reach {target.hostname} on port {target.port}: {reason}",
        f"check `ssh` in hosts.yaml, and that this works: {target.command_line()} true",
    )

"""The errors that users see, and the exit code of each."""

from __future__ import annotations

import errno
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .messages import RunStatus


class DflashctlError(Exception):
    """A failure with its cause, and the next step in `hint`."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class CheckFailed(DflashctlError):
    """A check failed, and nothing was changed."""


class NeedsConfirmation(CheckFailed):
    """A launch would stop something that the user may want. Send `question` back to confirm it."""

    def __init__(self, message: str, question: str = "") -> None:
        super().__init__(message, "add --force to replace it, or run beside it with --session NAME")
        self.question = question


class SmokeFailed(CheckFailed):
    """A release failed its smoke test. `status` is the verdict, and `tail` the end of the log."""

    def __init__(self, message: str, hint: str, status: RunStatus, tail: list[str]) -> None:
        super().__init__(message, hint)
        self.status, self.tail = status, tail


class UsageError(DflashctlError):
    """The command line or the configuration is wrong."""

    exit_code = 2


class NotFound(UsageError):
    """The host has no such run or file. In a group, another member may."""


class HostError(DflashctlError):
    """The host cannot be reached, or lacks something that the command needs."""

    exit_code = 3


class MissingPackage(HostError):
    """The host lacks a Debian package. The CLI adds the command that installs it there."""

    def __init__(self, package: str) -> None:
        super().__init__(f"{package} is not installed")
        self.package = package


class UnmappedOwner(HostError):
    """A path's owner is outside the container's id map. The CLI adds the Proxmox host's path.

    Each of the `commands` takes that path as its last argument, and together they repair it.
    """

    def __init__(self, message: str, path: str, commands: list[list[str]]) -> None:
        typed = " and ".join(f"`{' '.join(command)}`" for command in commands)
        super().__init__(message, f"on the Proxmox host, run {typed} on what is {path} here")
        self.path, self.commands = path, commands


class DriverError(HostError):
    """nvidia-smi failed, hung, or lost a GPU and lists no other. `output` is what it printed."""

    def __init__(
        self, message: str, hint: str = "", output: str = "", lost: bool = False, hung: bool = False
    ) -> None:
        super().__init__(message, hint)
        self.output, self.lost, self.hung = output, lost, hung


class ProbeFailed(HostError):
    """A process that `doctor` or `setup` started to examine the host failed, crashed or hung."""

    def __init__(self, message: str, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


def encode_error(error: DflashctlError) -> dict[str, Any]:
    """Return the error as JSON, under the name of its nearest class in this module."""
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == __name__)
    return {"kind": kind.__name__, "fields": vars(error)}


def decode_error(encoded: dict[str, Any]) -> DflashctlError:
    kind, fields = globals()[encoded["kind"]], encoded["fields"]
    error: DflashctlError = kind.__new__(kind, fields["message"])
    vars(error).update(fields)
    return error


def explained(error: DflashctlError | OSError, workspace: str) -> DflashctlError:
    """Turn an OSError on the host into an error with a cause and a next step."""
    if isinstance(error, DflashctlError):
        return error
    path = error.filename or workspace
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HostError(f"the disk is full at {path}", "free some space there, and try again")
    return HostError(
        f"cannot use {path} on the host: {error.strerror or error}",
        "check that path and its permissions, or change the setting that names it in hosts.yaml",
    )

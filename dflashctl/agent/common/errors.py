"""The errors that users see, and the exit code of each."""

from __future__ import annotations

import errno


class DflashctlError(Exception):
    """A failure with its cause, and the next step in `hint`."""

    exit_code = 1

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class CheckFailed(DflashctlError):
    """A check said no, and nothing was changed."""


class NeedsConfirmation(CheckFailed):
    """A launch would stop something valuable. The message, sent back, confirms just that."""


class UsageError(DflashctlError):
    """The command line or the configuration is wrong."""

    exit_code = 2


class NotFound(UsageError):
    """The host has no such run or file. In a group, another member may."""


class HostError(DflashctlError):
    """The host cannot be reached or is not fit."""

    exit_code = 3


BY_NAME = {
    kind.__name__: kind
    for kind in (CheckFailed, NeedsConfirmation, UsageError, NotFound, HostError)
}


def kind_of(error: DflashctlError) -> str:
    """The name under which an error travels: that of its nearest class in `BY_NAME`."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in BY_NAME)


def explained(error: DflashctlError | OSError, workspace: str) -> DflashctlError:
    """What went wrong on the host, as its user should read it."""
    if isinstance(error, DflashctlError):
        return error
    path = error.filename or workspace
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HostError(f"the disk is full at {path}", "free some space there, and try again")
    return HostError(
        f"cannot use {path} on the host: {error.strerror or error}",
        "check that path and its permissions, or change the setting that names it in hosts.yaml",
    )

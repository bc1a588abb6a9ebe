"""What every command shares: its client, its output for one host or a group, and its exit code."""

import errno
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import typer

from dflashctl.agent.common.errors import CheckFailed, DflashctlError, HostError, SmokeFailed
from dflashctl.head_start import HEAD_START

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

    from dflashctl.agent.common.messages import RunStatus
    from dflashctl.api import Client

T = TypeVar("T")
View = Callable[[T], "RenderableType"]
Keys = Callable[[Any], Mapping[str, object]]

_INTERRUPTED = 130


class Invocation:
    """One run of a command, with the values of -H, --config and --json."""

    def __init__(
        self, host: str | None = None, config: Path | None = None, as_json: bool = False
    ) -> None:
        self.host, self.config, self.as_json = host, config, as_json
        self.after_ctrl_c = ""  # what to tell a user who interrupts the command
        self._cleanup = ExitStack()

    def run(self, command: Callable[["Invocation"], None]) -> None:
        """Call the command. An error is printed, and becomes the exit code."""
        try:
            with self._cleanup:
                command(self)
        except DflashctlError as error:
            _fail(error, self.as_json)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or the buffer would fail again at exit
            message = "cannot write the output: this machine's disk is full"
            _fail(CheckFailed(message, "free some space, and try again"), False)
        except KeyboardInterrupt as interrupt:
            if consequence := str(interrupt) or self.after_ctrl_c:
                typer.echo(consequence, err=True)
            raise typer.Exit(_INTERRUPTED) from None

    @cached_property
    def client(self) -> "Client":
        """The client of the chosen host or group, which is named on stderr."""
        from dflashctl.api import connect
        from dflashctl.config.load import find_config
        from dflashctl.views.console import notice

        self._cleanup.callback(HEAD_START.note, str(find_config(self.config).absolute()))
        client = self._cleanup.enter_context(connect(self.host, self.config, notice))
        if client.is_group:
            notice(f"group {client.name}: {', '.join(one.name for one in client.members)}")
        else:
            notice(f"host {client.name}: {client.config.place}")
        return client

    @cached_property
    def labels(self) -> dict[str, str]:
        """The prefix of each host's lines: `a  | ` in a group, and nothing for a single host."""
        from dflashctl.views.console import labels

        names = [one.name for one in self.client.members]
        return labels(names) if self.client.is_group else {self.client.name: ""}

    def heading(self, host: str) -> list["Text"]:
        """Return the line that names a member above its result, or no line for a single host."""
        from dflashctl.views.console import plain

        return [plain(f"{host}:", "bold")] if self.client.is_group else []

    def show(self, result: T, view: View[T], keys: Keys = dict) -> None:
        """Print a result through its view, or with --json as the object that `keys` makes of it."""
        self.show_local(result, view, lambda _: {"host": self.client.name, **keys(result)})

    def show_local(self, result: T, view: View[T], keys: Keys = dict) -> None:
        """Like `show`, for a result that comes from no host."""
        from dflashctl.views import console

        if self.as_json:
            console.show_json(keys(result))
        else:
            console.show(view(result))

    def show_each(self, ask: Callable[["Client"], T], view: View[T], keys: Keys = dict) -> list[T]:
        """Ask the host, or all members of a group at once, and print each result."""
        from dflashctl.views import console

        if not self.client.is_group:
            self.show(result := ask(self.client), view, keys)
            return [result]
        answers = self.client.each(ask)
        if self.as_json:
            members = [one.report(keys) for one in answers]
            console.show_json({"host": self.client.name, "members": members})
        for one in answers:
            if one.error:
                console.show_error(one.error, one.host)
            elif not self.as_json and one.result is not None:
                for part in (*self.heading(one.host), view(one.result)):
                    console.show(part)
        if codes := [one.error.exit_code for one in answers if one.error]:
            raise typer.Exit(max(codes))
        return [one.result for one in answers if one.result is not None]

    def first_member(self) -> "Client":
        """Return the host that a terminal connects to."""
        from dflashctl.views.console import notice

        first = self.client.members[0]
        if self.client.is_group:
            notice(f"a terminal connects to one member: {first.name} (-H picks another)")
        return first


def exit_by_verdict(status: "RunStatus", bad: bool = False) -> NoReturn:
    from dflashctl.agent.common.messages import BAD_STATES

    if any(found["id"] == "unreachable" for found in status["findings"]):
        raise typer.Exit(HostError.exit_code)
    raise typer.Exit(int(bad or status["state"] in BAD_STATES))


def _fail(error: DflashctlError, as_json: bool) -> NoReturn:
    from dflashctl.project.checks.faults import FaultsFound
    from dflashctl.views import console, deploy

    keys: dict[str, object] = {"error": error.message, "hint": error.hint}
    if isinstance(error, FaultsFound):
        keys["faults"] = error.faults
        deploy.show_faults(error.faults, every=True)
    if isinstance(error, SmokeFailed):
        from dflashctl.views.status import verdict

        keys |= {"smoke": error.status, "tail": error.tail}
        console.show_tail(error.tail)
        console.show(verdict(error.status), console.err)
    console.show_error(error)
    if as_json:
        console.show_json(keys)
    raise typer.Exit(error.exit_code)

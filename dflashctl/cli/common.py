"""What every command shares: its client, how it reports, and how it ends."""

import errno
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import typer

from dflashctl.agent.common.errors import CheckFailed, DflashctlError, HostError
from dflashctl.head_start import HEAD_START

if TYPE_CHECKING:
    from rich.console import RenderableType

    from dflashctl.agent.common.messages import RunStatus
    from dflashctl.api import Client

T = TypeVar("T")
Keys = Callable[[Any], Mapping[str, object]]

_INTERRUPTED = 130


@contextmanager
def opened(
    host: str | None, config: Path | None, as_json: bool, after_ctrl_c: str = ""
) -> Iterator["Client"]:
    """The chosen host or group, inside `reporting`."""
    with reporting(as_json, after_ctrl_c):
        from dflashctl.api import connect
        from dflashctl.config.load import find_config
        from dflashctl.views.console import notice

        path = find_config(config).absolute()
        with connect(host, config, notice) as client:
            if client.is_group:
                notice(f"group {client.name}: {', '.join(one.name for one in client.members)}")
            else:
                notice(f"host {client.name}: {client.config.place}")
            try:
                yield client
            finally:
                HEAD_START.note(str(path))


@contextmanager
def reporting(as_json: bool, after_ctrl_c: str = "") -> Iterator[None]:
    """An error inside is printed, and becomes the exit code."""
    try:
        yield
    except DflashctlError as error:
        _fail(error, as_json)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or its buffer would fail again at exit
        _fail(
            CheckFailed("cannot write the output: this machine's disk is full", "make room"), False
        )
    except KeyboardInterrupt:
        if after_ctrl_c:
            typer.echo(after_ctrl_c, err=True)
        raise typer.Exit(_INTERRUPTED) from None


def report(
    client: "Client",
    as_json: bool,
    result: T,
    view: Callable[[T], "RenderableType"],
    keys: Keys = dict,
) -> None:
    from dflashctl.views import console

    if as_json:
        console.show_json({"host": client.name, **keys(result)})
    else:
        console.show(view(result))


def report_each(
    client: "Client",
    as_json: bool,
    ask: Callable[["Client"], T],
    view: Callable[[T], "RenderableType"],
    keys: Keys = dict,
) -> list[T]:
    """For a question to one host. A group's members are asked at once, and shown in turn."""
    from dflashctl.views import console

    if not client.is_group:
        report(client, as_json, result := ask(client), view, keys)
        return [result]
    answers = client.each(ask)
    if as_json:
        console.show_json({"host": client.name, "members": [one.report(keys) for one in answers]})
    for one in answers:
        if one.error:
            console.show_error(one.error, one.host)
        elif not as_json and one.result is not None:
            console.show(console.plain(f"{one.host}:", "bold"))
            console.show(view(one.result))
    if codes := [one.error.exit_code for one in answers if one.error]:
        raise typer.Exit(max(codes))
    return [one.result for one in answers if one.result is not None]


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
        for fault in error.faults:
            console.show(deploy.fault(fault), console.err)
    console.show_error(error)
    if as_json:
        console.show_json(keys)
    raise typer.Exit(error.exit_code)

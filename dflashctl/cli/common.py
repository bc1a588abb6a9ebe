"""What every command shares: its options, its host, and how it ends."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn, TypeVar

import typer

from dflashctl.agent.errors import DflashctlError, UsageError
from dflashctl.agent.messages import BAD_STATES, RunStatus

if TYPE_CHECKING:
    from dflashctl.host.connection import Host

T = TypeVar("T")

HostOption = Annotated[
    str | None,
    typer.Option("--host", "-H", metavar="NAME", help="Else DFLASHCTL_HOST, else `default`."),
]
ConfigOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Else DFLASHCTL_CONFIG, else the nearest hosts.yaml."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON on stdout.")]
TagOption = Annotated[
    str | None, typer.Option("--tag", "-t", metavar="TAG", help="Else that of the latest run.")
]
NowOption = Annotated[bool, typer.Option("--now", help="Kill it, with no wait for a checkpoint.")]

_INTERRUPTED = 130


@contextmanager
def opened(
    host: str | None, config: Path | None, as_json: bool, after_ctrl_c: str = ""
) -> Iterator["Host"]:
    """The chosen host, inside `reporting`."""
    with reporting(as_json, after_ctrl_c):
        from dflashctl.config.load import load_host
        from dflashctl.host.connection import Host
        from dflashctl.views.console import notice

        chosen = load_host(config, host)
        notice(f"host {chosen.name}: {chosen.place}")
        with Host(chosen, notice) as connection:
            yield connection


@contextmanager
def reporting(as_json: bool, after_ctrl_c: str = "") -> Iterator[None]:
    """An error inside is printed, and becomes the exit code."""
    try:
        yield
    except DflashctlError as error:
        _fail(error, as_json)
    except KeyboardInterrupt:
        if after_ctrl_c:
            typer.echo(after_ctrl_c, err=True)
        raise typer.Exit(_INTERRUPTED) from None


def parsed(flag: str, parse: Callable[[str], T], text: str | None) -> T | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def exit_by_verdict(status: RunStatus) -> NoReturn:
    raise typer.Exit(1 if status["state"] in BAD_STATES else 0)


def _fail(error: DflashctlError, as_json: bool) -> NoReturn:
    from dflashctl.project.checks import FaultsFound
    from dflashctl.views import console, deploy

    report: dict[str, object] = {"error": error.message, "hint": error.hint}
    if isinstance(error, FaultsFound):
        report["faults"] = error.faults
        for fault in error.faults:
            console.show(deploy.fault(fault), console.err)
    console.show_error(error)
    if as_json:
        console.show_json(report)
    raise typer.Exit(error.exit_code)

"""`watch`."""

from typing import TYPE_CHECKING, Annotated

import typer

from dflashctl.agent.errors import UsageError
from dflashctl.agent.messages import BAD_STATES, WatchRequest, WatchResult
from dflashctl.cli.common import (
    ConfigOption,
    HostOption,
    JsonOption,
    TagOption,
    exit_by_verdict,
    opened,
    parsed,
)
from dflashctl.config.values import parse_duration, parse_pattern, parse_tag

if TYPE_CHECKING:
    from dflashctl.host.connection import Host

_MOST_LINES = 100_000
_TIMED_OUT = 4


def watch(
    tag: TagOption = None,
    grep: Annotated[
        list[str] | None,
        typer.Option(metavar="RE", help="Show only matches, with their tracebacks. Repeatable."),
    ] = None,
    lines: Annotated[
        int,
        typer.Option("--lines", "-n", metavar="N", min=0, max=_MOST_LINES, help="Earlier matches."),
    ] = 15,
    once: Annotated[
        bool, typer.Option("--once", help="Print the lines, the verdict and the GPUs, and return.")
    ] = False,
    until: Annotated[
        str | None, typer.Option(metavar="RE", help="Return once any line of the log matches.")
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="Exit 4 after this long, such as 8m.")
    ] = None,
    forever: Annotated[
        bool, typer.Option("--forever", help="Go on past a verdict, and across relaunches.")
    ] = False,
    log: Annotated[
        str | None, typer.Option(metavar="PATH", help="Another file on the host.")
    ] = None,
    host: HostOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the log's last lines, then follow it until the run ends or goes wrong."""
    with opened(host, config, as_json) as connection:
        from dflashctl.views.console import notice

        if once and forever:
            raise UsageError("--once and --forever exclude each other", "drop one of them")
        request = WatchRequest(
            tag=parsed("--tag", parse_tag, tag),
            log=log,
            grep=[parsed("--grep", parse_pattern, pattern) or "" for pattern in grep or ()],
            lines=lines,
            until=parsed("--until", parse_pattern, until),
            timeout=parsed("--timeout", parse_duration, timeout),
            once=once,
            forever=forever,
            progress_pattern=connection.config.settings.progress_pattern,
            resume=None,
        )
        result = (_look_once if once else _follow)(connection, request, as_json)
        if result["reason"] == "timeout":
            notice(f"--timeout {timeout} has passed")
            raise typer.Exit(_TIMED_OUT)
        if until is not None and result["reason"] != "matched":
            if result["status"]["state"] not in BAD_STATES:
                notice(f"no line matches {until}")
            raise typer.Exit(1)
    exit_by_verdict(result["status"])


def _follow(host: "Host", request: WatchRequest, as_json: bool) -> WatchResult:
    from dflashctl.operations import watch as operation
    from dflashctl.views.console import show_json
    from dflashctl.views.follow import Follower, JsonFollower, StatusLine

    with StatusLine() as status_line:
        view = JsonFollower(host.config.name) if as_json else Follower(status_line, request["grep"])
        result = operation.watch(host, request, view.lines, view.status)
    if as_json:
        ending = {"reason": result["reason"], "matched": result["matched"]}
        show_json({"event": "end", "host": host.config.name, **result["status"], **ending})
    return result


def _look_once(host: "Host", request: WatchRequest, as_json: bool) -> WatchResult:
    from dflashctl.operations import gpus
    from dflashctl.operations import watch as operation
    from dflashctl.views.console import show, show_json
    from dflashctl.views.follow import Follower, StatusLine
    from dflashctl.views.gpus import gpu_report
    from dflashctl.views.status import verdict

    lines: list[str] = []
    on_lines = lines.extend if as_json else Follower(StatusLine(), request["grep"]).lines
    result = operation.watch(host, request, on_lines, lambda _: None)
    if as_json:
        found = {"lines": lines, "matched": result["matched"]}
        show_json(
            {"host": host.config.name, **result["status"], **found, **gpus.gpus_or_warning(host)}
        )
    else:
        show(verdict(result["status"]))
        show(gpu_report(gpus.gpus_or_warning(host)))
    return result

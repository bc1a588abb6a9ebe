"""`watch`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dflashctl.cli.common import exit_by_verdict, opened
from dflashctl.cli.gpus import beside_a_verdict
from dflashctl.cli.options import ConfigOption, HostOption, JsonOption, TagOption
from dflashctl.config.values import parse_pattern, parsed

if TYPE_CHECKING:
    from dflashctl.agent.common.messages import WatchResult
    from dflashctl.api import Client

_MAX_LINES = 100_000
_TIMED_OUT = 4


def watch(
    tag: TagOption = None,
    grep: Annotated[
        list[str] | None,
        typer.Option(metavar="RE", help="Show only matches, with their tracebacks. Repeatable."),
    ] = None,
    lines: Annotated[
        int,
        typer.Option("--lines", "-n", metavar="N", min=0, max=_MAX_LINES, help="Earlier matches."),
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
    with opened(host, config, as_json) as client:
        from dflashctl.agent.common.messages import BAD_STATES
        from dflashctl.views.console import notice

        patterns = [parsed("--grep", parse_pattern, pattern) or "" for pattern in grep or ()]
        start = partial(
            client.watch,
            tag,
            grep=patterns,
            lines=lines,
            until=until,
            timeout=timeout,
            once=once,
            forever=forever,
            log=log,
        )
        result = (_look_once if once else _follow)(client, start, patterns, as_json)
        if result["reason"] == "timeout":
            notice(f"--timeout {timeout} has passed")
            raise typer.Exit(_TIMED_OUT)
        unmatched = until is not None and result["reason"] != "matched"
        if unmatched and result["status"]["state"] not in BAD_STATES:
            notice(f"no line matches {until}")
    exit_by_verdict(result["status"], unmatched)


def _follow(
    client: "Client", start: Callable[..., "WatchResult"], patterns: list[str], as_json: bool
) -> "WatchResult":
    from dflashctl.views.console import show_json
    from dflashctl.views.watch import Follower, JsonFollower, StatusLine

    with StatusLine() as line:
        view = JsonFollower(client.name) if as_json else Follower(line, patterns, _labels(client))
        result = start(on_lines=view.lines, on_status=view.status)
    if as_json:
        ending = {"reason": result["reason"], "matched": result["matched"]}
        show_json({"event": "end", "host": client.name, **result["status"], **ending})
    return result


def _look_once(
    client: "Client", start: Callable[..., "WatchResult"], patterns: list[str], as_json: bool
) -> "WatchResult":
    from dflashctl.views.console import show, show_json
    from dflashctl.views.gpus import gpu_report, gpu_reports
    from dflashctl.views.status import verdict
    from dflashctl.views.watch import Follower, StatusLine

    labels = _labels(client)
    if not as_json:
        result = start(on_lines=Follower(StatusLine(), patterns, labels).lines)
        show(verdict(result["status"]))
        gpus = beside_a_verdict(client)
        show(gpu_reports(gpus) if client.is_group else gpu_report(gpus[client.name]))
        return result
    lines: list[str] = []
    result = start(on_lines=lambda host, new: lines.extend(labels.get(host, "") + n for n in new))
    gpus = beside_a_verdict(client)
    keys: dict[str, Any] = {**result["status"], **gpus.get(client.name, {})}
    for member in keys.get("members", ()):
        member.update(gpus[member["host"]])
    show_json({"host": client.name, **keys, "lines": lines, "matched": result["matched"]})
    return result


def _labels(client: "Client") -> dict[str, str]:
    from dflashctl.views.console import labels

    return labels([one.name for one in client.members]) if client.is_group else {}

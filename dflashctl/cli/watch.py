"""`dflashctl watch`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dflashctl.cli.gpus import all_gpus, gpu_tables
from dflashctl.cli.invocation import Invocation, exit_by_verdict
from dflashctl.cli.options import TagOption, flag, option

if TYPE_CHECKING:
    from dflashctl.agent.common.messages import WatchResult

_Start = Callable[..., "WatchResult"]
_TIMED_OUT = 4
_GREP = "Show only lines that match, with their whole tracebacks. Repeatable."
_LINES = "How many earlier lines, or earlier matches, to show first."


def watch(
    cli: Invocation,
    tag: TagOption = None,
    grep: Annotated[list[str] | None, option("RE", _GREP)] = None,
    lines: Annotated[
        int, typer.Option("--lines", "-n", metavar="N", min=0, max=100_000, help=_LINES)
    ] = 15,
    once: Annotated[bool, flag("--once", "Print the lines, verdict and GPUs, and exit.")] = False,
    until: Annotated[
        str | None, option("RE", "Exit as soon as any line of the log matches.")
    ] = None,
    timeout: Annotated[str | None, option("TIME", "Exit 4 after this long, such as 8m.")] = None,
    forever: Annotated[bool, flag("--forever", "Keep following, through later runs too.")] = False,
    log: Annotated[str | None, option("PATH", "Follow this file on the host instead.")] = None,
) -> None:
    """Show the log's last lines, then follow it until the run ends or goes wrong."""
    from dflashctl.agent.common.messages import BAD_STATES
    from dflashctl.views.console import notice

    start = partial(cli.client.watch, tag, grep=grep or (), lines=lines, until=until, log=log)
    start = partial(start, timeout=timeout, once=once, forever=forever)
    result = (_look_once if once else _follow)(cli, start, grep or [])
    if result["reason"] == "timeout":
        notice(f"--timeout {timeout} has passed")
        raise typer.Exit(_TIMED_OUT)
    unmatched = until is not None and result["reason"] != "matched"
    if unmatched and result["status"]["state"] not in BAD_STATES:
        notice(f"no line matches {until}")
    exit_by_verdict(result["status"], unmatched)


def _follow(cli: Invocation, start: _Start, patterns: list[str]) -> "WatchResult":
    from dflashctl.views.console import show_json
    from dflashctl.views.watch import Follower, JsonFollower, StatusLine

    name = cli.client.name
    with StatusLine() as line:
        view = JsonFollower(name) if cli.as_json else Follower(line, patterns, cli.labels)
        result = start(on_lines=view.lines, on_status=view.status)
    if cli.as_json:
        ending = {"reason": result["reason"], "matched": result["matched"]}
        show_json({"event": "end", "host": name, **result["status"], **ending})
    return result


def _look_once(cli: Invocation, start: _Start, patterns: list[str]) -> "WatchResult":
    from dflashctl.views.console import show, show_json
    from dflashctl.views.status import verdict
    from dflashctl.views.watch import Follower, StatusLine

    name, labels = cli.client.name, cli.labels
    if not cli.as_json:
        result = start(on_lines=Follower(StatusLine(), patterns, labels).lines)
        show(verdict(result["status"]))
        show(gpu_tables(cli, all_gpus(cli)))
        return result
    lines: list[str] = []
    result = start(on_lines=lambda host, new: lines.extend(labels[host] + line for line in new))
    gpus = all_gpus(cli)
    keys: dict[str, Any] = {**result["status"], **gpus.get(name, {})}
    for member in keys.get("members", ()):
        member.update(gpus[member["host"]])
    show_json({"host": name, **keys, "lines": lines, "matched": result["matched"]})
    return result

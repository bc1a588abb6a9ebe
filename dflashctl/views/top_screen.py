"""The full screen of `top`, redrawn as reports come, until q is pressed."""

import os
import queue
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from dflashctl.operations.top import HostReport
from dflashctl.views.console import out
from dflashctl.views.top import host_panel, needed_height

_POLL = 0.1
_SECONDS_BETWEEN_DRAWINGS = 0.5
# A host that reports each second, and has been silent this long, is marked.
_STALE_AFTER = 5.0


def run_screen(hosts: list[HostReport], reports: "queue.Queue[HostReport]") -> None:
    latest = {report["host"]: report for report in hosts}
    heard: dict[str, float] = {}
    drawn = 0.0
    with _keys() as pressed, Live(console=out, screen=True, auto_refresh=False) as live:
        while "q" not in pressed().lower():
            with suppress(queue.Empty):
                report = reports.get(timeout=_POLL)
                latest[report["host"]], heard[report["host"]] = report, time.monotonic()
            if time.monotonic() - drawn > _SECONDS_BETWEEN_DRAWINGS:
                drawn = time.monotonic()
                live.update(_screen(latest, heard), refresh=True)


def _screen(latest: dict[str, HostReport], heard: dict[str, float]) -> RenderableType:
    needs = {name: needed_height(report) for name, report in latest.items()}
    room = out.height - 1
    spare = room - sum(filter(None, needs.values()))
    share = spare // max(1, list(needs.values()).count(None))
    if share < min(4, room // len(latest)):
        needs, share = dict.fromkeys(needs), max(2, room // len(latest))
    panels = []
    for name, report in latest.items():
        silent = time.monotonic() - heard.get(name, time.monotonic())
        if silent > _STALE_AFTER and not report["error"]:
            report = {**report, "place": f"{report['place']} (silent for {silent:.0f}s)"}
        panels.append(host_panel(report, needs[name] or share, connecting=name not in heard))
    return Group(*panels, Text(f"{time.strftime('%H:%M:%S')}  q quits", "dim"))


@contextmanager
def _keys() -> Iterator[Callable[[], str]]:
    """Yield a function that returns the keys pressed since its last call."""
    if not sys.stdin.isatty():
        yield lambda: ""
    elif sys.platform == "win32":
        import msvcrt

        yield lambda: msvcrt.getwch() if msvcrt.kbhit() else ""
    else:
        import select
        import termios
        import tty

        def pressed() -> str:
            ready = select.select([sys.stdin], [], [], 0)[0]
            return os.read(sys.stdin.fileno(), 64).decode(errors="replace") if ready else ""

        before = termios.tcgetattr(sys.stdin)
        try:
            tty.setcbreak(sys.stdin)
            yield pressed
        finally:
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)

"""The progress and the result of `pull`."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.text import Text

from dflashctl.agent.common.text import count, size
from dflashctl.operations.pull import OnProgress, Pulled
from dflashctl.views.console import err, first_lines, plain

_MAX_PATHS = 20


@contextmanager
def bars() -> Iterator[OnProgress]:
    """Show a progress bar for each host. It starts at the first byte, after any password."""
    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=err,
        transient=True,
    )
    tasks: dict[str, progress.TaskID] = {}

    def update(host: str, done: int, total: int) -> None:
        if err.is_terminal:
            if host not in tasks:
                tasks[host] = display.add_task(plain(host).plain, total=total, completed=done)
                display.start()
            display.update(tasks[host], completed=done, total=total)

    try:
        yield update
    finally:
        if tasks:
            display.stop()


def pulled(result: Pulled) -> Text:
    fetched, skipped = result["fetched"], result["skipped"]
    if not (fetched or skipped or result["missed"]):
        return plain(f"{result['tag']} has no such files yet")
    rows = first_lines([f"fetched  {path}" for path in fetched], _MAX_PATHS)
    summary = f"pulled {count(len(fetched), 'file')}, {size(result['bytes_received'])}"
    summary += f", into {result['to']}" + (f"; {len(skipped):,} already here" if skipped else "")
    return Text("\n").join([*rows, plain(summary, "green")])

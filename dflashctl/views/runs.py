"""The table of runs."""

import time

from rich.console import RenderableType
from rich.text import Text

from dflashctl.agent.common.messages import RunStatus
from dflashctl.agent.common.text import count, duration
from dflashctl.agent.logs.failures import errors_in
from dflashctl.views.console import plain, table
from dflashctl.views.status import state_text


def run_table(runs: list[RunStatus]) -> RenderableType:
    if not runs:
        return Text("no runs yet")
    headings = ("run", "tag", "release", "started", "took", "step", "loss", "verdict")
    rows = table(headings, figures=("run", "took", "step", "loss"), folding=("tag", "verdict"))
    for run in runs:
        step, loss, seconds = run["progress"]["step"], run["progress"]["loss"], run["seconds"]
        rows.add_row(
            plain(str(run["run"]).partition("-")[0]),
            plain(str(run["tag"])),
            plain(str(run["release"])),
            time.strftime("%m-%d %H:%M", time.localtime(run["started"])) if run["started"] else "",
            "" if seconds is None else duration(seconds),
            "" if step is None else str(step),
            "" if loss is None else f"{loss:.4g}",
            _verdict(run),
        )
    return rows


def _verdict(run: RunStatus) -> Text:
    errors = [found["id"] for found in errors_in(run["findings"])]
    cause = f": {errors[0]}" if errors and errors[0] != run["state"] else ""
    restarts = f", {count(run['restarts'], 'restart')}" if run["restarts"] else ""
    return Text.assemble(state_text(run["state"]), cause + restarts)

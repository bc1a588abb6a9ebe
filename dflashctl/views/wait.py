"""What `wait` prints: each result as it comes, a live count on a terminal, and a summary."""

from collections import Counter
from collections.abc import Iterable, Mapping

from rich.console import Console
from rich.live import Live
from rich.text import Text

from dflashctl.agent.common.messages import ENDED_STATES, RunStatus
from dflashctl.agent.logs.failures import errors_in
from dflashctl.views.console import err, plain, show
from dflashctl.views.status import headline, state_text

_ORDER = ("succeeded", "failed", "stopped", "lost", "running", "degraded", "stalled", "queued")


class Results:
    """Print the ends of runs on `console`, and their troubles on stderr."""

    def __init__(self, console: Console, labels: Mapping[str, str]) -> None:
        self._console, self._labels = console, labels
        self._latest: dict[tuple[str, str | None], RunStatus] = {}
        self._live = Live(
            console=err,
            get_renderable=lambda: tally([*self._latest.values()]),
            refresh_per_second=2,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> "Results":
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def take(self, host: str, status: RunStatus) -> None:
        # A lost run gives its place in the count to the run that resumes it.
        self._latest.pop((host, status["tag"]), None)
        self._latest.pop((host, status["run"]), None)
        self._latest[host, status["tag" if status["state"] == "lost" else "run"]] = status
        line = plain(self._labels[host]) + _line(status)
        if status["state"] in ENDED_STATES:
            # Print through the console that draws the count, which then moves out of the way.
            show(line, err if err.is_terminal and self._console.is_terminal else self._console)
            return
        if status["state"] in ("degraded", "stalled") or status["restarts"]:
            show(line, err)
        if err.is_terminal:
            self._live.start()


def tally(runs: Iterable[RunStatus]) -> Text:
    """Return a line such as `4 succeeded, 1 failed, 2 running, 993 queued`."""
    counts = Counter(run["state"] for run in runs)
    states = sorted(counts, key=_ORDER.index)
    return Text(", ").join(Text(f"{counts[state]:,} ") + state_text(state) for state in states)


def _line(status: RunStatus) -> Text:
    line = headline(status)
    if status["restarts"]:
        line.append(f", restart {status['restarts']}")
    for found in errors_in(status["findings"])[:1]:
        line += plain(f"\n  {found['id']}: {found['message'].partition(chr(10))[0]}", "red")
    return line

"""A log as it grows: its lines on stdout, changes of state on stderr, and a status line."""

import sys
import time
from collections.abc import Mapping, Sequence

from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from dflashctl.agent.common.messages import ENDED_STATES, RunStatus, verdict_of
from dflashctl.views.console import err, out, show, show_json
from dflashctl.views.status import headline, verdict

_COLOURS = ("cyan", "magenta", "blue", "green")
_FRAMES = Spinner("dots").frames


class StatusLine:
    """A live status line below the output. It shows only on a terminal."""

    def __init__(self) -> None:
        self._status: RunStatus | None = None
        self._received = 0.0
        self._live = Live(
            console=err,
            get_renderable=self._render,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> "StatusLine":
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def update(self, status: RunStatus) -> None:
        self._status, self._received = status, time.monotonic()
        if err.is_terminal:
            self._live.start()

    def _render(self) -> Text:
        if not self._status:
            return Text()
        ended = self._status["state"] in ENDED_STATES
        line = headline(self._status, 0 if ended else time.monotonic() - self._received)
        frame = _FRAMES[int(time.monotonic() * 4) % len(_FRAMES)]
        text = Text(f"{frame} ", "cyan") + Text.assemble(line, style="default")
        text.no_wrap, text.overflow = True, "ellipsis"
        return text


class Follower:
    """Print a log's lines and changes of state. `labels` has the prefix of each host's lines."""

    def __init__(
        self, status_line: StatusLine, patterns: Sequence[str], labels: Mapping[str, str]
    ) -> None:
        self._status_line, self._patterns, self._labels = status_line, patterns, labels
        self._reported: object = None

    def lines(self, host: str, lines: list[str]) -> None:
        label = self._labels.get(host, "")
        if not out.is_terminal:
            sys.stdout.write("".join(f"{label}{line}\n" for line in lines))
            sys.stdout.flush()
            return
        texts = [Text(line) for line in lines]
        for text in texts:
            for pattern in self._patterns:
                text.highlight_regex(pattern, "bold yellow")
        if label:
            colour = _COLOURS[list(self._labels).index(host) % len(_COLOURS)]
            texts = [Text.assemble((label, colour), text) for text in texts]
        # Print through the console that draws the status line, which then moves out of the way.
        show(Text("\n").join(texts), err if err.is_terminal else out)

    def status(self, status: RunStatus) -> None:
        if self._is_news(status):
            show(verdict(status), err)
        self._status_line.update(status)

    def _is_news(self, status: RunStatus) -> bool:
        told, self._reported = self._reported, verdict_of(status)
        return told != self._reported


class JsonFollower(Follower):
    def __init__(self, host: str) -> None:
        super().__init__(StatusLine(), (), {})
        self._host = host

    def lines(self, host: str, lines: list[str]) -> None:
        of_a_member = {} if host == self._host else {"host": host}
        for line in lines:
            show_json({"event": "line", **of_a_member, "text": line})

    def status(self, status: RunStatus) -> None:
        if self._is_news(status):
            show_json({"event": "state", "host": self._host, **status})

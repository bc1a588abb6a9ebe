"""Decide whether and when a command that follows a host connects to it again."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from dflashctl.agent.common.errors import HostError
from dflashctl.agent.common.text import duration
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.host.ssh.errors import AuthError

T = TypeVar("T")

_FIRST_DELAY = 0.1
_MAX_DELAY = 10.0


class Backoff:
    """The retry delays during one outage."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._delay = _FIRST_DELAY
        self._refusals = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def delay(self, error: HostError) -> float | None:
        """Return the wait before the next try, or None if no try can succeed."""
        delay, self._delay = self._delay, min(2 * self._delay, _MAX_DELAY)
        # An interrupted login looks like a refused one, so the first refusal is not final.
        self._refusals = self._refusals + 1 if isinstance(error, AuthError) else 0
        return None if self._refusals > 1 else delay


class Reconnector:
    """Repeat a long request whenever its connection drops, until `timeout` has passed."""

    def __init__(self, host: Host, timeout: float | None, max_outage: float = math.inf) -> None:
        self._host, self._max_outage = host, max_outage
        self._deadline = math.inf if timeout is None else time.monotonic() + timeout
        self._outage: Backoff | None = None

    @property
    def time_left(self) -> float | None:
        return None if self._deadline == math.inf else max(0, self._deadline - time.monotonic())

    def heard(self) -> None:
        """Call this for each event of the request."""
        self._host.set_deadline(self._deadline)
        if self._outage:
            self._host.notice(f"connected again after {duration(self._outage.seconds)}")
            self._outage = None

    def run(
        self,
        request: Callable[[], T],
        timed_out: Callable[[], T | None],
        abandoned: Callable[[], bool],
        on_outage: Callable[[HostError], None] = lambda _: None,
    ) -> T:
        """Return the request's result, or what `timed_out` has if the time ends in an outage."""
        host, deadline, cause = self._host, self._deadline, ""
        # However short the timeout is, the first answer gets the time that it takes to connect.
        host.set_deadline(max(deadline, time.monotonic() + host.config.settings.connect_timeout))
        try:
            while True:
                try:
                    return request()
                except HostError as error:
                    if abandoned() or not (self._outage or isinstance(error, ConnectionLost)):
                        raise
                    summary = error.message.partition("\n")[0]
                    if not self._outage or summary != cause:
                        retrying = time.monotonic() < deadline
                        host.notice(f"{summary}; connecting again" if retrying else summary)
                    self._outage, cause = self._outage or Backoff(), summary
                    on_outage(error)
                    delay = self._outage.delay(error)
                    if delay is None or self._outage.seconds > self._max_outage:
                        raise
                    time.sleep(max(0, min(delay, deadline - time.monotonic())))
                    if time.monotonic() >= deadline:
                        if (result := timed_out()) is None:
                            raise
                        return result
        finally:
            host.set_deadline(math.inf)

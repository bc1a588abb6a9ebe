"""Decide whether and when `watch` and `top` reconnect to a host."""

import time

from dflashctl.agent.common.errors import HostError
from dflashctl.host.ssh.errors import AuthError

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

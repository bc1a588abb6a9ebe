"""When and how soon a command that follows a host tries again."""

import time

from dflashctl.agent.common.errors import HostError
from dflashctl.host.ssh.errors import AuthError

_FIRST_DELAY = 0.1
_MAX_DELAY = 10.0


class Backoff:
    """One outage, from its first error on."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._delay = _FIRST_DELAY
        self._refusals = 0

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def delay(self, error: HostError) -> float | None:
        """The wait before the next try, or None if no try can succeed."""
        delay, self._delay = self._delay, min(2 * self._delay, _MAX_DELAY)
        # A login that is cut in two reads as refused, so one refusal is not final.
        self._refusals = self._refusals + 1 if isinstance(error, AuthError) else 0
        return None if self._refusals > 1 else delay

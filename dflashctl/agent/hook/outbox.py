"""The facts that wait to be sent. Any thread or signal handler may add one, and none waits."""

from __future__ import annotations

from _thread import allocate_lock
from collections import deque
from time import monotonic

from .connection import Connection, encode, pack
from .patching import safely

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from .facts import Counter, Death, Logged, Step

INTERVAL = 0.25  # seconds between two rounds of packets
_MAX_WAITING = 1000  # groups of metrics; beyond this the oldest are dropped
_MAX_METRIC_BYTES = 120_000  # in one round
_MAX_MERGED = 25  # values, which fit in a packet whatever their names
_MAX_DEATHS = 100


class Outbox:
    def __init__(self) -> None:
        self.reset(Connection("", nested=False))

    def reset(self, connection: Connection) -> None:
        """Start afresh, as a forked child must."""
        self.connection = connection
        self.stepped = False
        self._alive = False
        self.on_first_fact: Callable[[], None] | None = None
        self._done = self._sigterm = False
        self._framework: str | None = None
        self._activities: deque[str | None] = deque(maxlen=_MAX_WAITING)
        self._steps: dict[Counter, Step] = {}
        self._logged: deque[Logged | Step] = deque(maxlen=_MAX_WAITING)
        self._deaths: deque[Death] = deque(maxlen=_MAX_DEATHS)
        self._death_count = 0
        self._later: deque[tuple[Callable[..., None], tuple[object, ...]]]
        self._later = deque(maxlen=_MAX_WAITING)
        self._unsent: deque[str] = deque()
        self._last_round = 0.0
        self._sending = allocate_lock()

    def step(self, counter: Counter, step: int, total: int | None = None) -> None:
        self._steps[counter] = {"kind": "step", "counter": counter, "step": step, "total": total}
        self.stepped = True
        if counter == "framework":
            self._done = False
        self._added()

    def logged(self, step: int | None, values: dict[str, float], loss: str | None) -> None:
        if step is None:  # the supervisor files these under the newest step before them
            self._logged.extend(list(self._steps.values()))
        self._logged.append({"kind": "metrics", "step": step, "values": values, "loss": loss})
        self._added()

    def later(self, function: Callable[..., None], *args: object) -> None:
        """Call this before the next round. Many such calls cost less together than one a step."""
        self._later.append((function, args))
        self._added()

    def life(self) -> None:
        self._alive = True
        self._added()

    def done(self) -> None:
        self._done = True

    def will_not_save(self, framework: str) -> None:
        self._framework = framework

    def sigterm(self) -> None:
        self._sigterm = True
        self.flush(INTERVAL)

    def activity(self, name: str | None) -> None:
        self._activities.append(name)

    def death(self, thread: str | None, traceback: str) -> None:
        self._deaths.append({"kind": "exception", "thread": thread, "traceback": traceback})
        self._death_count += 1
        if self._death_count <= _MAX_DEATHS:
            self.flush(INTERVAL)

    def _added(self) -> None:
        if self.on_first_fact:
            call, self.on_first_fact = self.on_first_fact, None
            call()
        # After a quiet spell, send at once: the job may next crash, or hang and keep the GIL.
        if monotonic() - self._last_round > 2 * INTERVAL:
            self.flush()

    def flush(self, timeout: float = 0.0) -> None:
        """Send all that the socket takes. `timeout` is for another thread that is doing so."""
        if self.connection.gone or not self._sending.acquire(True, timeout):
            return
        try:
            for _ in range(len(self._later)):
                function, args = self._later.popleft()
                safely(function, *args)
            if self._send_packets():
                self._unsent.extend(pack(self._take_facts()))
                self._send_packets()
        finally:
            self._sending.release()

    def _send_packets(self) -> bool:
        if self._unsent:
            self._last_round = monotonic()
            if self.connection.open():
                while self._unsent and self.connection.send(self._unsent[0]):
                    self._unsent.popleft()
        return not self._unsent

    def _take_facts(self) -> list[str]:
        facts = [
            encode({"kind": "activity", "name": self._activities.popleft()})
            for _ in range(len(self._activities))
        ]
        if self._framework:
            facts.append(encode({"kind": "framework", "name": self._framework}))
            self._framework = None
        facts += self._take_logged()
        facts += [encode(self._steps.pop(counter)) for counter in list(self._steps)]
        if self._alive:
            self._alive = False
            facts.append(encode({"kind": "life"}))
        if self._done:
            self._done = False
            facts.append(encode({"kind": "done"}))
        if self._sigterm:
            self._sigterm = False
            facts.append(encode({"kind": "sigterm"}))
        return facts + [encode(self._deaths.popleft()) for _ in range(len(self._deaths))]

    def _take_logged(self) -> list[str]:
        """Return the newest metrics that fit in one round."""
        waiting = [self._logged.popleft() for _ in range(len(self._logged))]
        facts, size = [], 0
        while waiting and size < _MAX_METRIC_BYTES:
            fact = waiting.pop()
            while waiting and _merge(waiting[-1], fact):
                fact = waiting.pop()
            facts.append(encode(fact))
            size += len(facts[-1])
        return facts[::-1]


def _merge(earlier: Logged | Step, later: Logged | Step) -> bool:
    """Join the values of one step that were logged one by one, which saves their encoding."""
    if earlier["kind"] != "metrics" or later["kind"] != "metrics":
        return False
    values, more = earlier["values"], later["values"]
    if earlier["step"] != later["step"] or len(values) + len(more) > _MAX_MERGED:
        return False
    if (earlier["loss"] and later["loss"]) or not values.keys().isdisjoint(more):
        return False
    values.update(more)
    earlier["loss"] = earlier["loss"] or later["loss"]
    return True


outbox = Outbox()

"""The timing of a run's progress: how fast it steps, and how long it pauses."""

from __future__ import annotations

from dataclasses import dataclass, field

_KEPT_GAPS = 15
# The first steps compile, so their length says nothing of later pauses.
_UNTYPICAL_GAPS = 2
_SECONDS_BETWEEN_MARKS = 10.0
_KEPT_MARKS = 30
_MIN_SPAN = 1.0


@dataclass
class Pace:
    """When progress arrived. The fields are stored in health.json, as times of the run's clock."""

    first_progress: float | None = None
    last_progress: float | None = None
    moved: float | None = None  # the last step, or the last move of any other counter
    arrivals: int = 0  # how many distinct times progress arrived
    gaps: list[float] = field(default_factory=list)
    longest_pause: float = 0.0
    marks: list[tuple[float, int]] = field(default_factory=list)

    @property
    def progressed(self) -> bool:
        return self.first_progress is not None

    @property
    def median_gap(self) -> float:
        return sorted(self.gaps)[len(self.gaps) // 2]

    def measure(self, step: int, now: float | None) -> float | None:
        """Return the steps per second over the last minutes, pauses included."""
        if now is None or not step:
            return None
        if self.marks and self.marks[-1][0] == now:
            self.marks.pop()  # of lines that arrived together, only the last counts
        if not self.marks or now - self.marks[-1][0] >= _SECONDS_BETWEEN_MARKS:
            self.marks = [*self.marks, (now, step)][-_KEPT_MARKS:]
        then, earlier = self.marks[0]
        moved = now - then >= _MIN_SPAN and step > earlier
        return (step - earlier) / (now - then) if moved else None

    def arrive(self, now: float | None) -> None:
        """Note a training step."""
        if now is None or now == self.last_progress:
            return
        if self.last_progress is not None:
            self.gaps = [*self.gaps, max(0.0, now - self.last_progress)][-_KEPT_GAPS:]
        self.move(now)
        self.arrivals += 1
        self.first_progress, self.last_progress = self.first_progress or now, now

    def move(self, now: float | None) -> None:
        """Note a sign of life that is no training step, such as an evaluation's batch."""
        if now is not None and self.moved is not None and self.arrivals > _UNTYPICAL_GAPS:
            self.longest_pause = max(self.longest_pause, now - self.moved)
        self.moved = now

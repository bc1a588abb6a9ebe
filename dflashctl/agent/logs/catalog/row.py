"""The type of a row in the tables of failures."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Failure(NamedTuple):
    """One kind of finding, with every property that other code needs to know about it."""

    id: str
    meaning: str
    advice: str
    signatures: tuple[str, ...] = ()
    # Whether a restart can cure it. "freed" means once the GPU, disk or port is free again.
    # "progress" means only after real progress, and not for the same error at no later step.
    restart: Literal["no", "yes", "once", "freed", "progress"] = "no"
    # "follows": usually the consequence of another error. "lingers": still worth a warning when
    # the job carries on. "warning": never an error.
    role: Literal["cause", "follows", "lingers", "warning"] = "cause"
    # Signatures that name a traceback or a fatal line, but make no line an error by themselves.
    broad: tuple[str, ...] = ()
    family: bool = False  # the id covers many causes, which only their messages tell apart
    secondary: bool = False  # it only reports another process's end, so any other error hides it
    generic: bool = False  # the id names no cause, so only the message says what happened
    from_peer: bool = False  # in a group, the cause is on another member
    whole_run: bool = False  # it describes the run, and not one attempt between restarts
    fails_launch: bool = False  # `launch` fails on it, whatever the run's state

    @property
    def specific(self) -> bool:
        """Whether the id alone says what happened."""
        return bool(self.id) and not (self.generic or self.family)

    @property
    def lasting(self) -> bool:
        """Whether it is still reported, as a warning, after the job has carried on."""
        return self.role in ("warning", "lingers")

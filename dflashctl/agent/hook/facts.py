"""The facts that the hook sends to the supervisor.

Each Python process connects to an abstract Unix socket of type SOCK_SEQPACKET, whose name (without
the leading NUL) is in the variable `SOCKET_VARIABLE`. A packet is a JSON list of facts, of at most
`MAX_PACKET_BYTES`, and may hold NaN and Infinity. The first fact is a `Hello`. The connection
closes when the process ends. Only the agent imports this module: the hook's own files cannot.
"""

from __future__ import annotations

from typing import Literal, TypedDict, Union

SOCKET_VARIABLE = "DFLASHCTL_FACTS"
MAX_PACKET_BYTES = 1 << 16

# Who counted a step, from the least to the most trusted. "logger" is the step that the job gave to
# TensorBoard or wandb, and "framework" is a trainer's own global step.
Counter = Literal["optimizer", "logger", "framework"]


class Hello(TypedDict):
    kind: Literal["hello"]
    rank: int | None  # the variable RANK
    nested: bool  # another Python of the job started or forked this one


class Step(TypedDict):
    """A counter's newest value. Values between two packets may be left out."""

    kind: Literal["step"]
    counter: Counter
    step: int
    total: int | None


class Logged(TypedDict):
    """Numbers that the job logged together."""

    kind: Literal["metrics"]
    step: int | None  # the job's own step for them, if it gave one
    values: dict[str, float]  # by the job's own names, with `val_` or the like for an evaluation
    loss: str | None  # the name of the training loss, if that is among them


class Life(TypedDict):
    """Work that is no training step went on, such as an evaluation's or a data loader's batches."""

    kind: Literal["life"]


class Done(TypedDict):
    """A framework's training loop has ended normally, at its total or by early stopping."""

    kind: Literal["done"]


class Framework(TypedDict):
    """A framework's training loop has begun, and is not set to save a checkpoint on SIGTERM."""

    kind: Literal["framework"]
    name: str  # "transformers", "lightning" or "keras"


class Sigterm(TypedDict):
    """The job's own handler for SIGTERM is about to run."""

    kind: Literal["sigterm"]


class Death(TypedDict):
    """An exception that nothing caught. It is sent before its traceback is printed."""

    kind: Literal["exception"]
    # None when it ends the process. "MainThread" when other threads keep the process alive.
    thread: str | None
    traceback: str  # as Python prints it. A very long one loses its middle.


class Activity(TypedDict):
    """What the process does now. It is sent at each change, until the first step."""

    kind: Literal["activity"]
    # "importing", "downloading", "loading weights", "preparing data", "compiling",
    # "waiting for peers", or None for anything else.
    name: str | None


Fact = Union[Hello, Step, Logged, Life, Done, Framework, Sigterm, Death, Activity]

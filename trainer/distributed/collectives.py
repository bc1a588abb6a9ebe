"""The ranks of a run, and every collective operation between them.

Only the main thread requests collectives, and one background thread runs them in that order. So all
ranks use the same order, and the main thread stays free to compute, handle signals and time out.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

# Its default arguments keep the group that exists when it is imported, as Dynamo would later do.
# Gloo's threads would then outlive `leave`, and one of them can abort Python as it exits.
import torch.distributed.nn
from torch import Tensor

from trainer.config.rank_env import RankEnv
from trainer.config.settings import Settings
from trainer.distributed.nccl_check import nccl_works
from trainer.distributed.watchdog import Watchdog
from trainer.utils import log, signals
from trainer.utils.errors import InputError, TrainerError

# A rank waits this much longer than its peer may work, so a hung peer reports itself first.
_PEER_TIMEOUT_FACTOR = 1.25
# torchrun has already found the other nodes, so joining only waits for their imports.
_MIN_JOIN_SECONDS = 60.0
# The check of NCCL gets this share of `start_timeout`, and at least as long as joining.
_NCCL_CHECK_SHARE = 0.01
_BROKEN_LINK = re.compile(
    r"connect|socket|broken pipe|timed out|timeout|remote process|network|aborted", re.IGNORECASE
)


class PeerLost(TrainerError):
    """Another rank or the network failed. This rank is not the cause."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            cause,
            "the cause is in the log of the rank that failed first, or in the network; "
            "the same command resumes",
        )


@dataclass(frozen=True)
class Pending:
    """A collective that has started."""

    future: Future[Any]
    doing: str


class Ranks:
    """This rank's connection to the others. Every rank must call the same methods in order.

    A single process is a rank without peers: it connects to nothing, and gets its own values back.
    A `doing` argument names the activity for error messages, such as "summing gradients".
    """

    def __init__(self, rank_env: RankEnv | None = None) -> None:
        self.rank_env = rank_env or RankEnv()
        self.rank, self.size = self.rank_env.rank, self.rank_env.size
        self.has_peers = self.size > 1
        self.waited = 0.0
        """Seconds that the main thread has spent waiting for collectives."""
        self._thread = ThreadPoolExecutor(1, "collectives")
        self._watchdog = Watchdog()
        self._timeout = _MIN_JOIN_SECONDS, "--rank-timeout"
        # Text always uses Gloo. So do tensors, until `choose_backend` picks NCCL.
        self._group: Any = None
        self._device = torch.device("cpu")
        self._stream: Any = None
        self._torch_timeout = timedelta()

    def join(self, settings: Settings, name: str = "") -> None:
        """Connect to the other ranks. A `name` sets these apart from others in the same store."""
        if not self.has_peers:
            return
        log.name_rank(self.rank)
        log.quiet(self.rank_env.local_rank > 0)
        # torch's timeout is longer than ours, because ours give better error messages.
        longest = max(settings.rank_timeout, settings.start_timeout, _MIN_JOIN_SECONDS)
        self._torch_timeout = timedelta(seconds=2 * longest)
        self._timeout = max(settings.rank_timeout, _MIN_JOIN_SECONDS), "--rank-timeout"
        self._run("joining", partial(self._open_gloo, name))
        self.set_timeout(settings.start_timeout, "--start-timeout")

    def _open_gloo(self, name: str) -> None:
        timeout = self._torch_timeout
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined]
        # torchrun keeps its store when it restarts ranks, and Gloo would connect to the dead
        # ones. Nodes may count restarts differently, so this works only on a single node.
        if name or self.rank_env.local_size == self.size:
            store = dist.PrefixStore(name or f"restart-{self.rank_env.restarts}", store)  # type: ignore[attr-defined]
        dist.init_process_group(
            "gloo", timeout=timeout, store=store, rank=self.rank, world_size=self.size
        )

    def choose_backend(self, device: torch.device, backend: str | None) -> str:
        """Agree with the other ranks on the backend for tensors on `device`, and return it."""
        if not self.has_peers:
            return "gloo"
        gather = partial(self.gather, doing="choosing a backend")
        has_nccl = gather(_has_nccl(device))
        if backend == "nccl" and not all(has_nccl):
            raise InputError(
                f"rank {has_nccl.index(False)} cannot use NCCL, which needs a torch that has it, "
                "and a GPU as the first drafter device",
                "pass --backend gloo, or leave --backend out",
            )
        seconds = max(_NCCL_CHECK_SHARE * self._timeout[0], _MIN_JOIN_SECONDS)
        may_use_nccl = backend != "gloo" and all(has_nccl)
        if may_use_nccl and nccl_works(gather, device, seconds, required=backend == "nccl"):
            self.open_nccl(device)
            return "nccl"
        self._stream = _side_stream(device)
        return "gloo"

    def open_nccl(self, device: torch.device) -> None:
        """Send tensors through NCCL from now on, unchecked."""

        def open_group() -> None:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            self._group = dist.new_group(backend="nccl", timeout=self._torch_timeout)

        self._stream, self._device = _side_stream(device), device
        self._run("starting NCCL", open_group)

    def set_timeout(self, seconds: float, flag: str) -> None:
        """Set how long this rank may work between collectives. `flag` is named on a timeout."""
        self._timeout = seconds, flag
        if self.has_peers:
            self._watchdog.arm(*self._timeout)

    def notice(self, text: str) -> None:
        """Print a notice that matters only to a run of several ranks."""
        if self.has_peers:
            log.notice(text)

    def leave(self) -> None:
        self.barrier("finishing")
        self._run("finishing", dist.destroy_process_group)
        self._watchdog.disarm()
        self._thread.shutdown()

    def barrier(self, doing: str) -> None:
        self.all_gather([0], doing)

    def all_gather(self, numbers: Sequence[float], doing: str) -> list[list[float]]:
        """Return every rank's numbers in rank order, so that all ranks get identical sums."""
        mine = torch.tensor(numbers, dtype=torch.float64, device=self._device)
        whole = mine.new_empty(self.size * len(mine))
        self.finish(self.start_all_gather(whole, mine, doing))
        rows: list[list[float]] = whole.view(self.size, -1).tolist()
        return rows

    def gather(self, value: Any, doing: str) -> list[Any]:
        """Return every rank's value. It travels as JSON, so nothing received is unpickled."""
        text = json.dumps(value).encode()
        longest = torch.tensor([len(text)])
        self._run(doing, lambda: dist.all_reduce(longest, dist.ReduceOp.MAX))
        mine = _as_tensor(text.ljust(int(longest)))
        parts = [mine.clone() for _ in range(self.size)]
        self._run(doing, lambda: dist.all_gather(parts, mine))
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def broadcast_bytes(self, text: bytes, source: int, doing: str) -> bytes:
        """Return the `text` of the rank `source` on every rank."""
        length = self.gather(len(text), doing)[source]
        buffer = _as_tensor(text if self.rank == source else bytes(length))
        self._run(doing, lambda: dist.broadcast(buffer, source))
        return buffer[:length].numpy().tobytes()

    def broadcast(self, tensor: Tensor, source: int, doing: str) -> None:
        """Overwrite `tensor` with its values on the rank `source`."""
        self._run(doing, lambda: dist.broadcast(tensor, source, self._group))

    def check_stop(self) -> None:
        """Raise Stopped on every rank if any rank has received a stop signal."""
        rows = self.all_gather([signals.received() or 0], "checking for a stop signal")
        for rank, (number,) in enumerate(rows):
            if number:
                stop = signals.Stopped(int(number))
                self.notice(f"all ranks stop, since rank {rank} was {stop}")
                raise stop

    def start_all_reduce(self, whole: Tensor, doing: str) -> Pending:
        return self._start(doing, lambda: dist.all_reduce(whole, group=self._group))

    def start_reduce_scatter(self, part: Tensor, whole: Tensor, doing: str) -> Pending:
        """Sum `whole` over the ranks, and put this rank's part of the sum in `part`."""
        if not self.has_peers:
            part.copy_(whole)
        # torch 2.13 renamed this collective and the next.
        reduce = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return self._start(doing, lambda: reduce(part, whole, group=self._group))

    def start_all_gather(self, whole: Tensor, part: Tensor, doing: str) -> Pending:
        """Concatenate every rank's `part` into `whole`."""
        if not self.has_peers:
            whole.copy_(part)
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return self._start(doing, lambda: gather(whole, part, group=self._group))

    def finish(self, pending: Pending) -> None:
        if not self.has_peers:
            return
        timeout, began = self._timeout[0] * _PEER_TIMEOUT_FACTOR, time.perf_counter()
        self._watchdog.disarm()
        if not wait([pending.future], timeout).done:
            raise PeerLost(
                f"timed out waiting for a peer rank while {pending.doing}: "
                f"no answer in {timeout:g} s (see {self._timeout[1]})"
            )
        self.waited += time.perf_counter() - began
        try:
            pending.future.result()
        except RuntimeError as error:
            if not _BROKEN_LINK.search(str(error)):
                raise
            raise PeerLost(f"lost a peer rank while {pending.doing}: {_summary(error)}") from error
        self._watchdog.arm(*self._timeout)

    def _run(self, doing: str, collective: Callable[[], object]) -> None:
        self.finish(self._start(doing, collective))

    def _start(self, doing: str, collective: Callable[[], object]) -> Pending:
        if not self.has_peers:
            return Pending(Future(), doing)
        if (stream := self._stream) is None:
            return Pending(self._thread.submit(collective), doing)
        ready = torch.cuda.current_stream(stream.device).record_event()

        def run() -> None:
            """On a GPU, wait only for the kernels before `ready`, and then for the result."""
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                stream.wait_event(ready)
                collective()
                stream.synchronize()

        return Pending(self._thread.submit(run), doing)


@contextmanager
def joined(rank_env: RankEnv, settings: Settings) -> Iterator[Ranks]:
    """Join the ranks. A failure leaves the connections open, so it is logged before peers fail."""
    ranks = Ranks(rank_env)
    ranks.join(settings)
    yield ranks
    ranks.leave()


def _has_nccl(device: torch.device) -> bool:
    return device.type == "cuda" and dist.is_nccl_available()


def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]


def _as_tensor(text: bytes) -> Tensor:
    # torch refuses an empty buffer.
    return torch.frombuffer(bytearray(text or b" "), dtype=torch.uint8)


def _summary(error: Exception) -> str:
    """Strip the source location and the paragraph of advice from a Gloo error."""
    first_line = re.sub(r"^\[[^\]]*\] ", "", str(error)).partition("\n")[0]
    return first_line.partition(". This is typically")[0]

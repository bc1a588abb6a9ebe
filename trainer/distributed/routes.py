"""Copies between GPUs, on side streams that overlap with compute. All such copies go through here.

With IOMMU and ACS on, as on many Proxmox hosts, a direct copy can deliver zeros and report no
error. So a route can be tested, and can be staged through the host's memory.
"""

import functools
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.devices import Group, on_streams
from trainer.utils import log
from trainer.utils.errors import TrainerError
from trainer.utils.seeds import generator

Pair = tuple[torch.device, torch.device]
"""A source and a destination."""

# In 32-bit words. The driver copies small and large buffers in different ways.
_PATTERN_LENGTHS = (128, 2**23)


@dataclass(frozen=True)
class Copy:
    """A tensor that another stream may still be writing."""

    tensor: Tensor
    arrival: Any = None
    """The CUDA event that follows the writing, if that may be in progress."""

    def wait(self) -> Tensor:
        """Make the later kernels of its GPU's current stream wait until the tensor is written."""
        if self.arrival is not None:
            stream = torch.cuda.current_stream(self.tensor.device)
            stream.wait_event(self.arrival)
            # Otherwise the allocator could reuse its memory while it is still being read.
            self.tensor.record_stream(stream)
        return self.tensor


def mark(device: torch.device) -> Any:
    """Return an event that follows the work on the device's current stream, or None on a CPU."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


def crosses_gpus(source: torch.device, destination: torch.device) -> bool:
    return source != destination and source.type == destination.type == "cuda"


class Route:
    """From one device to another. Unless those are two GPUs, it copies on the current stream."""

    def __init__(
        self, source: torch.device, destination: torch.device, *, staged: bool = False
    ) -> None:
        self._source, self._destination, self._staged = source, destination, staged
        # A copy between two GPUs blocks the current stream of each, so both get a side stream.
        ends = (source, destination) if crosses_gpus(source, destination) else ()
        self._streams = [torch.cuda.Stream(end) for end in ends]  # type: ignore[no-untyped-call]

    def start(self, tensor: Tensor, after: Any = None, out: Tensor | None = None) -> Copy:
        """Copy `tensor` once the event `after`, or else the work so far, has filled it."""
        if not self._streams:
            tensor = Copy(tensor, after).wait()
            return Copy(tensor.to(self._destination) if out is None else out.copy_(tensor))
        outbound, inbound = self._streams
        outbound.wait_event(after or mark(self._source))
        tensor.record_stream(outbound)
        if out is not None:
            inbound.wait_event(mark(self._destination))
        with on_streams(self._streams):
            if out is None:
                out = torch.empty_like(tensor, device=self._destination)
            if self._staged:
                # torch never gives pinned memory back, so a route holds one tensor at a time.
                inbound.synchronize()
                tensor = tensor.to("cpu", non_blocking=True)
                inbound.wait_stream(outbound)
            out.copy_(tensor, non_blocking=True)
        return Copy(out, inbound.record_event())

    def delivers(self) -> bool:
        """Send random test patterns, and return whether they arrive unchanged."""
        # Each test has its own, so that one which is still in memory cannot pass for another.
        draws = generator(0, f"route {self._source} {self._destination}", self._staged)
        patterns = (torch.randint(2**31, (n,), generator=draws).int() for n in _PATTERN_LENGTHS)
        return all(self.start(x.to(self._source)).wait().cpu().equal(x) for x in patterns)


class Routes:
    """The routes of a run, each made at its first use. `staged` ones go through the host."""

    def __init__(self, staged: Collection[Pair] = ()) -> None:
        self.between = functools.cache(lambda a, b: Route(a, b, staged=(a, b) in staged))


def pairs_within(groups: Iterable[Group]) -> list[Pair]:
    """The routes between GPUs that targets which are split over these groups may use."""
    pairs = (pair for group in groups for pair in itertools.permutations(group, 2))
    return [(a, b) for a, b in dict.fromkeys(pairs) if crosses_gpus(a, b)]


def check_routes(pairs: Collection[Pair]) -> frozenset[Pair]:
    """Return the routes that work only through the host. Raises if one does not work even so."""
    broken = [pair for pair in pairs if not Route(*pair).delivers()]
    for source, destination in broken:
        if not Route(source, destination, staged=True).delivers():
            raise TrainerError(
                f"a test pattern sent from {source} to {destination} arrives wrong, "
                "both directly and through the host's memory",
                "look for Xid errors in the host's dmesg, and use other GPUs meanwhile",
            )
    if broken:
        log.notice(
            f"warning: a test pattern sent from {broken[0][0]} to {broken[0][1]} arrived wrong, "
            f"so {len(broken)} of {len(pairs)} routes go through the host's memory\n"
            "  for direct copies, turn off PCIe ACS on the host, or boot it with iommu=pt"
        )
    return frozenset(broken)

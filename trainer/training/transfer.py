"""Copying a batch and its hidden states from a target's device to a drafter's."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.data.packing import Batch


@dataclass(frozen=True)
class TransferredBatch:
    batch: Batch
    taps: Tensor
    arrival: Any = None
    """The CUDA event that follows the copy, if one is in progress."""

    def wait(self) -> tuple[Batch, Tensor]:
        """Called by the drafter's thread, to make its later kernels wait for the copy."""
        if self.arrival is not None:
            stream = torch.cuda.current_stream(self.taps.device)
            stream.wait_event(self.arrival)
            # Otherwise the allocator could reuse their memory while it is still being read.
            for tensor in (self.taps, *self.batch.tensors().values()):
                tensor.record_stream(stream)
        return self.batch, self.taps


class DeviceTransfer:
    """Copies from one device to another, on side streams that overlap with compute."""

    def __init__(self, source: torch.device, destination: torch.device) -> None:
        self._source, self._destination = source, destination
        # A copy between two GPUs blocks the current stream of each, so both get a side stream.
        ends = [d for d in (source, destination) if d.type == "cuda" and source != destination]
        self._streams = {d: torch.cuda.Stream(d) for d in ends}  # type: ignore[no-untyped-call]

    def send(self, batch: Batch, taps: Tensor) -> TransferredBatch:
        """Called by the target's thread. It waits for `taps`, so queue time is true idle time."""
        if self._source.type == "cuda":
            torch.cuda.current_stream(self._source).record_event().synchronize()
        inbound = self._streams.get(self._destination)
        with ExitStack() as stack:
            for stream in self._streams.values():
                stack.enter_context(torch.cuda.stream(stream))
            there = batch.to(self._destination)
            moved = taps.to(self._destination, non_blocking=inbound is not None)
        if outbound := self._streams.get(self._source):
            taps.record_stream(outbound)
        return TransferredBatch(there, moved, inbound.record_event() if inbound else None)

"""Carrying a batch and its hidden states from a target's device to a drafter's."""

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
    """The CUDA event that follows the copy, if one is under way."""

    def wait(self) -> tuple[Batch, Tensor]:
        """For the drafter's thread: its kernels from here on wait for the copy."""
        if self.arrival is not None:
            stream = torch.cuda.current_stream(self.taps.device)
            stream.wait_event(self.arrival)
            # Or the allocator would hand their memory to the next copy while it is still read.
            for tensor in (self.taps, *self.batch.tensors().values()):
                tensor.record_stream(stream)
        return self.batch, self.taps


class DeviceTransfer:
    """One route. Its copies run on streams of their own, beside both ends' kernels."""

    def __init__(self, source: torch.device, destination: torch.device) -> None:
        self._source, self._destination = source, destination
        # A copy between two cards holds up the current stream of each, so both get another.
        ends = [d for d in (source, destination) if d.type == "cuda" and source != destination]
        self._streams = {d: torch.cuda.Stream(d) for d in ends}  # type: ignore[no-untyped-call]

    def send(self, batch: Batch, taps: Tensor) -> TransferredBatch:
        """For the target's thread. Waits for `taps`, so that its time at the queue is idle time."""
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

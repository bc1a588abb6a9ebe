"""Copying a batch and its hidden states from a target's device to a drafter's."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.data.packing import Batch
from trainer.distributed.routes import Copy, Route, mark


@dataclass(frozen=True)
class TransferredBatch:
    batch: Batch
    taps: Tensor
    arrival: Any = None
    """The CUDA event that follows the copy, if one is in progress."""

    def wait(self) -> tuple[Batch, Tensor]:
        """Called by the drafter's thread, to make its later kernels wait for the copy."""
        return self.batch.to(self.taps.device), Copy(self.taps, self.arrival).wait()


class DeviceTransfer:
    """Sends the batches of one target thread to one drafter thread."""

    def __init__(
        self, source: torch.device, destination: torch.device, route: Route | None = None
    ) -> None:
        self._source, self._destination = source, destination
        self._route = route or Route(source, destination)

    def send(self, batch: Batch, taps: Tensor) -> TransferredBatch:
        """Called by the target's thread. It waits for `taps`, so queue time is true idle time."""
        if self._source != self._destination and (ready := mark(self._source)):
            ready.synchronize()
        copy = self._route.start(taps)
        return TransferredBatch(batch, copy.tensor, copy.arrival)

"""The peaks of GPU memory. torch's own allocator runs on the mock, so these are its real ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def peaks(gpus: Sequence[int]) -> Iterator[dict[int, float]]:
    """Afterwards the result has each GPU's most GiB in tensors, even if the block resets peaks."""
    found, reset = dict.fromkeys(gpus, 0.0), torch.cuda.reset_peak_memory_stats

    def note_and_reset(device: Any) -> None:
        gpu = torch.device(device).index
        found[gpu] = max(found[gpu], torch.cuda.max_memory_allocated(gpu) / 2**30)
        reset(gpu)

    for gpu in gpus:
        reset(gpu)
    with patch.object(torch.cuda, "reset_peak_memory_stats", note_and_reset):
        yield found
    for gpu in gpus:
        note_and_reset(gpu)

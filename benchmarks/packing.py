"""How full batches are, beside plain shuffling, and how long a large data set takes to start.

    python -m benchmarks.packing

Lengths are uniform in each range, and a batch has 3,072 tokens. Times are CPU seconds.
"""

import time

import torch
from torch import Tensor

from trainer.data.packing import WINDOW, Shape, count_batches, some_batches
from trainer.data.tokenization import Document
from trainer.utils.seeds import generator

_SHAPE = Shape(3072, 512, 16)
_RANGES = (200, 2300), (200, 1400), (500, 2300), (1000, 3072), (20, 200)
_DOCUMENTS, _MANY_DOCUMENTS = 50_000, 5_000_000


class _Blank:
    """Documents of given lengths, made when they are asked for."""

    def __init__(self, lengths: Tensor) -> None:
        self._lengths = lengths

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> Document:
        ones = torch.ones(int(self._lengths[index]), dtype=torch.long)
        return Document(ones, ones.bool())


def _lengths(shortest: int, longest: int, count: int) -> Tensor:
    return torch.randint(shortest, longest + 1, (count,), generator=generator(0, "lengths"))


def _fill(lengths: Tensor, window: int) -> float:
    return int(lengths.sum()) / (count_batches(lengths, _SHAPE, window) * _SHAPE.tokens)


def _start_seconds(lengths: Tensor, window: int) -> float:
    """Count a pass, and pack the first batch of a run that resumes halfway through it."""
    began, cursor = time.process_time(), len(lengths) // 2
    count_batches(lengths, _SHAPE, window)
    next(some_batches(_Blank(lengths), lengths, _SHAPE, 0, cursor, lambda _: True, window))
    return time.process_time() - began


def main() -> None:
    print(f"{'':28} {'rearranged':>10} {'shuffled':>10}")
    for shortest, longest in _RANGES:
        lengths = _lengths(shortest, longest, _DOCUMENTS)
        fills = (f"{_fill(lengths, window):10.1%}" for window in (WINDOW, 1))
        print(f"{f'{shortest:,} to {longest:,} tokens':28}", *fills)
    lengths = _lengths(*_RANGES[0], _MANY_DOCUMENTS)
    times = (f"{_start_seconds(lengths, window):8.2f} s" for window in (WINDOW, 1))
    print(f"{f'start, {_MANY_DOCUMENTS:,} documents':28}", *times)


if __name__ == "__main__":
    main()

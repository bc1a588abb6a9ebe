"""Packing documents into batches of a fixed shape, and sampling their anchors.

Shapes: S tokens, A blocks, B slots in a block. A block is a known token, its anchor, followed by
the slots that the drafter must predict.

A batch takes documents in order until one does not fit. Batches are full because of that order:
each pass is shuffled, and then rearranged one window at a time. It depends only on the seed, the
lengths and the batch's size, so a count of documents is enough to resume from.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from trainer.data.tokenization import Document, Documents
from trainer.devices import upload
from trainer.utils.seeds import generator

T = TypeVar("T")

WINDOW = 512
"""How many documents a new run rearranges at a time. A window of 1 leaves them as shuffled."""
_SAMPLED_WINDOWS = 128


@dataclass(frozen=True)
class Shape:
    tokens: int
    anchors: int
    block_size: int


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    """[S] Documents end to end, then padding."""
    positions: Tensor
    """[S] From 0 in each document, and again in the padding."""
    anchors: Tensor
    """[A] Indices into `ids`, ascending, then 0 for each padding block."""
    labels: Tensor
    """[A, B] The token that each slot stands for; slot 0 is the anchor itself."""
    scored: Tensor
    """[A, B] Whether the slot counts in the loss."""
    tokens: int
    """The count of tokens that are not padding."""
    cursor: int
    """The number of documents drawn so far, including this batch's. A run resumes from it."""

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def to(self, device: torch.device) -> "Batch":
        moved = {name: upload(x, device) for name, x in self.tensors().items()}
        return replace(self, **moved)  # type: ignore[arg-type]


def batches(documents: Documents, shape: Shape, seed: int, cursor: int) -> Iterator[Batch]:
    """Yield batches forever, starting after the first `cursor` documents."""
    lengths = torch.tensor([len(documents[index].ids) for index in range(len(documents))])
    return some_batches(documents, lengths, shape, seed, cursor, lambda _: True)


def some_batches(
    documents: Documents,
    lengths: Tensor,
    shape: Shape,
    seed: int,
    cursor: int,
    wanted: Callable[[int], bool],
    window: int = WINDOW,
) -> Iterator[Batch]:
    """Like `batches`, but read and yield only the batches whose number is `wanted`."""
    order = _order(lengths, shape.tokens, window, seed, cursor)
    for number, group in enumerate(_groups(order, lengths.numpy().item, shape.tokens)):
        cursor += len(group)
        if wanted(number):
            chosen = [documents[index] for index in group]
            yield pack(chosen, shape, generator(seed, "anchors", cursor), cursor)


def count_batches(lengths: Tensor, shape: Shape, window: int = WINDOW) -> int:
    """Estimate the number of batches in one pass over documents of these lengths."""
    sample = torch.randperm(len(lengths), generator=generator(0, "count"))
    # A run with a window of 1 took its schedule from a count of the whole pass.
    if window > 1:
        sample = sample[: _SAMPLED_WINDOWS * window]
    order = _rearranged(sample, lengths, shape.tokens, window, seed=0, first=0)
    count = sum(1 for _ in _groups(order, lengths.numpy().item, shape.tokens))
    return round(count * int(lengths.sum()) / int(lengths[sample].sum()))


def every_anchor(documents: Documents, shape: Shape) -> Iterator[list[Batch]]:
    """Make one pass in order. Each list's batches share their tokens and cover every anchor."""
    in_order = map(documents.__getitem__, range(len(documents)))
    for group in _groups(in_order, lambda document: len(document.ids), shape.tokens):
        packed = _Packed(group, shape)
        yield [packed.batch(part, 0) for part in torch.split(packed.candidates, shape.anchors)]


def pack(documents: Sequence[Document], shape: Shape, draws: torch.Generator, cursor: int) -> Batch:
    packed = _Packed(documents, shape)
    drawn = torch.randperm(len(packed.candidates), generator=draws)[: shape.anchors]
    # Sorted anchors share most of their context, which keeps the mask sparse.
    return packed.batch(packed.candidates[drawn].sort().values, cursor)


def _groups(items: Iterable[T], length: Callable[[T], int], budget: int) -> Iterator[list[T]]:
    group: list[T] = []
    used = 0
    for item in items:
        if used + length(item) > budget:
            yield group
            group, used = [], 0
        group.append(item)
        used += length(item)
    yield group


def _order(lengths: Tensor, budget: int, window: int, seed: int, cursor: int) -> Iterator[int]:
    """Yield the indices of documents, pass after pass, starting after the first `cursor`."""
    count = len(lengths)
    first_epoch, skip = divmod(cursor, count)
    for epoch in itertools.count(first_epoch):
        shuffled = torch.randperm(count, generator=generator(seed, "order", epoch))
        start = skip - skip % window
        order = _rearranged(shuffled[start:], lengths, budget, window, seed, epoch * count + start)
        yield from itertools.islice(order, skip - start, None)
        skip = 0


def _rearranged(
    indices: Tensor, lengths: Tensor, budget: int, window: int, seed: int, first: int
) -> Iterator[int]:
    """Rearrange each window of `indices`, which begin at position `first` of the whole order."""
    if window == 1:
        yield from map(int, indices.numpy())
        return
    for start in range(0, len(indices), window):
        draws = generator(seed, "packing", first + start)
        groups = _fill(
            indices[start : start + window].tolist(), lengths.numpy().item, budget, draws
        )
        # The first groups hold the longest documents, and a step must not see only those.
        for number in torch.randperm(len(groups), generator=draws).tolist():
            yield from groups[number]


def _fill(
    indices: list[int], length: Callable[[int], int], budget: int, draws: torch.Generator
) -> list[list[int]]:
    """Split documents into groups that come close to the budget.

    A group takes random documents while it has plenty of room, so that it mixes lengths, and then
    the longest ones that fit.
    """
    waiting, groups = sorted(indices, key=length), []
    chances = torch.rand(len(indices), generator=draws).tolist()
    while waiting:
        group, room = [], budget
        while fitting := bisect.bisect_right(waiting, room, key=length):
            has_plenty = room > 2 * length(waiting[-1])
            group.append(waiting.pop(int(chances.pop() * fitting) if has_plenty else fitting - 1))
            room -= length(group[-1])
        groups.append(group or [waiting.pop()])  # One that is over the budget stands alone.
    return groups


class _Packed:
    def __init__(self, documents: Sequence[Document], shape: Shape) -> None:
        lengths = [len(document.ids) for document in documents]
        self._shape, self._tokens = shape, sum(lengths)
        padding = torch.zeros(shape.tokens - self._tokens, dtype=torch.long)
        self._ids = torch.cat([*(d.ids for d in documents), padding])
        self._supervised = marks = torch.cat([*(d.supervised for d in documents), padding.bool()])
        self._positions = torch.cat([torch.arange(n) for n in [*lengths, len(padding)]])
        self.candidates = (marks[:-1] & marks[1:] & (self._positions[1:] > 0)).nonzero()[:, 0]

    def batch(self, chosen: Tensor, cursor: int) -> Batch:
        shape, positions = self._shape, self._positions
        anchors = torch.zeros(shape.anchors, dtype=torch.long)
        anchors[: len(chosen)] = chosen
        slots = torch.arange(shape.block_size)
        index = (anchors[:, None] + slots).clamp(max=shape.tokens - 1)
        # Past the end of a document or of the batch, positions stop counting up.
        in_document = positions[index] == positions[anchors, None] + slots
        real = torch.arange(shape.anchors)[:, None] < len(chosen)
        scored = self._supervised[index] & in_document & real & (slots > 0)
        return Batch(self._ids, positions, anchors, self._ids[index], scored, self._tokens, cursor)

"""Packing documents into batches of one shape, and drawing their anchors.

S is the token budget, A the count of anchors, B the block size.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trainer.documents import Document
from trainer.seeds import generator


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
    """[A] Indices into `ids`, rising, then 0 for each padding block."""
    labels: Tensor
    """[A, B] The token that each slot stands for; slot 0 is the anchor itself."""
    scored: Tensor
    """[A, B] Whether the slot counts in the loss."""
    tokens: int
    """The count of tokens that are not padding."""
    cursor: int
    """Documents drawn so far, this batch's included: all that a resume needs to know."""

    def to(self, device: torch.device) -> "Batch":
        tensors = {name: x.to(device) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **tensors)  # type: ignore[arg-type]


def batches(documents: Sequence[Document], shape: Shape, seed: int, cursor: int) -> Iterator[Batch]:
    """Endless batches, from the point at which `cursor` documents have been drawn."""
    packed: list[Document] = []
    used = 0
    for document in _shuffled(documents, seed, cursor):
        if used + len(document.ids) > shape.tokens:
            cursor += len(packed)
            yield pack(packed, shape, generator(seed, "anchors", cursor), cursor)
            packed, used = [], 0
        packed.append(document)
        used += len(document.ids)


def _shuffled(documents: Sequence[Document], seed: int, cursor: int) -> Iterator[Document]:
    first_epoch, skip = divmod(cursor, len(documents))
    for epoch in itertools.count(first_epoch):
        order = torch.randperm(len(documents), generator=generator(seed, "order", epoch))
        yield from (documents[index] for index in order[skip:].tolist())
        skip = 0


def pack(documents: Sequence[Document], shape: Shape, draws: torch.Generator, cursor: int) -> Batch:
    lengths = [len(document.ids) for document in documents]
    padding = shape.tokens - sum(lengths)
    ids = torch.cat([*(d.ids for d in documents), torch.zeros(padding, dtype=torch.long)])
    supervised = torch.cat([*(d.supervised for d in documents), torch.zeros(padding).bool()])
    positions = torch.cat([torch.arange(length) for length in [*lengths, padding]])

    qualified = (supervised[:-1] & supervised[1:] & (positions[1:] > 0)).nonzero()[:, 0]
    drawn = qualified[torch.randperm(len(qualified), generator=draws)[: shape.anchors]]
    anchors = torch.zeros(shape.anchors, dtype=torch.long)
    # Neighbours in order share most of their context, which keeps flex's mask sparse.
    anchors[: len(drawn)] = drawn.sort().values

    slots = torch.arange(shape.block_size)
    index = (anchors[:, None] + slots).clamp(max=shape.tokens - 1)
    # Past the end of a document or of the batch, positions stop counting up.
    in_document = positions[index] == positions[anchors, None] + slots
    real = torch.arange(shape.anchors)[:, None] < len(drawn)
    scored = supervised[index] & in_document & real & (slots > 0)
    return Batch(ids, positions, anchors, ids[index], scored, sum(lengths), cursor)

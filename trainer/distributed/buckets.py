"""The drafter's weights in groups. Each group crosses the network as one flat tensor."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.model import Drafter


@dataclass(frozen=True)
class Bucket:
    names: tuple[str, ...]
    weights: tuple[Tensor, ...]
    ranks: int

    @property
    def part_length(self) -> int:
        """The length of one rank's part. The flat tensor is padded to make the parts equal."""
        return -(-sum(weight.numel() for weight in self.weights) // self.ranks)

    def empty(self) -> Tensor:
        return self.weights[0].new_empty(self.part_length * self.ranks)

    def flatten(self, tensors: Iterable[Tensor]) -> Tensor:
        """Copy one tensor per weight, from any device, into a flat tensor beside the weights."""
        flat = self.empty().zero_()
        for view, tensor in zip(self.views(flat), tensors, strict=True):
            view.copy_(tensor.detach())
        return flat

    def views(self, flat: Tensor) -> list[Tensor]:
        sizes = [weight.numel() for weight in self.weights]
        pieces = torch.split(flat[: sum(sizes)], sizes)
        return [piece.view(w.shape) for piece, w in zip(pieces, self.weights, strict=True)]

    def part(self, flat: Tensor, rank: int) -> Tensor:
        return flat.view(self.ranks, -1)[rank]


def buckets(drafter: Drafter, ranks: int) -> list[Bucket]:
    """Group the weights in backward order: the final norm, the layers from the last, the rest."""

    def stage(entry: tuple[str, Tensor]) -> str:
        module, index, *_ = entry[0].split(".")
        return {"layers": index, "hidden_norm": "fc"}.get(module, module)

    stages = itertools.groupby(reversed(list(drafter.named_parameters())), stage)
    groups = [dict(entries) for _, entries in stages]
    return [Bucket(tuple(group), tuple(group.values()), ranks) for group in groups]

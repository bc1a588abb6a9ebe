"""Giving every drafter thread the new weights after a step: the all-gather between threads."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trainer.distributed.routes import Routes
from trainer.model import Drafter


def share_out(drafter: Drafter, threads: int) -> dict[str, int]:
    """Give each weight to one thread, its owner, so that all threads own about as much.

    The owner sums the weight's gradient, and its device holds the master weight and Adam's state.
    """
    owned, owners = [0] * threads, {}
    for name, weight in sorted(drafter.named_parameters(), key=lambda entry: -entry[1].numel()):
        owners[name] = owner = owned.index(min(owned))
        owned[owner] += weight.numel()
    return owners


@torch.no_grad()
def share_weights(
    master: Drafter, replicas: Sequence[Drafter], owners: Mapping[str, int], routes: Routes
) -> None:
    """Each owner casts its master weights to its replica's dtype, and sends that to the others."""
    copies = [dict(replica.named_parameters()) for replica in replicas]
    for name, weight in master.named_parameters():
        if not _is_same(own := copies[owners[name]][name], weight):
            own.copy_(weight)
    last_on_route = {}
    for name, owner in owners.items():
        own = copies[owner][name]
        for other in (weights[name] for weights in copies if not _is_same(weights[name], own)):
            route = routes.between(own.device, other.device)
            last_on_route[route] = route.start(own, out=other).arrival
    for arrival in filter(None, last_on_route.values()):
        arrival.synchronize()


def _is_same(one: Tensor, other: Tensor) -> bool:
    return (one.device, one.data_ptr()) == (other.device, other.data_ptr())

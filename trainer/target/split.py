"""Placing a target on its devices. On several, each holds a run of consecutive layers.

The first device also holds all that is not a layer: the embedding, the final norm and the head.
"""

import bisect
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.devices import Group, copy_to, current, memory_of, weight_bytes
from trainer.distributed.routes import Routes, check_routes, pairs_within


def place_for_decoding(model: Any, group: Group) -> Any:
    """Return a copy of the whole target, whose inputs and outputs are on the first device."""
    # When `train` answers prompts, the drafter and its optimizer are on their GPUs already.
    taken = {gpu: torch.cuda.memory_allocated(gpu) for gpu in group if gpu.type == "cuda"}
    homes = assign_layers(model, model.model.layers, group, taken)
    placed = copy_to(model, group[0], share=True, elsewhere=homes)
    if len(group) > 1:
        routes = Routes(check_routes(pairs_within([group])))
        Links(group[0], routes).connect(placed.model, homes.values(), taps_to=group[0])
    return placed


def assign_layers(
    whole: nn.Module, layers: nn.ModuleList, group: Group, reserved: Mapping[torch.device, int]
) -> dict[nn.Module, torch.device]:
    """Give the layers of `whole` to the devices in order, so that all are about equally full.

    `reserved` is the number of bytes that other work takes on a device.
    """
    if len(group) == 1:
        return dict.fromkeys(layers, group[0])
    sizes = [weight_bytes(layer) for layer in layers]
    taken = [reserved.get(device, 0) for device in group]
    taken[0] += weight_bytes(whole) - sum(sizes)
    rooms = [memory_of(device) if device.type == "cuda" else 1 for device in group]
    fullness = (sum(sizes) + sum(taken)) / sum(rooms)
    shares = [max(0, fullness * room - used) for room, used in zip(rooms, taken, strict=True)]
    ends = [end / sum(shares) * sum(sizes) for end in itertools.accumulate(shares)]
    middles = (end - size / 2 for end, size in zip(itertools.accumulate(sizes), sizes, strict=True))
    return {layer: group[bisect.bisect(ends, x)] for layer, x in zip(layers, middles, strict=True)}


class _Pass(threading.local):
    def __init__(self) -> None:
        self.copies: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}
        """By a tensor's id and a device: the tensor, so that the id stays its own, and its copy."""


class Links:
    """Runs each module of a split target on its own device, and brings its inputs there."""

    def __init__(self, first: torch.device, routes: Routes) -> None:
        self._first, self._routes, self._pass = first, routes, _Pass()

    def connect(self, trunk: Any, homes: Iterable[torch.device], taps_to: torch.device) -> None:
        """`trunk` is a placed target without its head, and `homes` has each layer's device."""
        rest = [x for x in trunk.children() if x is not trunk.layers and weight_bytes(x)]
        placed = dict(zip(trunk.layers, homes, strict=True)) | dict.fromkeys(rest, self._first)
        for module, device in placed.items():
            module.forward = partial(self._run, device, module.forward)
        trunk.register_forward_hook(lambda *_: self._pass.copies.clear(), always_call=True)
        trunk.layers.gather_tap = partial(self._copy, taps_to)

    def _run(self, device: torch.device, forward: Callable[..., Any], *args: Any, **kw: Any) -> Any:
        with current(device):
            return forward(
                *self._fetch(device, args), **{k: self._fetch(device, kw[k]) for k in kw}
            )

    def _fetch(self, device: torch.device, value: Any) -> Any:
        """Masks and rotations go to each device once in a pass, though all its layers get them."""
        if type(value) is tuple:
            return tuple(self._fetch(device, item) for item in value)
        if not isinstance(value, Tensor) or value.is_cpu or value.device == device:
            return value
        if (key := (id(value), device)) not in self._pass.copies:
            self._pass.copies[key] = value, self._copy(device, value)
        return self._pass.copies[key][1]

    def _copy(self, device: torch.device, tensor: Tensor) -> Tensor:
        return self._routes.between(tensor.device, device).start(tensor).wait()

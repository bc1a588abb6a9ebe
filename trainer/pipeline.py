"""The threads of a run, and the sum of their gradients.

    data -> target-N -> drafter-N -> the caller, who runs the optimizer

A batch's number fixes its route, so a run repeats exactly, and the count of threads changes only
the order of a sum. Each pair of a target and a drafter has its own queue, which both work through
in rising order. So the oldest batch is never behind another, and the queues cannot deadlock.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from queue import Queue

import torch
import torch._dynamo
from torch import Tensor

from trainer.batches import Batch
from trainer.crew import Crew
from trainer.devices import copy_to, current
from trainer.loss import Sums, accumulate
from trainer.model import Drafter
from trainer.target import Taps, Target

_QUEUE_DEPTH = 2


class Pipeline:
    """`drafter` holds the master weights, and must lie on the first drafter device."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter,
        target_devices: Sequence[torch.device],
        drafter_devices: Sequence[torch.device],
        batches_per_step: int,
    ) -> None:
        self._target_devices, self._drafter_devices = target_devices, drafter_devices
        self._batches_per_step = batches_per_step
        layer_ids = drafter.config.target_layer_ids
        self._taps = {d: Taps(target, layer_ids, d) for d in dict.fromkeys(target_devices)}
        self._vocabularies = {d: target.vocabulary().to(d) for d in dict.fromkeys(drafter_devices)}
        self._replicas = [drafter, *(copy_to(drafter, d, share=False) for d in drafter_devices[1:])]

        self._crew = Crew()
        self._packed: list[Queue[Batch | None]] = [Queue(_QUEUE_DEPTH) for _ in target_devices]
        self._tapped: list[list[Queue[tuple[Batch, Tensor]]]] = [
            [Queue(_QUEUE_DEPTH) for _ in drafter_devices] for _ in target_devices
        ]
        self._orders: list[Queue[int]] = [Queue(1) for _ in drafter_devices]
        self._results: list[Queue[Sums]] = [Queue(1) for _ in drafter_devices]
        self._steps_ordered = 0

    def warm_up(self, batch: Batch) -> None:
        """Compile forward and backward on every device, while there is only one thread."""
        for device, taps_of in self._taps.items():
            with current(device):
                taps = taps_of(batch.ids, batch.positions)
        replicas = dict(zip(self._drafter_devices, self._replicas, strict=True))
        # Each device is one more entry in Dynamo's cache, and past the limit flex runs eagerly.
        limit = torch._dynamo.config.recompile_limit + len(replicas)
        with torch._dynamo.config.patch(recompile_limit=limit):
            for device, replica in replicas.items():
                with current(device):
                    vocabulary = self._vocabularies[device]
                    accumulate(replica, vocabulary, batch.to(device), taps.to(device))
                replica.zero_grad()

    def start(self, batches: Iterator[Batch], steps: int) -> None:
        needed = itertools.islice(batches, steps * self._batches_per_step)
        self._crew.start("data", partial(self._run_data, needed))
        for index in range(len(self._target_devices)):
            self._crew.start(f"target-{index}", partial(self._run_target, index))
        for index in range(len(self._drafter_devices)):
            self._crew.start(f"drafter-{index}", partial(self._run_drafter, index))

    def stop(self) -> None:
        self._crew.dismiss()

    @torch.no_grad()
    def step(self) -> Sums:
        """Run one step's batches, and leave the gradient of their mean loss on the master.

        Workers never write the master's weights, so these can be saved if a stop interrupts this.
        """
        master, *others = self._replicas
        master.zero_grad()
        for replica in others:
            replica.load_state_dict(master.state_dict())
        for orders in self._orders:
            self._crew.put(orders, self._steps_ordered)
        self._steps_ordered += 1
        sums = sum((self._crew.get(results) for results in self._results), Sums())

        for weight, *copies in zip(*(r.parameters() for r in self._replicas), strict=True):
            assert weight.grad is not None, "drafter-0 gets a batch in every step"
            for twin in copies:
                if twin.grad is not None:
                    weight.grad += twin.grad.to(weight.device)
                    twin.grad = None
            weight.grad /= sums.weight
        return sums

    def _route(self, number: int) -> tuple[int, int]:
        """The target and the drafter that handle a batch."""
        place_in_step = number % self._batches_per_step
        return number % len(self._target_devices), place_in_step % len(self._drafter_devices)

    def _run_data(self, batches: Iterator[Batch]) -> None:
        for number, batch in enumerate(batches):
            self._crew.put(self._packed[self._route(number)[0]], batch)
        for packed in self._packed:
            self._crew.put(packed, None)

    def _run_target(self, index: int) -> None:
        device = self._target_devices[index]
        with current(device):
            for number in itertools.count(index, len(self._target_devices)):
                if (batch := self._crew.get(self._packed[index])) is None:
                    return
                taps = self._taps[device](batch.ids, batch.positions)
                drafter = self._route(number)[1]
                there = self._drafter_devices[drafter]
                self._crew.put(self._tapped[index][drafter], (batch.to(there), taps.to(there)))

    def _run_drafter(self, index: int) -> None:
        device, replica = self._drafter_devices[index], self._replicas[index]
        with current(device):
            while True:
                first = self._crew.get(self._orders[index]) * self._batches_per_step
                sums = Sums()
                for number in range(first, first + self._batches_per_step):
                    target, drafter = self._route(number)
                    if drafter == index:
                        batch, taps = self._crew.get(self._tapped[target][index])
                        sums += accumulate(replica, self._vocabularies[device], batch, taps)
                self._crew.put(self._results[index], sums)

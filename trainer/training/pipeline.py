"""The threads of a run, and the sum of their gradients.

    data -> target-N -> drafter-N -> the caller, who runs the optimizer

A batch's number fixes its route, so a run repeats exactly, and the count of threads changes only
the order of a sum. Each pair of a target and a drafter has its own queue, which both work through
in ascending order. So the oldest batch is never behind another, and the queues cannot deadlock.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from queue import Queue
from typing import Any

import torch
import torch._dynamo
from torch import Tensor

from trainer.data.packing import Batch
from trainer.devices import copy_to, current
from trainer.distributed.collectives import Ranks
from trainer.distributed.grad_sync import GradientSync
from trainer.lm_head import FrozenHead
from trainer.loss import Sums, accumulate, draft
from trainer.model import Drafter
from trainer.target.hidden_states import Taps
from trainer.training.plan import Plan
from trainer.training.timing import Stopwatch, Times
from trainer.training.transfer import DeviceTransfer, TransferredBatch
from trainer.utils import log
from trainer.utils.threads import ThreadGroup

_QUEUE_DEPTH = 2


class Pipeline:
    """Runs the threads. `drafter` holds the master weights, on the first drafter device."""

    def __init__(self, model: Any, drafter: Drafter, plan: Plan) -> None:
        self.plan = plan
        targets, drafters = plan.target_devices, plan.drafter_devices
        layer_ids = drafter.config.target_layer_ids
        self._taps = {d: Taps(model, layer_ids, d) for d in dict.fromkeys(targets)}
        self._frozen_heads = {d: FrozenHead.of(model).to(d) for d in dict.fromkeys(drafters)}
        self._replicas = [drafter, *(copy_to(drafter, d, share=False) for d in drafters[1:])]
        self._transfers = [[DeviceTransfer(source, d) for d in drafters] for source in targets]
        # Each device is one more entry in Dynamo's cache, and past the limit flex runs eagerly.
        self._recompile_limit = torch._dynamo.config.recompile_limit + len(drafters) + 1

        self._threads = ThreadGroup()
        self._packed: list[Queue[Batch | None]] = [Queue(_QUEUE_DEPTH) for _ in targets]
        self._tapped: list[list[Queue[TransferredBatch]]] = [
            [Queue(_QUEUE_DEPTH) for _ in drafters] for _ in targets
        ]
        self._step_requests: list[Queue[int]] = [Queue(1) for _ in drafters]
        self._results: list[Queue[Sums]] = [Queue(1) for _ in drafters]
        self._steps_requested = 0
        self._grad_sync: GradientSync | None = None
        self._data_wait, self._target_wait = Stopwatch(len(targets)), Stopwatch(len(targets))
        self._drafter_wait = Stopwatch(len(drafters))

    def warm_up(self, batch: Batch) -> None:
        """Compile everything that a run calls, on every device, before the threads start."""
        log.notice("warming up every device before the threads start")
        for device, taps_of in self._taps.items():
            with current(device):
                taps = taps_of(batch)
        for device, replica in dict(
            zip(self.plan.drafter_devices, self._replicas, strict=True)
        ).items():
            with self._drafting_on(device):
                inputs = self._frozen_heads[device], batch.to(device), taps.to(device)
                accumulate(replica, *inputs, self.plan.weighting)
            replica.zero_grad()
        self.score([batch])

    def connect(self, ranks: Ranks, *, sharded: bool) -> None:
        """Make `step` sum its gradients over these ranks. Call this after the warm-up."""
        self._grad_sync = GradientSync(
            self._replicas, self.plan.own_batches, ranks, sharded=sharded
        )

    @contextmanager
    def running(self, batches: Iterator[Batch], steps: int) -> Iterator[None]:
        """Run the threads, with enough of this rank's batches for `steps` calls of `step`."""
        if not self._grad_sync:
            self.connect(Ranks(), sharded=False)
        needed = itertools.islice(batches, steps * self.plan.own_batches)
        try:
            self._threads.start("data", partial(self._run_data, needed))
            for index in range(len(self.plan.target_devices)):
                self._threads.start(f"target-{index}", partial(self._run_target, index))
            for index in range(len(self.plan.drafter_devices)):
                self._threads.start(f"drafter-{index}", partial(self._run_drafter, index))
            yield
        finally:
            self._threads.stop()

    def clock(self) -> Times:
        """Read the running totals. `Times.since` turns two readings into durations."""
        if (master := self.plan.drafter_devices[0]).type == "cuda":
            torch.cuda.current_stream(master).synchronize()
        watches = self._data_wait, self._target_wait, self._drafter_wait
        return Times(time.perf_counter(), *(watch.read() for watch in watches))

    @torch.no_grad()
    def score(self, group: Sequence[Batch]) -> list[tuple[Tensor, Tensor]]:
        """Between steps, return the losses and correct drafts of batches that share tokens."""
        source, device = self.plan.target_devices[0], self.plan.drafter_devices[0]
        frozen_head, scores = self._frozen_heads[device], []
        with current(source):
            taps = self._taps[source](group[0]).to(device)
        with self._drafting_on(device):
            for batch in (batch.to(device) for batch in group):
                self._threads.check()
                hidden = draft(self._replicas[0], frozen_head, batch, taps)
                losses, correct = frozen_head.score(hidden, batch.labels[:, 1:])
                scores.append((losses.cpu(), correct.cpu()))
        return scores

    @torch.no_grad()
    def step(self) -> Sums:
        """Run one step's batches, and leave the gradient of their mean loss on the master.

        Workers never write the master's weights, so these can be saved if a stop interrupts this.
        """
        master, *others = self._replicas
        master.zero_grad()
        for replica in others:
            replica.load_state_dict(master.state_dict())
        for requests in self._step_requests:
            self._threads.put(requests, self._steps_requested)
        self._steps_requested += 1
        assert self._grad_sync, "`running` has connected"
        self._grad_sync.start(self._threads)
        return self._grad_sync.finish(sum(map(self._threads.get, self._results), Sums()))

    def _route(self, number: int) -> tuple[int, int]:
        """The target and the drafter that handle a batch."""
        plan = self.plan
        index_in_step = number % plan.own_batches
        return number % len(plan.target_devices), index_in_step % len(plan.drafter_devices)

    @contextmanager
    def _drafting_on(self, device: torch.device) -> Iterator[None]:
        """Set the current device and Dynamo's config, which are both per thread."""
        with current(device), torch._dynamo.config.patch(recompile_limit=self._recompile_limit):
            yield

    def _run_data(self, batches: Iterator[Batch]) -> None:
        for number, batch in enumerate(batches):
            self._threads.put(self._packed[self._route(number)[0]], batch)
        for packed in self._packed:
            self._threads.put(packed, None)

    def _run_target(self, index: int) -> None:
        device = self.plan.target_devices[index]
        with current(device):
            for number in itertools.count(index, len(self.plan.target_devices)):
                with self._data_wait.waiting():
                    batch = self._threads.get(self._packed[index])
                if batch is None:
                    return
                drafter = self._route(number)[1]
                transferred = self._transfers[index][drafter].send(batch, self._taps[device](batch))
                with self._target_wait.waiting():
                    self._threads.put(self._tapped[index][drafter], transferred)

    def _run_drafter(self, index: int) -> None:
        device, per_step = self.plan.drafter_devices[index], self.plan.own_batches
        replica, frozen_head = self._replicas[index], self._frozen_heads[device]
        with self._drafting_on(device):
            while True:
                first = self._threads.get(self._step_requests[index]) * per_step
                sums = Sums()
                for target, drafter in map(self._route, range(first, first + per_step)):
                    if drafter == index:
                        with self._drafter_wait.waiting():
                            transferred = self._threads.get(self._tapped[target][index])
                        sums += accumulate(
                            replica, frozen_head, *transferred.wait(), self.plan.weighting
                        )
                self._threads.put(self._results[index], sums)

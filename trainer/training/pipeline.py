"""The threads of a run, and the sum of their gradients.

    data -> target-N -> drafter-N -> the caller, who runs the optimizer

A batch's number fixes its route, so a run repeats exactly, and the count of threads changes only
the order of a sum. Each pair of a target and a drafter has its own queue, which both work through
in ascending order. So the oldest batch is never behind another, and the queues cannot deadlock.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from queue import Queue
from typing import Any

import torch
from torch import Tensor

from trainer.data.packing import Batch
from trainer.devices import current, recompile_limit
from trainer.distributed.collectives import Ranks
from trainer.distributed.grad_sync import GradientSync
from trainer.distributed.routes import Routes, mark
from trainer.distributed.weight_sync import share_weights
from trainer.lm_head import FrozenHead
from trainer.loss import Sums
from trainer.model import Drafter
from trainer.target.hidden_states import Taps
from trainer.training.headroom import QUEUE_DEPTH, drafter_memory, headroom, hold, working_memory
from trainer.training.plan import Plan
from trainer.training.replica import Replica
from trainer.training.timing import Stopwatch, Times
from trainer.training.transfer import DeviceTransfer, TransferredBatch
from trainer.tuned.parts import Part
from trainer.utils import log
from trainer.utils.threads import ThreadGroup


class Pipeline:
    """Runs the threads. `drafter` holds the master weights, placed by `plan.distribute`."""

    def __init__(self, model: Any, drafter: Drafter, plan: Plan) -> None:
        self.plan, self._master = plan, drafter
        targets, drafters = plan.target_groups, plan.drafter_devices
        layer_ids = drafter.config.target_layer_ids
        self._owners, self._routes = plan.owners(drafter), Routes(plan.staged_routes)
        options = plan.tuning, self._routes, drafter_memory(plan, drafter)
        self._taps = {g: Taps(model, layer_ids, g, *options) for g in dict.fromkeys(targets)}
        heads = {d: self._frozen_head(model, d) for d in dict.fromkeys(drafters)}
        self._replicas = [Replica(drafter, heads[d], plan.tuning) for d in drafters]
        if any(w.device != drafters[self._owners[n]] for n, w in drafter.named_parameters()):
            self._owners = dict.fromkeys(self._owners, 0)  # It is whole on the first device.
        self._transfers = [
            [DeviceTransfer(source, d, self._routes.between(source, d)) for d in drafters]
            for *_, source in targets
        ]
        self._weights_are_stale, self._replays = True, Part.DRAFTER_GRAPH in plan.tuning

        self._threads = ThreadGroup()
        self._packed: list[Queue[Batch | None]] = [Queue(QUEUE_DEPTH) for _ in targets]
        self._tapped: list[list[Queue[TransferredBatch]]] = [
            [Queue(QUEUE_DEPTH) for _ in drafters] for _ in targets
        ]
        self._step_requests: list[Queue[int]] = [Queue(1) for _ in drafters]
        self._results: list[Queue[Sums]] = [Queue(1) for _ in drafters]
        self._steps_requested = 0
        self._grad_sync: GradientSync | None = None
        self._data_wait, self._target_wait = Stopwatch(len(targets)), Stopwatch(len(targets))
        self._drafter_wait, self._exchange = Stopwatch(len(drafters)), Stopwatch(1)

    def _frozen_head(self, model: Any, device: torch.device) -> FrozenHead:
        """A device that also runs the target has its embedding already."""
        whole = FrozenHead.of(model)
        embeddings = {group[0]: taps.embedding for group, taps in self._taps.items()}
        embedding = embeddings.get(device, whole.embedding)
        return FrozenHead(embedding, embedding if whole.head is whole.embedding else whole.head).to(
            device
        )

    def warm_up(self, batch: Batch) -> None:
        """On every device, compile all that a run calls, and reach the run's peak of memory."""
        log.notice("warming up every device before the threads start")
        self._share_weights()
        working: dict[torch.device, int] = {}
        for group, taps_of in self._taps.items():
            with self._working_on(group[0]):
                source, taps = group[-1], taps_of(batch)
                working |= {d: working_memory(d, partial(taps_of, batch)) for d in group}
        held = headroom(self.plan, self._master, taps.nbytes, working)
        for device, replica in {replica.device: replica for replica in self._replicas}.items():
            with self._working_on(device):
                inputs = batch.to(device), self._routes.between(source, device).start(taps).wait()
                for each in (r for r in self._replicas if self._replays and r.device == device):
                    each.capture(*inputs, self.plan.weighting)
                self._rehearse(replica, *inputs)
        del held, taps, inputs
        torch.cuda.empty_cache()  # Side streams cannot use what the default stream has cached.
        self.score([batch])

    def _rehearse(self, replica: Replica, batch: Batch, taps: Tensor) -> None:
        device, train = (
            replica.device,
            partial(replica.backpropagate, batch, taps, self.plan.weighting),
        )
        train()
        # A GPU's peak comes with a second batch, which finds the first one's gradients in memory.
        activations = working_memory(device, train)
        if activations and (others := self.plan.drafter_devices.count(device) - 1):
            gradients = sum(w.nbytes for w in replica.drafter.parameters() if w.grad is not None)
            held = hold(device, others * (activations + gradients))
            train()
            del held
        replica.zero_grad()

    def connect(self, ranks: Ranks, *, sharded: bool) -> None:
        """Make `step` sum its gradients over these ranks. Call this after the warm-up."""
        # With graphs, autograd runs only each thread's last batch.
        batches = self.plan.own_batches
        watched = min(batches, len(self._replicas)) if self._replays else batches
        self._grad_sync = GradientSync(
            [replica.drafter for replica in self._replicas],
            watched,
            ranks,
            sharded=sharded,
            master=self._master,
            owners=self._owners,
            routes=self._routes,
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
        waits = (watch.read() for watch in watches)
        return Times(time.perf_counter(), *waits, exchange_s=self._exchange.read())

    @torch.no_grad()
    def score(self, group: Sequence[Batch]) -> list[tuple[Tensor, Tensor]]:
        """Between steps, return the losses and correct drafts of batches that share tokens."""
        devices, replica, scores = self.plan.target_groups[0], self._replicas[0], []
        if self._weights_are_stale:
            self._share_weights()
        with self._working_on(devices[0]):
            route = self._routes.between(devices[-1], replica.device)
            copy = route.start(self._taps[devices](group[0]))
        with self._working_on(replica.device):
            taps = copy.wait()
            for batch in (batch.to(replica.device) for batch in group):
                self._threads.check()
                scored = replica.score(batch, taps)
                scores.append((scored.losses.cpu(), scored.correct.cpu()))
        return scores

    @torch.no_grad()
    def step(self) -> Sums:
        """Run one step's batches, and leave the gradient of their mean loss on the master.

        Workers never write the master's weights, so these can be saved if a stop interrupts this.
        """
        self._master.zero_grad()
        with self._exchanging():
            self._share_weights()
        self._weights_are_stale = True  # The caller is about to change the master's.
        for requests in self._step_requests:
            self._threads.put(requests, self._steps_requested)
        self._steps_requested += 1
        assert self._grad_sync, "`running` has connected"
        self._grad_sync.start(self._threads)
        own = sum(map(self._threads.get, self._results), Sums())
        with self._exchanging():
            return self._grad_sync.finish(own)

    def _share_weights(self) -> None:
        drafters = [replica.drafter for replica in self._replicas]
        share_weights(self._master, drafters, self._owners, self._routes)
        self._weights_are_stale = False

    def _exchanging(self) -> AbstractContextManager[None]:
        """Time the copies between drafter devices. Ranks time their own waits."""
        has_copies = len(set(self.plan.drafter_devices)) > 1 and self.plan.rank_env.size == 1
        return self._exchange.waiting() if has_copies else nullcontext()

    def _route(self, number: int) -> tuple[int, int]:
        """The target and the drafter that handle a batch."""
        plan = self.plan
        index_in_step = number % plan.own_batches
        return number % len(plan.target_devices), index_in_step % len(plan.drafter_devices)

    @contextmanager
    def _working_on(self, device: torch.device) -> Iterator[None]:
        """Set the current device and Dynamo's config, which are both per thread."""
        with current(device), recompile_limit(self.plan.devices):
            yield

    def _run_data(self, batches: Iterator[Batch]) -> None:
        for number, batch in enumerate(batches):
            self._threads.put(self._packed[self._route(number)[0]], batch)
        for packed in self._packed:
            self._threads.put(packed, None)

    def _run_target(self, index: int) -> None:
        group = self.plan.target_groups[index]
        with self._working_on(group[0]):
            for number in itertools.count(index, len(self.plan.target_devices)):
                with self._data_wait.waiting():
                    batch = self._threads.get(self._packed[index])
                if batch is None:
                    return
                drafter = self._route(number)[1]
                transferred = self._transfers[index][drafter].send(batch, self._taps[group](batch))
                with self._target_wait.waiting():
                    self._threads.put(self._tapped[index][drafter], transferred)
                del transferred

    def _run_drafter(self, index: int) -> None:
        replica, per_step = self._replicas[index], self.plan.own_batches
        with self._working_on(replica.device):
            while True:
                first = self._threads.get(self._step_requests[index]) * per_step
                replica.zero_grad()
                routes = map(self._route, range(first, first + per_step))
                queues = [self._tapped[t][d] for t, d in routes if d == index]
                # The last batch is never replayed, so that its gradients can leave layer by layer.
                done = [self._train(replica, q, replay=self._replays) for q in queues[:-1]]
                done += [self._train(replica, q, replay=False) for q in queues[-1:]]
                # Read once a step, so that the GPU does not wait for the host between batches.
                rows = torch.stack([sums for sums, _ in done]).tolist() if done else []
                total = Sums()
                for row, (_, counts) in zip(rows, done, strict=True):
                    total += Sums(*row) + counts
                self._threads.put(self._results[index], total)

    def _train(
        self, replica: Replica, tapped: Queue[TransferredBatch], *, replay: bool
    ) -> tuple[Tensor, Sums]:
        """Train on the next batch. Returns its sums on the device, and those known to the host."""
        # Time on the queue is idle time only once the GPU has finished the batch before.
        if replica.device not in self.plan.all_target_devices and (busy := mark(replica.device)):
            busy.synchronize()
        with self._drafter_wait.waiting():
            transferred = self._threads.get(tapped)
        batch, taps = transferred.wait()
        if replay:
            sums = replica.replay(batch, taps)
        else:
            sums = replica.backpropagate(batch, taps, self.plan.weighting)
        return sums, Sums(tokens=batch.tokens, cursor=batch.cursor)

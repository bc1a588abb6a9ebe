"""The state of a run: its drafter, optimizer and progress, either new or from a checkpoint."""

import json
import time
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from trainer.checkpoint import storage
from trainer.checkpoint.hf_format import recorded_config
from trainer.checkpoint.metadata import Record
from trainer.checkpoint.replication import OutputFolders
from trainer.checkpoint.storage import Checkpoint
from trainer.config.settings import Settings
from trainer.data.dataset import Data
from trainer.data.packing import WINDOW
from trainer.distributed.sharded_optimizer import ShardedOptimizer
from trainer.model import Drafter, DrafterConfig
from trainer.optimizer import Optimizer, Schedule
from trainer.target.capacity import require_room
from trainer.target.loading import Target
from trainer.training.metrics import keep_if_foreign
from trainer.training.plan import Plan
from trainer.training.rank_checks import require_same_drafter, require_same_target
from trainer.training.splits import rows_to_hold_out
from trainer.training.start import Start
from trainer.utils import log
from trainer.utils.errors import InputError
from trainer.utils.seeds import generator


class Run:
    """A run's state. Every rank has an identical one, and must make the same calls on it."""

    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        target: Target,
        data: Data,
        folders: OutputFolders,
        start: Start | None = None,
    ) -> None:
        self.settings, self.folders, self.data = settings, folders, data
        self.export_folder = settings.output / "drafter"
        has_drafter = (self.export_folder / "model.safetensors").exists()
        if has_drafter and not storage.folders(settings.output):
            raise InputError(
                f"{self.export_folder} holds a drafter, but {settings.output} has no checkpoint",
                "choose another --output, or move that drafter away to start a new run",
            )
        # First, so that a bad setting is reported before the target's weights load.
        start = start or Start(settings)
        config = start.config(target)
        last_tap = max(config.target_layer_ids)
        require_room(target, plan.target_groups, last_tap, warm=bool(start.trained))
        is_new = folders.ranks.rank == 0 and not storage.folders(settings.output)
        trained = start.trained_weights(config) if is_new else None
        require_same_target(folders.ranks, target)
        require_same_drafter(folders.ranks, config)
        self.record = Record(
            step=0,
            cursor=0,
            target={
                "name": settings.target,
                "fingerprint": target.fingerprint,
                "tokenizer": target.tokenizer_fingerprint,
                "family": target.family,
                **({"context": target.context} if target.limits_context else {}),
            },
            data={
                "path": str(settings.data),
                **data.described(),
                "held_out_rows": rows_to_hold_out(settings, data),
            },
            drafter=recorded_config(config),
            settings=_as_json(settings),
            written_by=folders.written_by,
            packing_window=WINDOW,
        )
        self._resumed = folders.newest(self._require_same_run)
        if self._resumed:
            reached = self._resumed.saved.record
            names = ("step", "cursor", "skipped_steps", "held_out", "packing_window", "baseline")
            self.record = self._record_for_resuming(reached)
            self.update(**{name: getattr(reached, name) for name in names})
            self.data = self._data_as_read_by(reached)
            if self.data.legacy and not (data.plain and data.fingerprint == self.data.fingerprint):
                log.notice(
                    "data: this run keeps the older reading of its rows, which misreads some logs "
                    "of traffic; a new run with --init-from its drafter reads them correctly"
                )
        self._saved_step = self.record.step
        self.drafter, self.optimizer = self._load(config, plan, trained)

    def _record_for_resuming(self, saved: Record) -> Record:
        facts = self._data_as_read_by(saved).described()
        if self.settings.held_out_rows is None:
            facts["held_out_rows"] = saved.data.get("held_out_rows", 0)
        return replace(self.record, data=self.record.data | facts)

    def _data_as_read_by(self, saved: Record) -> Data:
        return self.data.as_legacy if saved.data.get("legacy", True) else self.data

    def _require_same_run(self, saved: Checkpoint) -> None:
        if conflicts := saved.record.conflicts(self._record_for_resuming(saved.record)):
            raise InputError(
                "\n  ".join([f"{saved.folder} belongs to another run", *conflicts]),
                "go back to those settings to resume, or start a new run with another --output",
            )

    def _load(
        self, config: DrafterConfig, plan: Plan, trained: dict[str, Tensor] | None
    ) -> tuple[Drafter, Optimizer | ShardedOptimizer]:
        """One rank loads or initializes the state, and broadcasts it to the others."""
        ranks, resumed = self.folders.ranks, self._resumed
        source = resumed.source if resumed else 0
        saved = resumed.saved if resumed and ranks.rank == source else None
        weights = saved.weights() if saved else trained or generator(self.settings.seed, "weights")
        drafter = plan.distribute(Drafter(config, weights))
        del weights
        for weight in drafter.state_dict().values():
            ranks.broadcast(weight, source, "sharing the weights")
        state = saved.optimizer_state() if saved else None
        if self.settings.shard_optimizer and ranks.has_peers:
            return drafter, ShardedOptimizer(drafter, ranks, state, source if resumed else None)
        optimizer = Optimizer(drafter, state, plan.optimizer, plan.dtype)
        for tensor in optimizer.tensors().values() if resumed else ():
            ranks.broadcast(tensor, source, "sharing the optimizer's state")
        return drafter, optimizer

    def update(self, **fields: Any) -> None:
        self.record = replace(self.record, **fields)

    def begin(self, schedule: Schedule) -> None:
        self.update(schedule=asdict(schedule))
        if self._resumed:
            self._sync_folders()
            log.notice(f"resuming after step {self.record.step}")
            for adjustment in self._resumed.saved.record.adjustments(self.record):
                log.notice(f"  {adjustment}")

    def stay_finished(self) -> None:
        """Call this instead of `begin` on a finished run, to give new folders its checkpoint."""
        if self._resumed and self._resumed.lacking:
            self._sync_folders()

    def _sync_folders(self) -> None:
        assert self._resumed
        self.folders.clear_after(self._resumed)
        if self.folders.ranks.rank in self._resumed.lacking:
            keep_if_foreign(self.settings.output / "metrics.jsonl")
        if self._resumed.lacking:
            self.folders.replicate(self._resumed, *self._tensors())

    def save(self) -> None:
        if self.record.step > self._saved_step:
            began = time.perf_counter()
            folder = self.folders.save(
                self.record, *self._tensors(), self.settings.keep_checkpoints
            )
            self._saved_step = self.record.step
            log.notice(f"saved {folder} in {time.perf_counter() - began:.1f} s")

    def _tensors(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        return self.drafter.state_dict(), self.optimizer.tensors(wanted=self.folders.is_writer)


def _as_json(value: Any) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(json.dumps(asdict(value), default=str))
    return stored

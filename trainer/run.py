"""A run's lasting state: its drafter and optimizer, new or restored, and how far they have come."""

import json
import time
from dataclasses import asdict, replace
from typing import Any

from trainer import checkpoint, log
from trainer.architecture import drafter_config
from trainer.corpus import rows_to_hold_out
from trainer.data import Data
from trainer.errors import InputError
from trainer.model import Drafter
from trainer.optimizer import Optimizer, Schedule
from trainer.plan import Plan
from trainer.record import Record
from trainer.seeds import generator
from trainer.settings import Settings
from trainer.target import Target


class Run:
    def __init__(self, settings: Settings, plan: Plan, target: Target, data: Data) -> None:
        self.settings = settings
        self.served = settings.output / "drafter"
        self._resumed = saved = checkpoint.latest(settings.output)
        if saved is None and (self.served / "model.safetensors").exists():
            raise InputError(
                f"{self.served} holds a drafter, but {settings.output} has no checkpoint",
                "choose another --output, or move that drafter away to start anew",
            )
        config = drafter_config(target, settings)
        held_out_rows = rows_to_hold_out(settings, data)
        if saved and settings.held_out_rows is None:
            held_out_rows = saved.record.data.get("held_out_rows", 0)
        self.record = Record(
            step=0,
            cursor=0,
            target={
                "name": settings.target,
                "fingerprint": target.fingerprint,
                "tokenizer": target.wording,
            },
            data={
                "path": str(settings.data),
                "rows": data.count,
                "fingerprint": data.fingerprint,
                "held_out_rows": held_out_rows,
            },
            drafter=_as_json(config),
            settings=_as_json(settings),
        )
        if saved and (conflicts := saved.record.conflicts(self.record)):
            raise InputError(
                "\n  ".join([f"{saved.folder} belongs to another run", *conflicts]),
                "go back to those settings to resume, or start anew with another --output",
            )
        source = saved.weights() if saved else generator(settings.seed, "weights")
        self.drafter = Drafter(config, source).to(plan.drafter_devices[0])
        self.optimizer = Optimizer(self.drafter, saved.optimizer_state() if saved else None)
        if saved:
            reached = ("step", "cursor", "skipped_steps", "held_out")
            self.update(**{name: getattr(saved.record, name) for name in reached})
        self._saved_step = self.record.step

    def update(self, **fields: Any) -> None:
        self.record = replace(self.record, **fields)

    def begin(self, schedule: Schedule) -> None:
        self.update(schedule=asdict(schedule))
        if self._resumed:
            checkpoint.set_aside_after(self.settings.output, self.record.step)
            log.notice(f"resuming after step {self.record.step}")
            for adjustment in self._resumed.record.adjustments(self.record):
                log.notice(f"  {adjustment}")

    def save(self) -> None:
        if self.record.step > self._saved_step:
            began = time.perf_counter()
            folder = checkpoint.save(
                self.settings.output,
                self.record,
                self.drafter.state_dict(),
                self.optimizer.tensors(),
                self.settings.keep_checkpoints,
            )
            self._saved_step = self.record.step
            log.notice(f"saved {folder} in {time.perf_counter() - began:.1f} s")


def _as_json(value: Any) -> dict[str, Any]:
    stored: dict[str, Any] = json.loads(json.dumps(asdict(value), default=str))
    return stored

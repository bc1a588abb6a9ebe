"""The `train` command: set a run up or resume it, take its steps, and export the drafter."""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from trainer import checkpoint, fx_patch, log, signals
from trainer.architecture import drafter_config
from trainer.batches import Shape, batches
from trainer.checkpoint import Record
from trainer.devices import choose_devices, choose_dtype, sharing_cores
from trainer.documents import Document, tokenize
from trainer.errors import InputError, TrainerError
from trainer.export import export, is_exported
from trainer.files import digest, exclusive
from trainer.metrics import Metrics
from trainer.model import Drafter
from trainer.optimizer import Optimizer, learning_rate
from trainer.pipeline import Pipeline
from trainer.prepare import fill_in
from trainer.rows import Row
from trainer.seeds import generator
from trainer.settings import Settings
from trainer.target import Target

_DEFAULT_PASSES = 6


def train(settings: Settings, rows: Sequence[Row]) -> None:
    fx_patch.install()
    with exclusive(settings.output / ".lock", settings.output):
        run = Run(settings, rows)
        documents = run.documents(rows)
        steps = settings.steps or run.default_steps(documents)
        if run.record.step < steps:
            run.advance(documents, steps)
        else:
            log.notice(
                f"this run already finished, at step {run.record.step}; raise --steps for more"
            )
        if not is_exported(run.served, run.record.step):
            export(run.drafter, run.served, run.record.step)
        log.notice(f"the drafter is in {run.served}")


class Run:
    """A drafter and its optimizer, new or restored, and the point that they have reached."""

    def __init__(self, settings: Settings, rows: Sequence[Row]) -> None:
        self.settings = settings
        self.served = settings.output / "drafter"
        self.target_devices = choose_devices(settings.target_devices)
        self.drafter_devices = choose_devices(
            settings.drafter_devices or [str(self.target_devices[0])]
        )
        self.devices = [*self.target_devices, *self.drafter_devices]
        on_cuda = self.drafter_devices[0].type == "cuda"
        self.shape = Shape(
            settings.batch_tokens or (3072 if on_cuda else 1024),
            settings.anchors or (512 if on_cuda else 32),
            settings.block_size,
        )

        saved = checkpoint.latest(settings.output)
        if saved is None:
            _refuse_to_replace(self.served)
        self.target = Target(settings.target, choose_dtype(settings.dtype, self.devices))
        config = drafter_config(self.target, settings)
        self.record = Record(
            step=saved.record.step if saved else 0,
            cursor=saved.record.cursor if saved else 0,
            target={"name": settings.target, "fingerprint": self.target.fingerprint},
            data={
                "path": str(settings.data),
                "rows": len(rows),
                "fingerprint": digest([digest(row.to_json()) for row in rows]),
            },
            drafter=json.loads(json.dumps(asdict(config))),
            settings=json.loads(json.dumps(asdict(settings), default=str)),
        )
        if saved:
            saved.require_same(self.record)
        self.drafter = Drafter(config, generator(settings.seed, "weights"))
        self.drafter.to(self.drafter_devices[0])
        self.optimizer = Optimizer(self.drafter)
        if saved:
            saved.restore(self.drafter, self.optimizer)
        self._saved_step = self.record.step

    def documents(self, rows: Sequence[Row]) -> list[Document]:
        config = self.drafter.config
        return tokenize(
            fill_in(rows, self.target, self.target_devices[0], self.settings),
            self.target.tokenizer,
            self.target.chat,
            limit=min(self.shape.tokens, config.max_position_embeddings),
            mask_token_id=config.mask_token_id,
        )

    def default_steps(self, documents: Sequence[Document]) -> int:
        tokens = _DEFAULT_PASSES * sum(len(document.ids) for document in documents)
        return math.ceil(tokens / (self.shape.tokens * self.settings.batches_per_step))

    def advance(self, documents: Sequence[Document], steps: int) -> None:
        """Train up to `steps`. A stop signal gives up the step in flight, and saves the rest."""
        settings, start = self.settings, self.record
        self._announce()
        metrics = Metrics(settings.output / "metrics.jsonl", start.step)
        pipeline = Pipeline(
            self.target,
            self.drafter,
            self.target_devices,
            self.drafter_devices,
            settings.batches_per_step,
        )
        # The pipeline holds what it needs of the target; the rest is dead weight in RAM.
        del self.target
        # Before the warm-up, because compiled code is guarded on the count of cores.
        with sharing_cores(self.devices):
            pipeline.warm_up(next(batches(documents, self.shape, settings.seed, start.cursor)))
            with signals.deferred():
                stream = batches(documents, self.shape, settings.seed, start.cursor)
                try:
                    pipeline.start(stream, steps - start.step)
                    while self.record.step < steps:
                        self._step(pipeline, metrics, steps)
                except signals.Stopped:
                    self._save()
                    raise
                finally:
                    pipeline.stop()

    def _step(self, pipeline: Pipeline, metrics: Metrics, steps: int) -> None:
        settings, step, began = self.settings, self.record.step + 1, time.perf_counter()
        sums = pipeline.step()
        loss, norm = sums.loss / sums.weight, self.optimizer.clip()
        if not math.isfinite(loss + norm):
            raise TrainerError(
                f"training diverged at step {step}: the loss is {loss}, its gradient's norm {norm}",
                "lower --lr; the same command resumes from the last checkpoint",
            )
        rate = learning_rate(step, steps, settings.lr, settings.warmup_ratio)
        self.optimizer.step(rate)
        self.record = replace(self.record, step=step, cursor=sums.cursor)
        record = {
            "step": step,
            "loss": loss,
            "acc": sums.correct / sums.slots,
            "lr": rate,
            "grad_norm": norm,
            "tokens": sums.tokens,
            "tokens_per_s": sums.tokens / (time.perf_counter() - began),
        }
        metrics.append(record)
        log.progress(record, steps)
        if step % settings.checkpoint_every == 0 or step == steps:
            self._save()

    def _save(self) -> None:
        if self.record.step > self._saved_step:
            folder = checkpoint.save(
                self.settings.output, self.record, self.drafter, self.optimizer
            )
            self._saved_step = self.record.step
            log.notice(f"saved {folder}")

    def _announce(self) -> None:
        config, per_step = self.drafter.config, self.settings.batches_per_step
        size = sum(weight.numel() for weight in self.drafter.parameters())
        layers = log.count(config.num_hidden_layers, "layer")
        log.notice(
            f"drafter: {size:,} weights in {layers}, "
            f"taps {list(config.target_layer_ids)}, mask token {config.mask_token_id}"
        )
        log.notice(
            f"batches: {per_step} a step, each {self.shape.tokens} tokens "
            f"with {log.count(self.shape.anchors, 'block')} of {config.block_size}"
        )
        sides = (("target", self.target_devices), ("drafter", self.drafter_devices))
        threads = [f"{side}-{i} on {d}" for side, devices in sides for i, d in enumerate(devices)]
        log.notice("threads: " + ", ".join(threads))
        if per_step % len(self.drafter_devices):
            log.notice(
                f"some drafter threads will idle: make --batches-per-step ({per_step}) "
                f"a multiple of {len(self.drafter_devices)}"
            )
        if self.record.step:
            log.notice(f"resuming after step {self.record.step}")
        log.notice("warming up every device before the threads start")


def _refuse_to_replace(served: Path) -> None:
    if (served / "model.safetensors").exists():
        raise InputError(
            f"{served} holds a drafter, but {served.parent} has no checkpoint to resume from",
            "choose another --output, or move that drafter away to start anew",
        )

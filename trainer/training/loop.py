"""The training loop: update, validate, log and save."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from trainer.data.packing import Batch
from trainer.data.tokenization import Documents
from trainer.optimizer import Schedule
from trainer.training.metrics import Metrics, finite
from trainer.training.mfu import FlopMeter
from trainer.training.pipeline import Pipeline
from trainer.training.state import Run
from trainer.training.timing import Adviser
from trainer.training.trackers import Trackers
from trainer.training.validation import measure
from trainer.utils import log, signals
from trainer.utils.errors import TrainerError


class Loop:
    def __init__(
        self,
        run: Run,
        pipeline: Pipeline,
        schedule: Schedule,
        held_out: Sequence[Documents],
        meter: FlopMeter | None = None,
    ) -> None:
        self._run, self._pipeline, self._meter = run, pipeline, meter
        self._schedule, self._held_out = schedule, held_out
        self._settings, start = run.settings, run.record
        output = run.settings.output
        self._ranks = run.folders.ranks
        self._metrics = (
            Metrics(output / "metrics.jsonl", start.step) if run.folders.is_writer else None
        )
        names = run.settings.trackers if self._ranks.rank == 0 else ()
        self._trackers = Trackers(names, output, start.step, start.settings)
        self._adviser = Adviser(sides=not pipeline.plan.shares_a_gpu)
        self._skipped_in_a_row = 0

    def advance(self, stream: Iterator[Batch]) -> None:
        """Train until the schedule ends. A stop signal saves the last complete step.

        One process abandons the step in progress. Several ranks finish it, to stay synchronized.
        """
        run, steps, finished = self._run, self._schedule.steps, False
        if self._meter:
            stream = self._meter.counting(stream)
        self._ranks.barrier("warming up")
        self._ranks.set_timeout(run.settings.rank_timeout, "--rank-timeout")
        try:
            with (
                signals.deferred(together=self._ranks.has_peers),
                self._pipeline.running(stream, steps - run.record.step),
            ):
                try:
                    while run.record.step < steps:
                        self._ranks.check_stop()
                        self._step()
                except signals.Stopped:
                    self._save_unless_skipping()
                    raise
            finished = True
        finally:
            self._trackers.close(finished=finished)

    def _step(self) -> None:
        record, settings = self._update(), self._settings
        last = record["step"] == self._schedule.steps
        limit = min(settings.max_skipped_steps, self._schedule.steps // 2 + 1)
        diverged = self._skipped_in_a_row >= limit
        can_save = True
        try:
            if self._held_out and self._is_due(settings.held_out_every):
                self._ranks.check_stop()
                # Saving needs every rank, and after a failure here they are out of step.
                can_save = not self._ranks.has_peers
                record |= self._measure()
                can_save = True
        finally:
            # The step itself is complete, even if validation failed.
            if self._metrics:
                self._metrics.append(record)
            self._trackers.write(finite(record))
            if can_save and last and not diverged:
                self._run.save()
            elif can_save and self._is_due(settings.checkpoint_every):
                self._save_unless_skipping()
        if diverged:
            raise TrainerError(
                f"training diverged: {log.count(self._skipped_in_a_row, 'step')} in a row "
                f"had a loss or a gradient that is not finite, up to step {record['step']}",
                "lower --lr; the same command resumes from the last checkpoint",
            )

    def _save_unless_skipping(self) -> None:
        """While steps are skipped the weights may be ruined, and must not replace good ones."""
        if not self._skipped_in_a_row:
            self._run.save()

    def _update(self) -> dict[str, Any]:
        run, began = self._run, self._pipeline.clock()
        step, ranks, waited = run.record.step + 1, self._ranks, self._ranks.waited
        sums, rate = self._pipeline.step(), self._schedule.rate(step)
        loss, norm = sums.loss / sums.weight, run.optimizer.clip()
        own_flops = self._meter.take_step() if self._meter else 0
        # Different GPUs may round the norm differently, and all ranks must skip a step or none.
        rows = ranks.all_gather(
            [math.isfinite(loss + norm), own_flops], "checking that the loss is finite"
        )
        is_finite, flops = all(flag for flag, _ in rows), sum(count for _, count in rows)
        if is_finite:
            run.optimizer.step(rate)
        self._skipped_in_a_row = 0 if is_finite else self._skipped_in_a_row + 1
        skipped = run.record.skipped_steps + (not is_finite)
        run.update(step=step, cursor=sums.cursor, skipped_steps=skipped)
        times = self._pipeline.clock().since(began)
        tflop_per_s, mfu = self._meter.rates(flops, times.step_s) if self._meter else (None, None)
        record: dict[str, Any] = {
            "step": step,
            "loss": loss,
            "acc": sums.correct / sums.slots,
            "lr": rate,
            "grad_norm": norm,
            "tokens": sums.tokens,
            "tokens_per_s": sums.tokens / times.step_s,
            "tflop_per_s": tflop_per_s,
            "mfu": mfu,
            "skipped_steps": skipped,
            **asdict(times),
            "rank_wait_s": ranks.waited - waited,
        }
        if not is_finite:
            log.notice(
                f"skipped step {step}: its loss or gradient is not finite ({skipped} so far)"
            )
        elif ranks.rank_env.local_rank == 0:
            on_gpu = any(device.type == "cuda" for device in self._pipeline.plan.devices)
            log.progress(record, self._schedule.steps, on_gpu=on_gpu)
        self._adviser.observe(times, ranks.waited - waited)
        return record

    def _measure(self) -> dict[str, Any]:
        measures = measure(self._pipeline, self._held_out, self._pipeline.plan.shape, self._ranks)
        log.notice(measures.summary())
        self._run.update(held_out=finite({"step": self._run.record.step, **asdict(measures)}))
        return asdict(measures)

    def _is_due(self, every: int) -> bool:
        step = self._run.record.step
        return step % every == 0 or step == self._schedule.steps

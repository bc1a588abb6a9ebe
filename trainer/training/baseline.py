"""Validating a warm start before its first step, to tell whether training made it worse."""

from collections.abc import Sequence
from dataclasses import asdict

from trainer.checkpoint.metadata import Record
from trainer.data.token_cache import TokenCache
from trainer.training.metrics import finite
from trainer.training.pipeline import Pipeline
from trainer.training.state import Run
from trainer.training.validation import measure
from trainer.utils import log


def take_baseline(run: Run, pipeline: Pipeline, held_out: Sequence[TokenCache]) -> None:
    if not run.settings.init_from:
        return
    tokens = [documents.fingerprint for documents in held_out]
    if tokens and run.record.step == 0:
        measures = measure(pipeline, held_out, pipeline.plan.shape, run.folders.ranks)
        log.notice(f"before training, {measures.summary()}")
        run.update(baseline=finite({"tokens": tokens, **asdict(measures)}))
    elif tokens != run.record.baseline.get("tokens"):
        reason = "its held-out data has changed" if tokens else "it has no held-out data"
        log.notice(f"this run cannot tell whether it ends better than it began: {reason}")
        run.update(baseline={})


def compare_with_baseline(record: Record) -> None:
    if not (record.baseline and record.held_out):
        return
    began, ended = record.baseline["acceptance_length"], record.held_out["acceptance_length"]
    change = f"the held-out acceptance length went from {began:.3f} to {ended:.3f}"
    if ended < began:
        log.notice(
            f"warning: this drafter is worse than the one that it started from: {change}\n"
            "  keep the first one, or start again with a lower --lr or with more data"
        )
    else:
        log.notice(change)

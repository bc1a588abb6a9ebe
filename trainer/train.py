"""The `train` command: set a run up or resume it, take its steps, and export the drafter."""

import math

from trainer import fx_patch, log, trackers
from trainer.batches import batches, count_batches
from trainer.corpus import Corpus
from trainer.data import Data
from trainer.devices import sharing_cores
from trainer.export import export, is_exported
from trainer.files import exclusive
from trainer.loop import Loop
from trainer.optimizer import Schedule
from trainer.pipeline import Pipeline
from trainer.plan import Plan
from trainer.run import Run
from trainer.settings import Settings
from trainer.target import Target


def train(settings: Settings, data: Data, held_out: Data | None = None) -> None:
    fx_patch.install()
    trackers.require(settings.trackers)
    with exclusive(settings.output / ".lock", settings.output):
        run = _advance(settings, data, held_out)
        if skipped := run.record.skipped_steps:
            log.notice(f"this run skipped {log.count(skipped, 'step')} as not finite")
        if not is_exported(run.drafter, run.served):
            export(run.drafter, run.record, run.served)
        log.notice(f"the drafter is in {run.served}")


def _advance(settings: Settings, data: Data, more_held_out: Data | None) -> Run:
    plan = Plan.of(settings)
    target = Target(settings.target, plan.dtype, settings.thinking)
    target.warn_of_slow_paths(plan.target_devices)
    run = Run(settings, plan, target, data)
    limit = min(plan.shape.tokens, target.context)
    corpus = Corpus(target, settings, limit, run.drafter.config.mask_token_id)
    documents, held_out = corpus.split(data, run.record.data["held_out_rows"], more_held_out)
    per_pass = count_batches(documents.lengths(), plan.shape) / plan.batches_per_step
    steps = settings.steps or math.ceil(settings.epochs * per_pass)
    if run.record.step >= steps:
        log.notice(f"this run already finished, at step {run.record.step}; raise --steps for more")
        return run

    schedule = Schedule(steps, settings.lr, settings.warmup_ratio)
    plan.announce(run.drafter)
    log.notice(f"schedule: {log.count(steps, 'step')}, {steps / per_pass:.1f} passes over the data")
    run.begin(schedule)
    pipeline = Pipeline(target.model, run.drafter, plan)
    # The pipeline holds what it needs of the target; the rest is dead weight in RAM.
    del target, corpus
    # Before the warm-up, because compiled code is guarded on the count of cores.
    with sharing_cores(plan.devices):
        pipeline.warm_up(next(batches(documents, plan.shape, settings.seed, run.record.cursor)))
        Loop(run, pipeline, schedule, held_out).advance(documents)
    return run

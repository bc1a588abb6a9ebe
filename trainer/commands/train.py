"""The `train` command: set a run up or resume it, take its steps, and export the drafter."""

import math
from collections.abc import Iterator
from functools import partial

from trainer import fx_patch
from trainer.checkpoint import servers
from trainer.checkpoint.export import export, is_exported
from trainer.checkpoint.replication import OutputFolders, claimed
from trainer.config.settings import Settings
from trainer.data.dataset import Data
from trainer.data.packing import Batch, count_batches, some_batches
from trainer.data.token_cache import TokenCache
from trainer.devices import assign_gpus, sharing_cores
from trainer.distributed.collectives import Ranks
from trainer.optimizer import Schedule
from trainer.target.loading import Target
from trainer.training import trackers
from trainer.training.baseline import compare_with_baseline, take_baseline
from trainer.training.flops import FlopCount
from trainer.training.loop import Loop
from trainer.training.mfu import FlopMeter
from trainer.training.pipeline import Pipeline
from trainer.training.plan import Plan
from trainer.training.rank_checks import require_same_inputs, require_same_tokens
from trainer.training.self_check import self_check
from trainer.training.splits import Corpus
from trainer.training.start import Start
from trainer.training.state import Run
from trainer.utils import log


def train(
    settings: Settings, data: Data, held_out: Data | None = None, ranks: Ranks | None = None
) -> None:
    ranks = ranks or Ranks()
    fx_patch.install()
    trackers.require(settings.trackers if ranks.rank == 0 else ())
    with claimed(settings.output, ranks) as folders:
        run = _advance(assign_gpus(settings, ranks.rank_env), data, held_out, folders)
        if skipped := run.record.skipped_steps:
            log.notice(f"this run skipped {log.count(skipped, 'step')} as not finite")
        if folders.is_writer and not is_exported(run.drafter, run.export_folder):
            export(run.drafter, run.record, run.export_folder)
        compare_with_baseline(run.record)
        log.notice(f"the drafter is in {run.export_folder}")


def _advance(
    settings: Settings, data: Data, more_held_out: Data | None, folders: OutputFolders
) -> Run:
    ranks = folders.ranks
    start = Start.of(settings)
    settings = start.settings
    plan = Plan.of(settings, ranks.rank_env)
    require_same_inputs(ranks, settings, plan, data, more_held_out)
    folders.announce(ranks.choose_backend(plan.drafter_devices[0], settings.backend))
    target = Target(settings.target, plan.dtype, settings.thinking)
    if any(rows.unanswered for rows in (data, more_held_out) if rows):
        target.require_sampling(settings.temperature)
    target.warn_of_slow_paths(plan.target_devices)
    run = Run(settings, plan, target, data, folders, start)
    data = run.data
    log.notice("\n".join(servers.summary(run.record)))
    corpus = Corpus.of(target, settings, plan.shape.tokens, run.drafter.config)
    with folders.writers_first("tokenizing"):
        documents, held_out = corpus.split(data, run.record.data["held_out_rows"], more_held_out)
    answered = any(rows.unanswered for rows in (data, more_held_out) if rows)
    require_same_tokens(ranks, documents, held_out, answered=answered)
    batches = count_batches(documents.lengths(), plan.shape, run.record.packing_window)
    per_pass = batches / plan.batches_per_step
    steps = settings.steps or math.ceil(settings.epochs * per_pass)
    if run.record.step >= steps:
        run.stay_finished()
        log.notice(f"this run already finished, at step {run.record.step}; raise --steps for more")
        return run

    schedule = Schedule(steps, settings.lr, settings.warmup_ratio)
    plan.announce(run.drafter)
    log.notice(f"schedule: {log.count(steps, 'step')}, {steps / per_pass:.1f} passes over the data")
    run.begin(schedule)
    meter = FlopMeter(FlopCount(target.model, run.drafter.config), plan, ranks)
    # Before anything compiles, because changing the number of cores would cause a recompile.
    with sharing_cores(plan.devices):
        first = next(_own_batches(documents, plan, run))
        plan = self_check(target.model, run.drafter.config, first, plan)
        pipeline = Pipeline(target.model, run.drafter, plan)
        # The pipeline holds what it needs of the target; this frees the rest.
        del target, corpus
        pipeline.warm_up(first)
        pipeline.connect(ranks, sharded=settings.shard_optimizer)
        take_baseline(run, pipeline, held_out)
        Loop(run, pipeline, schedule, held_out, meter).advance(_own_batches(documents, plan, run))
    return run


def _own_batches(documents: TokenCache, plan: Plan, run: Run) -> Iterator[Batch]:
    """Yield this rank's share of the one stream, so the number of ranks changes no step."""
    own = partial(plan.rank_env.takes, per_step=plan.batches_per_step)
    seed, cursor, window = run.settings.seed, run.record.cursor, run.record.packing_window
    return some_batches(documents, documents.lengths(), plan.shape, seed, cursor, own, window)

"""`train --smoke`: a few steps of a shrunken run, which reads no weights and writes no files."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from trainer import fx_patch
from trainer.config.settings import SMOKE_ROWS, Settings
from trainer.data.dataset import Data
from trainer.data.packing import some_batches
from trainer.data.rows import Row
from trainer.data.tokenization import Document, Tally, Tokenizer
from trainer.devices import sharing_cores
from trainer.distributed.collectives import Ranks
from trainer.distributed.sharded_optimizer import ShardedOptimizer
from trainer.distributed.watchdog import Watchdog
from trainer.model import Drafter
from trainer.optimizer import Optimizer, Schedule
from trainer.target.loading import Target, without_recurrent_kernels
from trainer.target.random_model import VOCABULARY, random_model
from trainer.training import miniature, trackers
from trainer.training.pipeline import Pipeline
from trainer.training.rank_checks import require_same_inputs
from trainer.training.self_check import self_check
from trainer.training.splits import Corpus, rows_to_hold_out
from trainer.training.start import Start
from trainer.training.validation import measure
from trainer.utils import log
from trainer.utils.errors import InputError, TrainerError
from trainer.utils.seeds import generator

_STEPS = 3
_STEP_SECONDS = 30.0
_HUNG = "the smoke test hung: a step took over {seconds:g} s\n  the stacks above show where"
_RESPONSE = {"role": "assistant", "content": "These words stand in for the target's response."}


def smoke_test(settings: Settings, data: Data, held_out: Data | None, ranks: Ranks) -> None:
    """Raise if the real run would fail. `data` and `held_out` are their files' first rows."""
    fx_patch.install()
    trackers.require(settings.trackers if ranks.rank == 0 else ())
    if data.count < SMOKE_ROWS:  # Otherwise the real count is unknown.
        rows_to_hold_out(settings, data)
    start = Start.of(settings)
    settings = start.settings
    real, plan = miniature.plans(settings, ranks)
    require_same_inputs(ranks, settings, real, data, held_out)
    device = plan.drafter_devices[0]
    ranks.choose_backend(device, settings.backend if device == real.drafter_devices[0] else None)
    target = Target(settings.target, plan.dtype, settings.thinking)
    if any(rows.unanswered for rows in (data, held_out) if rows):
        target.require_sampling(settings.temperature)
    target.warn_of_slow_paths(plan.target_devices)
    config = start.config(target)

    tokenizer = Corpus.of(target, settings, real.shape.tokens, config).tokenizer()
    documents = _tokenize("data", data, target, tokenizer)
    if not documents:
        raise InputError(
            f"nothing to train on: the first {log.count(data.count, 'row')} were all dropped",
            "give longer responses, or raise --batch-tokens if the prompts fill it",
        )
    held = _tokenize("held-out data", held_out, target, tokenizer) if held_out else []
    # Validation drafts from every anchor of a document, so it gets a short one.
    short = _shrink((held or documents)[0], min(4 * plan.shape.anchors, plan.shape.tokens))
    # In proportion, so that a batch holds as many documents and as much padding as a real one.
    scale = plan.shape.tokens / real.shape.tokens
    documents = [_shrink(one, max(2, int(len(one.ids) * scale))) for one in documents]

    target_config, config = miniature.configs(target.config, config, plan)
    sizes = (
        f"a random {target_config.model_type} target of {config.num_target_layers} layers, "
        f"width {config.hidden_size} and {config.vocab_size} tokens"
    )
    log.notice("\n  ".join([f"smoke test: {sizes}", *miniature.differences(real, plan)]))
    lacks_gpu = plan.target_devices[0].type != real.target_devices[0].type
    with without_recurrent_kernels() if lacks_gpu else nullcontext(), sharing_cores(plan.devices):
        model = random_model(target_config, plan.dtype)
        drafter = plan.distribute(Drafter(config, generator(settings.seed, "weights")))
        plan.announce(drafter)
        lengths = torch.tensor([len(document.ids) for document in documents])
        own = partial(plan.rank_env.takes, per_step=plan.batches_per_step)
        stream = some_batches(documents, lengths, plan.shape, settings.seed, 0, own)
        sharded = settings.shard_optimizer and ranks.has_peers
        optimizer = (
            ShardedOptimizer(drafter, ranks, None, None)
            if sharded
            else Optimizer(drafter, kind=plan.optimizer, dtype=plan.dtype)
        )
        first = next(stream)
        pipeline = Pipeline(model, drafter, self_check(model, config, first, plan))
        pipeline.warm_up(first)
        pipeline.connect(ranks, sharded=settings.shard_optimizer)
        ranks.barrier("warming up")
        with torch.compiler.set_stance("fail_on_recompile"), pipeline.running(stream, _STEPS):
            _take_steps(pipeline, optimizer, settings, short, ranks)
    log.notice("the smoke test passed")


def _tokenize(label: str, data: Data, target: Target, tokenizer: Tokenizer) -> list[Document]:
    def answered(row: Row) -> Row:
        return replace(row, messages=(*row.messages, _RESPONSE)) if row.needs_response else row

    if data.unanswered:
        target.require_generation()
        log.notice(f"{label}: a fixed response stands in for {data.unanswered} of the target's")
    tally = Tally()
    documents = list(tokenizer.documents(map(answered, data), tally))
    tally.announce(label, tokenizer.limit)
    return documents


def _shrink(document: Document, length: int) -> Document:
    """Keep `length` tokens around the first anchor, and fold them into the small vocabulary."""
    supervised = document.supervised
    anchor = int((supervised[:-1] & supervised[1:]).nonzero()[0])
    start = max(0, min(anchor + 1 - length // 2, len(supervised) - length))
    kept = slice(start, start + length)
    return Document(document.ids[kept] % VOCABULARY, supervised[kept])


def _take_steps(
    pipeline: Pipeline,
    optimizer: Optimizer | ShardedOptimizer,
    settings: Settings,
    held_out: Document,
    ranks: Ranks,
) -> None:
    schedule, watchdog = Schedule(_STEPS, settings.lr, settings.warmup_ratio), Watchdog(_HUNG)
    try:
        for step in range(1, _STEPS + 1):
            watchdog.arm(_STEP_SECONDS)
            began, rate = pipeline.clock(), schedule.rate(step)
            sums = pipeline.step()
            loss = sums.loss / sums.weight
            _require_finite(f"the loss of step {step}", loss)
            _require_finite(f"the gradient's norm in step {step}", optimizer.clip())
            optimizer.step(rate)
            speed = sums.tokens / pipeline.clock().since(began).step_s
            record = {"step": step, "loss": loss, "acc": sums.correct / sums.slots, "lr": rate}
            if ranks.rank_env.local_rank == 0:
                log.progress(record | {"tokens_per_s": speed}, _STEPS)
            # As in a real run, a step follows the validation, which runs beside the threads.
            if step == _STEPS - 1:
                measures = measure(pipeline, [[held_out]], pipeline.plan.shape, ranks)
                _require_finite("the held-out loss", measures.held_out_loss)
                log.notice(measures.summary())
    finally:
        watchdog.disarm()


def _require_finite(name: str, value: float) -> None:
    if not math.isfinite(value):
        raise TrainerError(
            f"the smoke test failed: {name} is {value}",
            "look at the latest changes to the model and the loss, and at --lr",
        )

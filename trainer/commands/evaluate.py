"""The `eval` command: decode each prompt with the drafter and without, and compare."""

import time
from dataclasses import dataclass
from statistics import fmean

import torch

from trainer.checkpoint.hf_format import load_drafter
from trainer.config.settings import Settings
from trainer.data.dataset import Data
from trainer.devices import choose_dtype, choose_groups, current
from trainer.target.capacity import require_room
from trainer.target.drafter_config import require_fit
from trainer.target.generation import generate
from trainer.target.loading import Target
from trainer.target.sampling import Sampler
from trainer.target.speculative import Decoded, speculate
from trainer.target.split import place_for_decoding
from trainer.utils import log
from trainer.utils.errors import BadRow, InputError


@dataclass(frozen=True)
class Evaluation:
    acceptance_length: float
    lossless: bool
    speedup: float
    prompts: int
    tokens: int
    tokens_per_s: float
    plain_tokens_per_s: float
    slot_acceptance: list[float]
    """For each of slots 1 and up, the fraction of verifications that accepted its draft."""
    differing: list[str]
    """The rows whose output differs from what the target writes alone."""

    def summary(self) -> str:
        verdict = "yes" if self.lossless else f"no: {len(self.differing)} of {self.prompts} differ"
        return (
            f"acceptance length  {self.acceptance_length:.2f}, "
            f"over {log.count(self.prompts, 'prompt')} and {log.count(self.tokens, 'token')}\n"
            f"accepted by slot   {' '.join(f'{x:.2f}' for x in self.slot_acceptance)}\n"
            f"lossless           {verdict}\n"
            f"speedup            {self.speedup:.2f}, at {self.tokens_per_s:.1f} tokens/s "
            f"against {self.plain_tokens_per_s:.1f}"
        )


@dataclass(frozen=True)
class _Trial:
    where: str
    decoded: Decoded
    seconds: float
    plain: list[int]
    plain_seconds: float


def evaluate(settings: Settings, data: Data) -> Evaluation:
    group = choose_groups(settings.target_devices)[0]
    device = group[0]
    drafter = load_drafter(settings.drafter)
    target = Target(settings.target, choose_dtype(settings.dtype, group), settings.thinking)
    require_fit(drafter.config, target, str(settings.drafter))
    target.require_rollback()
    target.require_sampling(settings.temperature)
    target.warn_of_slow_paths(group)
    require_room(target, [group])
    model, drafter = place_for_decoding(target.model, group), drafter.to(device, target.dtype)

    def trial(where: str, prompt: list[int], limit: int) -> _Trial:
        sampler = Sampler.of(settings, len(trials))
        # Both end by reading tokens back, so a GPU has finished when the clock is read.
        began = time.perf_counter()
        decoded = speculate(model, drafter, prompt, target.stop_ids, limit, sampler)
        middle = time.perf_counter()
        (plain,) = generate(model, [prompt], target.stop_ids, limit, [sampler])
        return _Trial(where, decoded, middle - began, plain, time.perf_counter() - middle)

    trials: list[_Trial] = []
    throttle = log.Throttle()
    with current(device):
        for where, prompt in _prompts(data, target, skip_bad=settings.skip_bad):
            limit = min(settings.max_new_tokens, target.context - len(prompt))
            if not trials:
                trial("warm-up", prompt, min(limit, 4))
            trials.append(trial(where, prompt, limit))
            throttle.notice(f"eval: {len(trials)} of {data.count} prompts")
    result = _summed(trials, drafter.config.block_size)
    if result.differing:
        notice = f"eval: the output for {result.differing[0]} differs from the target's own"
        if target.dtype != torch.float32:
            notice += "; bfloat16 rounding can cause that, so check with --dtype float32"
        log.notice(notice)
    return result


def _prompts(data: Data, target: Target, *, skip_bad: bool) -> list[tuple[str, list[int]]]:
    prompts = []
    for row in data:
        try:
            prompt = target.prompt_ids(row)
        except BadRow as refusal:
            if not skip_bad:
                raise
            log.notice(f"eval: skipped {refusal.cause}")
            continue
        if 0 < len(prompt) < target.context:
            prompts.append((row.where, prompt))
        else:
            log.notice(f"eval: skipped {row.where}, which is empty or fills the target's context")
    return prompts


def _summed(trials: list[_Trial], block_size: int) -> Evaluation:
    per_prompt = [trial.decoded.gains for trial in trials if trial.decoded.gains]
    if not per_prompt:
        raise InputError(
            "nothing was drafted: no prompt got a response of two tokens or more",
            "raise --max-new-tokens, or give other prompts",
        )
    gains = [gain for of_prompt in per_prompt for gain in of_prompt]
    tokens = sum(len(trial.decoded.tokens) for trial in trials)
    rate = tokens / sum(trial.seconds for trial in trials)
    plain_rate = sum(len(t.plain) for t in trials) / sum(t.plain_seconds for t in trials)
    differing = [trial.where for trial in trials if trial.decoded.tokens != trial.plain]
    return Evaluation(
        acceptance_length=fmean(map(fmean, per_prompt)),
        lossless=not differing,
        speedup=rate / plain_rate,
        prompts=len(trials),
        tokens=tokens,
        tokens_per_s=rate,
        plain_tokens_per_s=plain_rate,
        slot_acceptance=[fmean(gain > slot for gain in gains) for slot in range(1, block_size)],
        differing=differing,
    )

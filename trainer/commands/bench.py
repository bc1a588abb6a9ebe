"""The `bench` command: time real training steps on random documents, and write no files."""

import resource
import sys
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import torch

from trainer import fx_patch
from trainer.config.settings import Settings
from trainer.data.packing import batches
from trainer.data.tokenization import Document
from trainer.devices import sharing_cores
from trainer.distributed.collectives import Ranks
from trainer.model import Drafter
from trainer.optimizer import Optimizer
from trainer.target.capacity import require_room
from trainer.target.loading import Target
from trainer.training.flops import FlopCount
from trainer.training.mfu import FlopMeter
from trainer.training.pipeline import Pipeline
from trainer.training.plan import Plan
from trainer.training.self_check import self_check
from trainer.training.start import Start
from trainer.training.timing import Times, advice
from trainer.utils.seeds import generator

# The first steps fill the queues, and allocate what later ones reuse.
_UNTIMED_STEPS = 2
_TIMED_STEPS = 5
_DOCUMENTS = 512
# The lengths of chat data, and the batch that they suit.
_SHORTEST, _LONGEST, _BATCH_TOKENS = 200, 2300, 3072


@dataclass(frozen=True)
class Benchmark(Times):
    """The median times of a step, and rates over all timed steps. Fields are keys of `--json`."""

    tokens_per_s: float
    peak_memory_mib: dict[str, int]
    """For `cpu`, the process's resident memory; for a GPU, what torch allocated on it."""
    advice: str | None
    tflop_per_s: float = 0.0
    """Useful TFLOP per second."""
    mfu: float | None = None
    """`tflop_per_s` as a share of the GPUs' peak, if that is known."""
    fill: float = 1.0
    """The share of the batches' tokens that are not padding."""

    def summary(self) -> str:
        memory = ", ".join(f"{mib} MiB on {name}" for name, mib in self.peak_memory_mib.items())
        share = "" if self.mfu is None else f", {self.mfu:.1%} of the GPUs' bf16 peak"
        rows = {
            "step": f"{self.step_s:.3f} s, {self.tokens_per_s:.0f} tokens per second",
            "useful work": f"{self.tflop_per_s:.4g} TFLOP/s{share}",
            "batches": f"{self.fill:.1%} full",
            "waiting": f"targets {self.target_wait_s + self.data_wait_s:.3f} s, "
            f"drafters {self.drafter_wait_s:.3f} s",
            "exchange": self.exchange_s and f"{self.exchange_s:.3f} s of copies between drafters",
            "peak memory": memory,
            "advice": self.advice,
        }
        return "\n".join(f"{name:13}{text}" for name, text in rows.items() if text)


def bench(settings: Settings) -> Benchmark:
    start = Start.of(settings)
    plan = Plan.of(start.settings)
    target = Target(settings.target, plan.dtype)
    target.warn_of_slow_paths(plan.target_devices)
    config = start.config(target)
    require_room(target, plan.target_groups, max(config.target_layer_ids), warm=bool(start.trained))
    drafter = Drafter(config, generator(settings.seed, "weights"))
    plan.announce(drafter)
    return time_steps(target.model, plan.distribute(drafter), plan)


def random_documents(drafter: Drafter, plan: Plan) -> list[Document]:
    """Make documents of 200 to 2,300 tokens, whose first quarter is an unsupervised prompt.

    The lengths shrink in proportion if the batch or the target's context is under 3,072 tokens.
    """
    config, draws = drafter.config, generator(0, "bench")
    limit = min(plan.shape.tokens, config.max_position_embeddings, _BATCH_TOKENS)
    lengths = torch.randint(_SHORTEST, _LONGEST + 1, (_DOCUMENTS,), generator=draws)
    return [
        Document(torch.randint(config.vocab_size, (n,), generator=draws), torch.arange(n) >= n // 4)
        for n in (lengths * limit // _BATCH_TOKENS).clamp(min=2).tolist()
    ]


def time_steps(model: Any, drafter: Drafter, plan: Plan) -> Benchmark:
    fx_patch.install()
    optimizer = Optimizer(drafter, kind=plan.optimizer, dtype=plan.dtype)
    stream = batches(random_documents(drafter, plan), plan.shape, seed=0, cursor=0)
    meter = FlopMeter(FlopCount(model, drafter.config), plan, Ranks())
    measured: list[tuple[Times, int, int]] = []
    with sharing_cores(plan.devices):
        first = next(stream)
        pipeline = Pipeline(model, drafter, self_check(model, drafter.config, first, plan))
        pipeline.warm_up(first)
        # More batches than are used, so that the targets work to the end as in a long run.
        with pipeline.running(meter.counting(stream), steps=1000):
            for _ in range(_UNTIMED_STEPS + _TIMED_STEPS):
                began = pipeline.clock()
                tokens = pipeline.step().tokens
                optimizer.clip()
                optimizer.step(rate=1e-5)
                measured.append((pipeline.clock().since(began), tokens, meter.take_step()))
    steps, step_tokens, step_flops = map(list, zip(*measured[_UNTIMED_STEPS:], strict=True))
    seconds = sum(step.step_s for step in steps)
    tflop_per_s, mfu = meter.rates(sum(step_flops), seconds)
    typical = {name: median(getattr(step, name) for step in steps) for name in asdict(steps[0])}
    found = None if plan.shares_a_gpu else advice(steps)
    return Benchmark(
        **typical,
        tokens_per_s=sum(step_tokens) / seconds,
        peak_memory_mib=_peak_memory(plan.devices),
        advice=found[1] if found else None,
        tflop_per_s=tflop_per_s,
        mfu=mfu,
        fill=sum(step_tokens) / (len(steps) * plan.batches_per_step * plan.shape.tokens),
    )


def _peak_memory(devices: list[torch.device]) -> dict[str, int]:
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"cpu": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    peaks |= {str(d): torch.cuda.max_memory_allocated(d) for d in devices if d.type == "cuda"}
    return {name: peak // 2**20 for name, peak in peaks.items()}

"""The `bench` command: time real training steps on random tokens, and write no files."""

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
from trainer.model import Drafter
from trainer.optimizer import Optimizer
from trainer.target.drafter_config import drafter_config
from trainer.target.loading import Target
from trainer.training.pipeline import Pipeline
from trainer.training.plan import Plan
from trainer.training.self_check import self_check
from trainer.training.timing import Times, advice
from trainer.utils.seeds import generator

# The first steps fill the queues, and allocate what later ones reuse.
_UNTIMED_STEPS = 2
_TIMED_STEPS = 5


@dataclass(frozen=True)
class Benchmark(Times):
    """The median times of a step, and what follows from them. The fields are keys of `--json`."""

    tokens_per_s: float
    peak_memory_mib: dict[str, int]
    """For `cpu`, the process's resident memory; for a GPU, what torch allocated on it."""
    advice: str | None

    def summary(self) -> str:
        memory = ", ".join(f"{mib} MiB on {name}" for name, mib in self.peak_memory_mib.items())
        return (
            f"step         {self.step_s:.3f} s, {self.tokens_per_s:.0f} tokens per second\n"
            f"waiting      targets {self.target_wait_s + self.data_wait_s:.3f} s, "
            f"drafters {self.drafter_wait_s:.3f} s\n"
            f"peak memory  {memory}" + (f"\nadvice       {self.advice}" if self.advice else "")
        )


def bench(settings: Settings) -> Benchmark:
    plan = Plan.of(settings)
    target = Target(settings.target, plan.dtype)
    target.warn_of_slow_paths(plan.target_devices)
    drafter = Drafter(drafter_config(target, settings), generator(settings.seed, "weights"))
    plan.announce(drafter)
    return time_steps(target.model, plan.distribute(drafter), plan)


def random_documents(drafter: Drafter, plan: Plan) -> list[Document]:
    """Make documents that each fill a batch, which is the worst case for attention."""
    config = drafter.config
    length = min(plan.shape.tokens, config.max_position_embeddings)
    ids = torch.randint(config.vocab_size, (8, length), generator=generator(0, "bench"))
    return [Document(row, torch.ones(length, dtype=torch.bool)) for row in ids]


def time_steps(model: Any, drafter: Drafter, plan: Plan) -> Benchmark:
    fx_patch.install()
    optimizer = Optimizer(drafter)
    stream = batches(random_documents(drafter, plan), plan.shape, seed=0, cursor=0)
    steps: list[Times] = []
    with sharing_cores(plan.devices):
        first = next(stream)
        pipeline = Pipeline(model, drafter, self_check(model, drafter.config, first, plan))
        pipeline.warm_up(first)
        # More batches than are used, so that the targets work to the end as in a long run.
        with pipeline.running(stream, steps=1000):
            for _ in range(_UNTIMED_STEPS + _TIMED_STEPS):
                began = pipeline.clock()
                tokens = pipeline.step().tokens
                optimizer.clip()
                optimizer.step(rate=1e-5)
                steps.append(pipeline.clock().since(began))
    steps = steps[_UNTIMED_STEPS:]
    typical = {name: median(getattr(step, name) for step in steps) for name in asdict(steps[0])}
    found = None if plan.shares_a_gpu else advice(steps)
    return Benchmark(
        **typical,
        tokens_per_s=tokens / typical["step_s"],
        peak_memory_mib=_peak_memory(plan.devices),
        advice=found[1] if found else None,
    )


def _peak_memory(devices: list[torch.device]) -> dict[str, int]:
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"cpu": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
    peaks |= {str(d): torch.cuda.max_memory_allocated(d) for d in devices if d.type == "cuda"}
    return {name: peak // 2**20 for name, peak in peaks.items()}

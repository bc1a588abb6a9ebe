"""One drafter step on the CPU beside SpecForge's: forward, loss, backward and AdamW.

    python -m benchmarks.drafter_step [--shapes NAME ...] [--profile]

Each contender runs in its own process, to measure its peak memory. They take turns step by step,
so that a change in the machine's speed affects all equally. Linux only.
"""

import argparse
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median

import torch

from benchmarks.specforge_peer import peer
from trainer.data.packing import Batch, Shape, pack
from trainer.data.tokenization import Document
from trainer.lm_head import FrozenHead
from trainer.loss import Weighting, accumulate
from trainer.model import Drafter, DrafterConfig
from trainer.utils.seeds import generator


@dataclass(frozen=True)
class Case:
    config: DrafterConfig
    shape: Shape


def _drafter(width: int, mlp: int, heads: int, kv_heads: int, d: int, words: int) -> DrafterConfig:
    """The paper's five layers, five taps and blocks of 16."""
    taps = (1, 7, 13, 19, 25)
    return DrafterConfig(
        width, mlp, 5, heads, kv_heads, d, words, 1e-6, 1e6, 8192, 28, taps, 16, 16
    )


# Attention weighs most in the first, and the head in the second.
CASES = {
    "smollm2": Case(_drafter(576, 1536, 9, 3, 64, 49152), Shape(1024, 256, 16)),
    "qwen3-0.6b": Case(_drafter(1024, 3072, 16, 8, 128, 151936), Shape(512, 64, 16)),
}
# SpecForge's `objective_chunk_blocks`: 0 holds all logits, 128 is its default, 16 is leaner still.
CONTENDERS = {"ours": None, "SpecForge 0": 0, "SpecForge 128": 128, "SpecForge 16": 16}


@cache
def _batch(case: Case) -> Batch:
    """One document that fills the batch, since SpecForge does not pack. All of it is supervised."""
    length = case.shape.tokens
    ids = torch.randint(case.config.vocab_size, (length,), generator=generator(0, "ids"))
    document = Document(ids, torch.ones(length, dtype=torch.bool))
    return pack([document], case.shape, generator(0, "anchors"), cursor=1)


@cache
def _stepper(case: Case, chunk: int | None) -> Callable[[], float]:
    config, batch, draws = case.config, _batch(case), generator(0, "weights")
    drafter = Drafter(config, draws)
    words = 0.02 * torch.randn(config.vocab_size, config.hidden_size, generator=draws)
    frozen_head = FrozenHead(words, words)
    taps = torch.randn(len(batch.ids), drafter.fc.in_features, generator=draws)
    model: torch.nn.Module = drafter
    if chunk is not None:
        anchors = case.shape.anchors
        model = peer(
            drafter,
            frozen_head,
            loss_decay_gamma=7,
            num_anchors=anchors,
            objective_chunk_blocks=chunk,
        )
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    adam = torch.optim.AdamW(weights, lr=1e-6, fused=True)

    def step() -> float:
        if isinstance(model, Drafter):
            sums = accumulate(model, frozen_head, batch, taps, Weighting())
            loss = sums.loss / sums.weight
            torch._foreach_div_([w.grad for w in weights if w.grad is not None], sums.weight)
        else:
            mean = model(batch.ids[None], taps[None], torch.ones(1, len(batch.ids)))[0]
            mean.backward()
            loss = mean.item()
        adam.step()
        adam.zero_grad()
        return loss

    # From here on, the peak is the steps' and not the set-up's.
    Path("/proc/self/clear_refs").write_text("5")
    return step


def take_step(case: Case, chunk: int | None) -> tuple[float, float, int]:
    """Seconds, the loss, and the process's peak resident MiB."""
    step, began = _stepper(case, chunk), time.perf_counter()
    loss, seconds = step(), time.perf_counter() - began
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return seconds, loss, int(peak) // 1024


def needed_flops(case: Case) -> float:
    """The necessary FLOPs: no masked scores, no logits for anchors, and no recomputation."""
    config, batch, block = case.config, _batch(case), case.shape.block_size
    width, slots, context = config.hidden_size, batch.labels.numel(), len(batch.ids)
    queries = config.num_attention_heads * config.head_dim
    pairs = block * int((batch.anchors + block).sum())
    layer = slots * width * (2 * queries + 3 * config.intermediate_size) + 2 * pairs * queries
    layer += (slots + context) * width * 2 * config.num_key_value_heads * config.head_dim
    # The head is frozen and the taps are given, so each has two products where others have three.
    head = (slots - len(batch.anchors)) * width * config.vocab_size
    fc = context * len(config.target_layer_ids) * width**2
    return 2 * (3 * config.num_hidden_layers * layer + 2 * (head + fc))


def matmul_peak() -> float:
    """FLOP/s of the best of many square fp32 products."""
    best = 0.0
    for size in (1024, 2048, 3072):
        left, right, out = torch.randn(3, size, size)
        for _ in range(6):
            began = time.perf_counter()
            torch.mm(left, right, out=out)
            best = max(best, 2 * size**3 / (time.perf_counter() - began))
    return best


def compare(name: str, steps: int, peak: float) -> None:
    case, spawn = CASES[name], multiprocessing.get_context("spawn")
    results: dict[str, list[tuple[float, float, int]]] = {who: [] for who in CONTENDERS}
    with ExitStack() as stack:
        workers = {who: stack.enter_context(ProcessPoolExecutor(1, spawn)) for who in CONTENDERS}
        for _ in range(1 + steps):
            for who, chunk in CONTENDERS.items():
                results[who].append(workers[who].submit(take_step, case, chunk).result())
    seconds = {who: median(s for s, _, _ in taken[1:]) for who, taken in results.items()}
    memory = {who: taken[-1][2] for who, taken in results.items()}
    print(f"\n{name}: {case.shape}")
    print(f"{'':14} {'step s':>7} {'peak MiB':>9} {'of matmul peak':>15} {'first loss':>11}")
    for who, taken in results.items():
        share = needed_flops(case) / seconds[who] / peak
        print(f"{who:14} {seconds[who]:7.2f} {memory[who]:9} {share:15.0%} {taken[0][1]:11.2f}")
    ours_seconds, ours_memory = seconds.pop("ours"), memory.pop("ours")
    print(
        f"ours is {min(seconds.values()) / ours_seconds:.2f} times as fast as its fastest, "
        f"in {ours_memory / min(memory.values()):.2f} of the memory of its smallest",
        flush=True,
    )


def profile(name: str) -> None:
    step = _stepper(CASES[name], None)
    step()
    with torch.profiler.profile() as profiled:
        step()
    print(profiled.key_averages().table(sort_by="self_cpu_time_total", row_limit=15))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one untimed")
    parser.add_argument("--profile", action="store_true", help="profile our step instead")
    arguments = parser.parse_args()
    if arguments.profile:
        for name in arguments.shapes:
            profile(name)
        return
    peak = matmul_peak()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, fp32")
    print(f"matmul peak: {peak / 1e9:.0f} GFLOP/s")
    for name in arguments.shapes:
        compare(name, arguments.steps, peak)


if __name__ == "__main__":
    main()

"""Count what a step of Qwen3-8B's recipes asks of a GPU, on the tuned path and with --fast off.

    python -m benchmarks.cuda_step [--profile] [--longest TOKENS]

It runs on the mock CUDA runtime as an H100, so it needs a CUDA 13 build of torch, and no GPU.
"""

import argparse
import gc
import itertools
import json
import os
import subprocess
import sys
import time
from collections import Counter
from statistics import median
from typing import Any

from tests.mock_cuda.runner import environment

Figures = dict[str, Any]

_SHORTEST, _TIMED_STEPS = 200, 5
_OFF, _TUNED, _GRAPHS = {"fast": "off"}, {"fast": "auto"}, {"cuda_graphs": True}
_DFLASH2 = {"method": "dflash2"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="also list the work by kernel")
    parser.add_argument("--longest", type=int, default=1400, help="the longest document's tokens")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.measure:
        print(json.dumps(_measure(*json.loads(chosen.measure))))
        return
    off, tuned, dflash2 = (
        _on_the_mock("qwen3-8b", flags, chosen.longest) for flags in (_OFF, _TUNED, _DFLASH2)
    )
    heading = ["One GPU", "--fast off", "tuned", "tuned DFlash2"]
    _print_table(heading, [_one_gpu(off), _one_gpu(tuned), _one_gpu(dflash2)])
    if chosen.profile:
        _print_profile("--fast off", off)
        _print_profile("tuned", tuned)
    columns = [
        _eight_gpus(_on_the_mock("qwen3-8b-8gpu", flags, chosen.longest), alone)
        for flags, alone in ((_OFF, off), (_TUNED, tuned), (_GRAPHS, tuned))
    ]
    _print_table(["8 GPUs in threads", "--fast off", "tuned", "--cuda-graphs"], columns)


def _on_the_mock(recipe: str, flags: Figures, longest: int) -> Figures:
    command = [
        sys.executable,
        "-m",
        "benchmarks.cuda_step",
        "--measure",
        json.dumps([recipe, flags, longest]),
    ]
    figures: Figures = json.loads(subprocess.check_output(command, env=environment("h100")))
    return figures


def _measure(name: str, flags: Figures, longest: int) -> Figures:
    """Each `running` gets only the batches of its steps, so the counts hold no work done ahead."""
    # These work only on the mock.
    from benchmarks.cuda_work import RATES, Work
    from tests.mock_cuda import counters, qwen3
    from tests.mock_cuda.job import Job, recipe
    from tests.mock_cuda.memory import peaks
    from tests.mock_cuda.operations import observing
    from trainer.data import packing
    from trainer.training.flops import FlopCount
    from trainer.training.mfu import PEAK_TFLOPS

    # On several cores, handing the GIL over costs more than the work, and varies from run to run.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    job = Job(recipe(name, **flags))
    plan, config = job.plan, job.drafter.config
    job.batches = packing.batches(qwen3.documents(_SHORTEST, longest), plan.shape, 0, 0)
    with peaks(job.gpus) as warm_up:
        job.warm_up()
    counters.take()
    host_seconds = []
    with peaks(job.gpus) as steps, job.running(_TIMED_STEPS):
        for _ in range(_TIMED_STEPS):
            began = time.process_time()
            job.step()
            host_seconds.append(time.process_time() - began)
    counts = counters.take()
    figures = {
        "batches": plan.batches_per_step,
        "threads": [len(plan.target_devices), len(plan.drafter_devices)],
        "spreads_weights": plan.tuning.spread_weights,
        "kernels": counts.kernels.total() / _TIMED_STEPS,
        "copies": counts.copies.total() / _TIMED_STEPS,
        "syncs": {kind: n / _TIMED_STEPS for kind, n in counts.syncs.items()},
        "busiest_bytes": max(map(counts.bytes_through, job.gpus)) / _TIMED_STEPS,
        "host_seconds": median(host_seconds),
        "warm_up_gib": max(warm_up.values()),
        "steps_gib": max(steps.values()),
    }
    if len(job.gpus) > 1:
        return figures

    # A pipeline runs once, and observing would have slowed the steps above.
    del job.pipeline
    gc.collect()
    job.warm_up()
    batches = list(itertools.islice(job.batches, plan.batches_per_step))
    work, job.batches = Work(batches, config), iter(batches)
    with counters.compiles() as compiles, observing(work), job.running(1):
        job.step()
    assert not compiles, "observing must not change the code that runs"
    useful = sum(map(FlopCount(job.model, config), batches))
    return figures | {
        "work": [(*key, amount, amount / RATES[key[1]]) for key, amount in work.amounts.items()],
        "seconds_at_peak": useful / 1e12 / PEAK_TFLOPS["NVIDIA H100 80GB HBM3"],
    }


def _seconds(figures: Figures) -> dict[str, float]:
    """The calculated time of each phase of a step."""
    phases = dict.fromkeys((row[0] for row in figures["work"]), 0.0)
    for phase, *_, seconds in figures["work"]:
        phases[phase] += seconds
    return phases


def _one_gpu(figures: Figures) -> dict[str, str]:
    amounts: Counter[tuple[str, str]] = Counter()
    for phase, kind, _, amount, _ in figures["work"]:
        amounts[phase, kind] += amount
    batches, seconds = figures["batches"], sum(_seconds(figures).values())
    optimizer = amounts.pop(("optimizer", "bytes"))
    moved = sum(amount for (_, kind), amount in amounts.items() if kind == "bytes")
    attention = amounts["target", "dense"] + amounts["target", "flash"]
    return {
        "Kernels a step": f"{figures['kernels']:,.0f}",
        "Syncs a step": _syncs(figures),
        "GB a batch outside GEMMs and attention": f"{moved / batches / 1e9:.1f}",
        "GB a step in the optimizer and its casts": f"{optimizer / 1e9:.1f}",
        "The target's attention, TFLOP a batch": f"{attention / batches / 1e12:.2f}",
        "Calculated seconds a step": f"{seconds:.2f}",
        "Calculated share of an H100's peak": f"{figures['seconds_at_peak'] / seconds:.1%}",
        **_memory(figures),
    }


def _eight_gpus(figures: Figures, alone: Figures) -> dict[str, str]:
    """`alone` has the work of a batch, which is the same on one GPU."""
    (targets, drafters), phases = figures["threads"], _seconds(alone)
    scale, optimizer = figures["batches"] / alone["batches"], phases.pop("optimizer")
    target = phases.pop("target") * scale / targets
    drafter = sum(phases.values()) * scale / drafters
    drafter += optimizer / drafters if figures["spreads_weights"] else optimizer
    return {
        "GB a step through the busiest GPU": f"{figures['busiest_bytes'] / 1e9:.1f}",
        "Launches a step, of kernels and copies": f"{figures['kernels'] + figures['copies']:,.0f}",
        "Syncs a step": _syncs(figures),
        "Host CPU seconds a step": f"{figures['host_seconds']:.2f}",
        "Calculated seconds a step on a target's GPU": f"{target:.2f}",
        "Calculated seconds a step on a drafter's GPU": f"{drafter:.2f}",
        **_memory(figures),
    }


def _syncs(figures: Figures) -> str:
    return ", ".join(f"{count:g} {kind}" for kind, count in figures["syncs"].items())


def _memory(figures: Figures) -> dict[str, str]:
    return {
        "Peak GiB in the warm-up": f"{figures['warm_up_gib']:.1f}",
        "Peak GiB in the steps": f"{figures['steps_gib']:.1f}",
    }


def _print_table(heading: list[str], columns: list[dict[str, str]]) -> None:
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")
    print(flush=True)


def _print_profile(label: str, figures: Figures) -> None:
    batches = figures["batches"]
    for phase, seconds in _seconds(figures).items():
        print(f"{label}, {phase}: {seconds / batches * 1e3:.1f} ms a batch")
        rows = sorted((row for row in figures["work"] if row[0] == phase), key=lambda row: -row[-1])
        for _, kind, name, amount, seconds in rows:
            size = (
                f"{amount / batches / 1e9:7.2f} GB"
                if kind == "bytes"
                else f"{amount / batches / 1e12:7.2f} TFLOP"
            )
            if seconds / batches > 5e-5:
                print(f"  {seconds / batches * 1e3:5.1f} ms {size:13} {name[:100]}")
    print(flush=True)


if __name__ == "__main__":
    main()

"""Recipes for one drafter, trained for equal time, beside the recipe of release 0.2.0.

    python -m benchmarks.recipes responses.jsonl out/recipes

docs/trainer/results.md says how to write the data. Release 0.2.0's recipe takes `--steps`, and
each other one as many as fit in the same CPU time. The best one then gets two thirds of that time.
Each run has one core. A rerun keeps the runs that have finished. Linux only.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

_RELEASED = {
    "target": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "drafter-layers": 2,
    "target-layer-ids": "1,10,19",
    "block-size": 4,
    "batch-tokens": 320,
    "anchors": 112,
    "batches-per-step": 2,
    "lr": 1e-3,
    "target-devices": "cpu",
}
_BASELINE = "0.2.0"
_RECIPES = {
    _BASELINE: [],
    "D-PACE": ["--loss-weights=dpace"],
    "Muon": ["--optimizer=muon"],
    "DFlash2": ["--method=dflash2"],
    "Muon+D-PACE": ["--optimizer=muon", "--loss-weights=dpace"],
}
_SEEDS = (0, 1)
_HELD_OUT_ROWS = 64
# A step's time is taken between these steps of a short run.
_TIMED = (8, 32)


@dataclass(frozen=True)
class Result:
    steps: int
    seconds: float
    """CPU time from the first step to the last, without loading, validating and saving."""
    acceptance_length: float


@dataclass(frozen=True)
class Trials:
    data: Path
    output: Path
    dtype: str

    def run(self, recipe: str, steps: int, seed: int) -> Result:
        folder = self.output / f"{recipe}-{steps}-steps-seed-{seed}"
        if not (saved := folder.with_name(f"{folder.name}.json")).exists():
            times = self._train(folder, recipe, steps, seed, _HELD_OUT_ROWS)
            last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
            result = Result(steps, times[-1] - times[0], last["acceptance_length"])
            saved.write_text(json.dumps(asdict(result)))
        print(saved.stem, saved.read_text(), file=sys.stderr, flush=True)
        return Result(**json.loads(saved.read_text()))

    def step_seconds(self, recipe: str) -> float:
        folder, (first, last) = self.output / f"{recipe}-timing", _TIMED
        if not (saved := folder.with_name(f"{folder.name}.json")).exists():
            # The target works a few batches ahead, so the last steps are cheaper.
            times = self._train(folder, recipe, last + first, 0, 0)
            saved.write_text(json.dumps((times[last] - times[first]) / (last - first)))
        return float(saved.read_text())

    def _train(self, folder: Path, recipe: str, steps: int, seed: int, held: int) -> list[float]:
        """Return the CPU seconds that the trainer had used at each step."""
        if (folder / "benchmark").exists():  # This script left it half done.
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        (folder / "benchmark").touch()
        settings = _RELEASED | {"data": self.data, "output": folder, "dtype": self.dtype}
        settings |= {"steps": steps, "seed": seed, "held-out-rows": held}
        settings |= {"held-out-every": steps, "checkpoint-every": steps}
        flags = [f"--{name}={value}" for name, value in settings.items()]
        with subprocess.Popen(
            [sys.executable, "-m", "trainer", "train", *flags, *_RECIPES[recipe]],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            text=True,
        ) as trainer:
            times = [_cpu_seconds(trainer.pid) for _ in trainer.stdout or ()]
        if trainer.returncode or len(times) != steps:
            sys.exit(f"error: {folder.name} exited {trainer.returncode} after {len(times)} steps")
        return times


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _row(name: str, results: list[Result]) -> str:
    seconds = " and ".join(f"{result.seconds:.0f}" for result in results)
    lengths = " and ".join(f"{result.acceptance_length:.3f}" for result in results)
    return f"| {name} | {results[0].steps} | {seconds} | {lengths} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="The target's responses, from prepare.")
    parser.add_argument("output", type=Path, help="A folder for the runs.")
    parser.add_argument("--dtype", default="float32", help="bfloat16 is faster on recent CPUs.")
    parser.add_argument("--steps", type=int, default=750, help="Of the released recipe.")
    parser.add_argument("--jobs", type=int, default=1, help="Runs at a time.")
    parser.add_argument("--best", choices=_RECIPES, help="Skip the search for the best recipe.")
    arguments = parser.parse_args()
    trials = Trials(arguments.data, arguments.output, arguments.dtype)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        timed = [_BASELINE, arguments.best] if arguments.best else list(_RECIPES)
        costs = dict(zip(timed, pool.map(trials.step_seconds, timed), strict=True))

        def for_time(recipe: str, share: float) -> list[Result]:
            steps = round(share * arguments.steps * costs[_BASELINE] / costs[recipe])
            return list(pool.map(partial(trials.run, recipe, steps), _SEEDS))

        rows = {name: for_time(name, 1) for name in ([_BASELINE] if arguments.best else _RECIPES)}
        means = {name: fmean(run.acceptance_length for run in rows[name]) for name in rows}
        best = arguments.best or max(means, key=means.__getitem__)
        rows[f"{best}, in two thirds of the time"] = for_time(best, 2 / 3)
    print(
        "| recipe | steps | CPU seconds | held-out acceptance length |\n| --- | --- | --- | --- |"
    )
    print("\n".join(_row(name, results) for name, results in rows.items()))


if __name__ == "__main__":
    main()

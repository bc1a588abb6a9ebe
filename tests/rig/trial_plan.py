"""Draw trials from a seed, and run them in several rigs at once: `scripts/faults` is this.

A trial depends on nothing but the seed, its number and --only, so it can be run again alone.
"""

import argparse
import math
import random
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.rig.lab import Lab
from tests.rig.proxmox import missing_for_rig
from tests.rig.systemd import missing_for_systemd
from tests.rig.trials import FAULTS, HOST_FAULTS, PUSH, Trials

# A trial that restarts the container, as each of `resume` does, costs several times more.
_COMMANDS = {"deploy": 22, "launch": 28, "stop": 10, "rollback": 14, "pull": 14, "resume": 12}
_COMMANDS |= {"smoke": 8, "push": 14, "sweep": 14, "rm": 12}  # `smoke` is a launch that has one
_FAULTS = dict.fromkeys(FAULTS, 25) | {"reboot": 8, "cut the power": 8, "freeze": 9}
_KINDS = {
    False: ("container-openssh", "container-fabric"),
    True: ("container-systemd", "container-systemd-fabric"),
}
_RIGS = 8  # a trial spends most of its time waiting
_GOLDEN = (math.sqrt(5) - 1) / 2  # steps of this size spread any number of points evenly


class Trial(NamedTuple):
    number: int
    kind: str
    command: str
    fault: str
    position: float  # of its stage, from 0 to 1


def draw(count, seed, only):
    dice = random.Random(seed)
    commands = {name: weight for name, weight in _COMMANDS.items() if not only or name in only}
    positions = {command: dice.random() for command in _COMMANDS}
    for number in range(1, count + 1):
        [command], [fault] = (dice.choices([*of], of.values()) for of in (commands, _FAULTS))
        kind = dice.choice(_KINDS[command == "resume" or fault in HOST_FAULTS])
        positions[command] = (positions[command] + _GOLDEN) % 1
        yield Trial(number, kind, command, fault, positions[command])


@contextmanager
def _rig(kind):
    folder = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))
    try:
        with closing(Lab(kind, folder)) as lab, closing(Trials(lab)) as trials:
            trials.stages("deploy")  # from the second deploy on, each prunes
            yield trials
    finally:
        shutil.rmtree(folder)


def _run_share(share, seed, only):
    """Returns the stage of each trial that passed. A trial that fails costs its rig."""
    passed, counts, left = {}, {}, list(share)
    while left:
        with _rig(left[0].kind) as trials:
            while left:
                trial, stage = left.pop(0), None
                name = f"seed {seed}, trial {trial.number}: {trial.command}, {trial.fault}"
                try:
                    if trial.command not in counts:
                        counts[trial.command] = len(trials.stages(trial.command))
                    first = PUSH if trial.command == "deploy" else 1
                    stage = first + int(trial.position * (counts[trial.command] + 1 - first))
                    began = time.monotonic()
                    while not trials.run(trial.command, stage, trial.fault):
                        stage = min(stage - 1, len(trials.passed))
                        assert stage >= first, "the fault never struck"
                except Exception:  # noqa: BLE001
                    again = f"scripts/faults {trial.number} {seed} {trial.number}"
                    again += "".join(f" --only {command}" for command in only)
                    text = f"FAILED {name} at stage {stage} in {trial.kind}; run it again: {again}"
                    print(f"{text}\n{traceback.format_exc()}", flush=True)
                    break
                passed[trial] = stage
                seconds = time.monotonic() - began
                print(f"{name} at stage {stage} in {trial.kind}: {seconds:.1f} s", flush=True)
    return passed


def _shares(trials):
    """One for each rig. The kinds with systemd have fewer trials, but slower ones."""
    for kind in sorted({trial.kind for trial in trials}):
        same = [trial for trial in trials if trial.kind == kind]
        rigs = min(_RIGS // 4, math.ceil(len(same) / 20))
        yield from (same[start::rigs] for start in range(rigs))


def main(count, seed, first, only):
    if lacking := missing_for_rig() or missing_for_systemd():
        sys.exit(f"error: {lacking}")
    trials = list(draw(count, seed, only))[first - 1 :]
    if not trials:
        sys.exit("error: no trial is left to run: FIRST is above TRIALS")
    with ProcessPoolExecutor(_RIGS) as pool:
        shares = [pool.submit(_run_share, share, seed, only) for share in _shares(trials)]
        passed = {trial: stage for share in shares for trial, stage in share.result().items()}
    if failed := [trial.number for trial in trials if trial not in passed]:
        sys.exit(f"error: with seed {seed}, these trials failed: {failed}")
    stages = {(trial.command, stage) for trial, stage in passed.items()}
    print(f"{len(passed)} trials with seed {seed} struck {len(stages)} stages, and lost nothing")
    for field in ("command", "fault"):
        print(dict(Counter(getattr(trial, field) for trial in passed).most_common()))


def _arguments():
    parser = argparse.ArgumentParser("scripts/faults")
    parser.add_argument("count", metavar="TRIALS", type=int, nargs="?", default=200)
    parser.add_argument("seed", metavar="SEED", type=int, nargs="?", default=0)
    parser.add_argument("first", metavar="FIRST", type=int, nargs="?", default=1)
    parser.add_argument("--only", action="append", default=[], choices=_COMMANDS, help="repeatable")
    return vars(parser.parse_args())


if __name__ == "__main__":
    main(**_arguments())

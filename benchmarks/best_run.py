"""What `wait`, `runs --sort` and `plot` cost with 1,000 trials: `python -m benchmarks.best_run`.

It needs root. docs/comparing.md has the method and the results.
"""

import importlib
import os
import time
from functools import partial

from benchmarks.distant_rig import DistantRig, distant_rig, in_turn

TRIALS = 1000
ROUNDS = 3
IDLE_SECONDS = 10

_JOB = """
for step in range(1, 1001):
    print(f"step {step}/1000 loss {2 + 50 / (step + 9):.4f} lr 3e-4")
    if step % 100 == 0:
        print(f"step {step} eval_loss {2.1 + 50 / (step + 9):.4f}")
"""
_GREP = "grep eval_loss /workspace/train_old-*.log | sort -gk4 | head -20"
_AGENTS = "cat $(grep -l 'sys.stdi[n]' /proc/[0-9]*/cmdline | sed s/cmdline/stat/)"


def comparing(rig: DistantRig) -> None:
    lab = rig.lab
    rig.ours("launch", "--deploy", "--tag", "first", "--", "train.py")
    rig.ours("wait")
    add_old_runs = importlib.import_module("tests.rig.old_runs").add_old_runs
    add_old_runs(lab.file(".dflashctl"), TRIALS, lambda n: f"old-{n:03}")
    for number in range(TRIALS):
        lab.put(f"train_old-{number:03}.log", lab.log("first"))
    rig.ours("status")  # this indexes them
    commands = (
        "runs --tag old-* --sort eval_loss",
        "wait old-*",
        "plot old-[01]* --metric eval_loss",
        "plot old-* -o loss.png",
    )
    contenders = {line: partial(rig.ours, *line.split()) for line in commands}
    peer = partial(rig.typed, f"ssh pve \"pct exec 200 -- sh -c '{_GREP}'\"")
    for name, seconds in in_turn(ROUNDS, **contenders, grep=peer).items():
        print(f"{name}: {seconds:.2f} s", flush=True)


def waiting(rig: DistantRig) -> None:
    def cpu_seconds() -> float:
        rows = [line.split() for line in rig.lab.sh(_AGENTS).splitlines()]
        return sum(int(row[13]) + int(row[14]) for row in rows) / os.sysconf("SC_CLK_TCK")

    values = ",".join(map(str, range(TRIALS)))
    rig.ours("sweep", "--tag", "new", "--param", f"n={values}", "--", "job.py", "say:{n}", "hold")
    command = rig.lab.start("wait", "new")
    time.sleep(IDLE_SECONDS)
    before = cpu_seconds()
    time.sleep(IDLE_SECONDS)
    share = (cpu_seconds() - before) / IDLE_SECONDS
    print(f"wait, with {TRIALS:,} trials queued: {share:.1%} of a core on the host")
    rig.ours("stop", "--all", "--now")
    print(f"  after stop --all: {command.finish(code=1).out.splitlines()[-1]}")


def main() -> None:
    with distant_rig() as rig:
        rig.lab.write("train.py", _JOB)
        rig.lab.configure(command="python3", transfer="stream")
        comparing(rig)
        waiting(rig)


if __name__ == "__main__":
    main()

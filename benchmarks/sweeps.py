"""What the queue costs: `python -m benchmarks.sweeps`.

It needs root. docs/speed.md has the method and the results.
"""

import itertools
import re
from statistics import median

from benchmarks.distant_rig import DistantRig, distant_rig, in_turn

ROUNDS = 5
HANDOVERS = 20

# It prints the time as it starts and as it ends, by the one clock that all share here.
_JOB = """
import os, sys, time
print(time.time(), flush=True)
time.sleep(float(sys.argv[1]))
print(time.time(), flush=True)
os._exit(0)
"""
_names = (f"t{number}" for number in itertools.count())


def sweep(rig: DistantRig, trials: int, seconds: float, tag: str = "") -> float:
    flags = ["--param", "n=" + ",".join(map(str, range(trials))), "--need-gpus", "1"]
    return rig.ours("sweep", "--tag", tag or next(_names), *flags, "--", str(seconds), "{n}")


def launch(rig: DistantRig) -> float:
    return rig.ours("launch", "--tag", next(_names), "--need-gpus", "1", "--", "600")


def queueing(rig: DistantRig) -> None:
    def then_stop(seconds: float) -> float:
        rig.ours("stop", "--all", "--now")
        return seconds

    def behind_a_run() -> float:
        launch(rig)
        return then_stop(launch(rig))

    times = in_turn(
        ROUNDS,
        started=lambda: then_stop(launch(rig)),
        queued=behind_a_run,
        sweep=lambda: then_stop(sweep(rig, 100, 600)),
    )
    print(f"sweep of 100 trials: {times['sweep']:.2f} s")
    for name in ("started", "queued"):
        ratio = times["sweep"] / times[name]
        print(
            f"  one launch that is {name}: {times[name]:.2f} s; the sweep takes {ratio:.2f} times"
        )


def handover(rig: DistantRig) -> None:
    def show(name: str, printed: str) -> None:
        times = sorted(map(float, printed.split()))[1:-1]
        gaps = [start - end for end, start in zip(times[::2], times[1::2], strict=True)]
        print(f"  {name}: median {median(gaps):.2f} s, longest {max(gaps):.2f} s")

    print("from one job's end to the next one's first line")
    sweep(rig, HANDOVERS + 1, 0.5, "gap")
    rig.ours("wait", "gap-*")
    show("dflashctl", "".join(rig.lab.log(f"gap-{n}") for n in range(HANDOVERS + 1)))
    loop = f"for n in $(seq 0 {HANDOVERS}); do python3 /workspace/runs/gap-0/timed.py 0.1; done"
    show("a shell loop", rig.lab.sh(loop))


def waiting(rig: DistantRig) -> None:
    def megabytes() -> float:
        panes = rig.lab.sh("tmux list-panes -a -F '#{pane_pid} #S'")
        [pid] = re.findall(r"(\d+) \S+-queued-", panes)
        return int(rig.lab.sh(f"grep VmHWM /proc/{pid}/status").split()[1]) * 1024 / 1e6

    launch(rig)
    launch(rig)
    print(f"one waiting launch: peak RSS {megabytes():.0f} MB")
    rig.ours("stop", "--queued")
    for trials in (500, 2000):
        seconds = sweep(rig, trials, 600)
        print(f"{trials} waiting trials: peak RSS {megabytes():.0f} MB, queued in {seconds:.2f} s")
        for command in (["status"], ["runs"], ["stop", "--queued"]):
            print(f"  {' '.join(command)}: {rig.ours(*command):.2f} s", flush=True)
    rig.ours("stop", "--all", "--now")


def main() -> None:
    with distant_rig() as rig:
        rig.lab.write("timed.py", _JOB)
        rig.lab.configure(command="python3 timed.py", transfer="stream")
        rig.lab.set_gpus(gpus=[{"index": 0, "memory.used": 0}])
        rig.ours("deploy")
        for part in (queueing, handover, waiting):
            part(rig)


if __name__ == "__main__":
    main()

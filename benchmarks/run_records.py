"""Commands at 10 and at 10,000 run records: `python -m benchmarks.run_records [ROUNDS]`.

The host is this machine, so no network hides the cost. The peer is the last release, from the git
history. docs/speed.md has the method and the results.
"""

import ctypes
import importlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

FEW, MANY = 10, 10_000
ROUNDS = 5
PEER = "82fd7e9"  # 0.2.0
TARGET = 1.5

_PR_SET_CHILD_SUBREAPER = 36
_ROOT = Path(__file__).parents[1]
# A round runs these in order. {n} is the round's number.
_COMMANDS = {
    "launch": "launch --tag live",
    "status": "status",
    "watch": "watch --once",
    "top": "top --once",
    "stop": "stop",
    "launch, new tag": "launch --tag new{n} -- exit:0",
    "launch --from": "launch --from 1",
    "status, unknown tag": "status --tag unknown",
    "runs": "runs --limit 5",
    "deploy": "deploy",
    "releases": "releases --limit 5",
    "diff": "diff first",
    "rollback": "rollback",
}
_OF_THE_PEER = ("launch", "status", "stop")


@contextmanager
def workspace(source: Path, records: int, tags: int) -> Iterator[Any]:
    """A project whose workspace has so many runs. Each tag has a release of its own."""
    folder = Path(tempfile.mkdtemp(prefix="lab", dir="/tmp"))
    lab = importlib.import_module("tests.rig.lab").Lab("local", folder)
    start = f"import sys; sys.path.insert(0, {str(source)!r}); import dflashctl.__main__"
    lab.cli = [sys.executable, "-c", start]
    try:
        lab.launch("steps:3", "exit:0", tag="first")
        lab.wait_for_state("succeeded", tag="first")
        importlib.import_module("tests.rig.old_runs").add_old_runs(
            lab.file(".dflashctl"),
            records - 1,
            lambda n: f"old{n % tags}",
            lambda n: f"{n % tags:012x}",
        )
        yield lab
    finally:
        lab.close()
        shutil.rmtree(folder)


class Stat(NamedTuple):
    started: int
    pid: int
    parent: int
    name: str


def all_stats() -> Iterator[Stat]:
    """Yield every process, zombies too."""
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            name, _, rest = path.read_text().partition("(")[2].rpartition(") ")
            fields = rest.split()
            yield Stat(int(fields[19]), int(path.parent.name), int(fields[1]), name)


def cost(lab: Any, command: str) -> tuple[float, float]:
    """Return the seconds that a whole command takes, and the CPU seconds of its CLI and agent."""
    ticks = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    result = lab.pipe(*command.split())
    seconds = time.perf_counter() - began
    # The CLI does not wait for its agent, which becomes a child of this process. So do tmux and
    # the supervisors, but the agent is the first Python among them that the command started.
    orphans = [
        process
        for process in all_stats()
        if process.parent == os.getpid()
        and process.name.startswith("python")
        and process.started >= ticks
    ]
    if orphans:
        os.waitpid(min(orphans).pid, 0)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if result.returncode != (2 if "unknown" in command else 0):
        sys.exit(f"{command} failed:\n{result.stderr.decode()}")
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else ROUNDS
    with ExitStack() as stack:
        peer = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run(["git", "archive", "-o", peer / "src.tar", PEER], cwd=_ROOT, check=True)
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
        subprocess.run([*install, peer / "site", peer / "src.tar"], check=True)
        cases = {
            ("ours", f"{FEW} runs"): (_ROOT, FEW, 1),
            ("ours", f"{MANY:,} runs of one tag"): (_ROOT, MANY, 1),
            ("ours", f"{MANY:,} tags and releases"): (_ROOT, MANY, MANY),
            ("0.2.0", f"{FEW} runs"): (peer / "site", FEW, 1),
            ("0.2.0", f"{MANY:,} runs of one tag"): (peer / "site", MANY, 1),
        }
        labs = {case: stack.enter_context(workspace(*how)) for case, how in cases.items()}
        os.sync()  # or else the first records to be saved would wait for all those copies
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        costs: dict[tuple[str, str, str], list[tuple[float, float]]] = defaultdict(list)
        for (version, size), lab in labs.items():
            if version == "ours":
                print(f"indexing {size}, once: {cost(lab, 'status')[0]:.2f} s", flush=True)
        for number in range(rounds + 1):  # the first round only warms the caches
            for name, command in _COMMANDS.items():
                for (version, size), lab in labs.items():
                    if name == "deploy":
                        lab.write("version", str(number))
                    if version == "ours" or name in _OF_THE_PEER:
                        costs[name, version, size].append(cost(lab, command.format(n=number)))
    medians = {
        case: [median(row) for row in zip(*all_[1:], strict=True)] for case, all_ in costs.items()
    }
    for (name, version, size), (seconds, cpu) in medians.items():
        few_seconds, few_cpu = medians[name, version, f"{FEW} runs"]
        print(
            f"{name:20} {version:6} {size:25} {seconds:5.2f} s ({seconds / few_seconds:5.2f}x)"
            f"  CPU {cpu:5.2f} s ({cpu / few_cpu:5.2f}x)"
        )
    print(f"The target for launch and stop is at most {TARGET}x.")


if __name__ == "__main__":
    main()

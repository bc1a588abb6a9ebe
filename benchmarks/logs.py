"""What judging a log costs, beside grep and tail: `python -m benchmarks.logs [PART...]`.

The parts are `scale`, `diagnose`, `floods`, `masking` and `latency`. It needs tmux and 2 GB of free
disk. As root, `latency` runs in the test rig's container; for anyone else, on this machine.
"""

import base64
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from benchmarks.log_samples import FLOODS, write_log
from dflashctl.agent.common.text import redact
from dflashctl.agent.logs.failures import IN_THE_LOG
from dflashctl.agent.logs.file_analyzer import FileAnalyzer
from dflashctl.agent.logs.reader import LogReader
from dflashctl.agent.logs.search import Search
from dflashctl.agent.logs.signatures import regex_of
from dflashctl.agent.system.processes import Process

MB = 1_000_000
CLI = [sys.executable, "-m", "dflashctl"]
REPEATS = 7
IDLE_SECONDS = 30


def seconds(argv: Sequence[str | Path], folder: Path, codes: Sequence[int] = (0,)) -> float:
    env = {**os.environ, "TMUX_TMPDIR": str(folder), "LC_ALL": "C", "PYTHONUTF8": "1"}
    began = time.perf_counter()
    # A pipe: grep stops at its first match when its output is /dev/null.
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True)
    if done.returncode not in codes:
        sys.exit(f"{argv} exited with {done.returncode}: {done.stderr.decode()}")
    return time.perf_counter() - began


def wait(condition: Callable[[], object], poll: float = 0.2) -> None:
    deadline = time.monotonic() + 600
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("gave up waiting")
        time.sleep(poll)


def start_run(folder: Path, tag: str, size: int) -> Process:
    """A job that writes its log and then sleeps. Returns its supervisor, once that has read it."""
    write_log(folder / "source", "ordinary", size)
    script = f"cat {folder}/source; seq -f 'needle %g' 20; echo lone; exec sleep 3600"
    flags = ["--deploy", "--keep-cache", "--tag", tag, "--session", tag]
    seconds([*CLI, "launch", *flags, "--", "bash", "-c", script], folder)
    record = max((folder / "ws/.dflashctl/records").iterdir())
    snapshot = record / "health.json"
    wait(lambda: snapshot.exists() and json.loads(snapshot.read_text())["offset"] > size + 190)
    supervisor = Process.find(json.loads((record / "run.json").read_text())["supervisor"]["pid"])
    assert supervisor
    return supervisor


def scale(folder: Path) -> None:
    (folder / "hosts.yaml").write_text("files: hosts.yaml\nworkspace: ws\nhosts: {here: {}}\n")
    # Each gets `--tag NAME`, which makes NAME the shell's $1.
    watch, grep = [*CLI, "watch", "--once"], ["sh", "-c", 'grep needle "ws/train_$1.log" | tail']
    commands = {
        "status": [*CLI, "status"],
        "watch --once": watch,
        "watch --once --grep, 20 matches at the end": [*watch, "--grep", "needle"],
        "watch --once --grep, 1 match, -n 1": [*watch, "--grep", "lone$", "-n", "1"],
        "watch --once --grep, 1 match, -n 15": [*watch, "--grep", "lone"],
        "plot": [*CLI, "plot"],
        "peer: grep | tail": grep,
    }
    sizes = {"small": MB, "large": 1000 * MB}
    print(f"\n{'a supervised run':46}{'1 MB':>9}{'1 GB':>9}{'ratio':>7}")
    try:
        supervisors = [start_run(folder, tag, size) for tag, size in sizes.items()]
        for name, argv in commands.items():
            rounds = [[seconds([*argv, "--tag", tag], folder) for tag in sizes]]
            while len(rounds) < REPEATS and sum(map(sum, rounds)) < 15:
                rounds.append([seconds([*argv, "--tag", tag], folder) for tag in sizes])
            row(f"{name} (s)", *map(median, zip(*rounds, strict=True)))
        row("supervisor, peak memory (MB)", *map(peak_megabytes, supervisors))
        before = [cpu_seconds(supervisor) for supervisor in supervisors]
        time.sleep(IDLE_SECONDS)
        used = (cpu_seconds(one) - then for one, then in zip(supervisors, before, strict=True))
        row("idle supervisor (% of a core)", *(100 * cpu / IDLE_SECONDS for cpu in used))
    finally:
        for tag in sizes:
            seconds([*CLI, "stop", "--now", "--tag", tag], folder, (0, 2))


def row(name: str, small: float, large: float) -> None:
    print(f"{name:46}{small:9.3f}{large:9.3f}{large / small:7.2f}", flush=True)


def peak_megabytes(process: Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / MB


def cpu_seconds(process: Process) -> float:
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9


def diagnose(folder: Path) -> None:
    signatures = [regex_of(text) for failure in IN_THE_LOG for text in failure.signatures]
    patterns = [*signatures, r"Traceback \(most recent call last\)", "Exception in thread"]
    (folder / "patterns").write_text("\n".join(patterns) + "\n")
    grep = ["grep", "-E", "-c", "-f", "patterns", "log"]
    print(
        f"\n{'diagnose FILE':20}{'seconds':>9}{'MB/s':>7}{'grep -E':>9}{'ratio':>7}{'grep -Ei':>10}"
    )
    cases = [("ordinary", 10), ("ordinary", 100), ("ordinary", 1000), ("bars", 100), ("prose", 100)]
    for kind, size in cases:
        write_log(folder / "log", kind, size * MB)
        ours, peer, folded = (
            min(seconds(argv, folder, codes) for _ in range(1 if size > 100 else 2))
            for argv, codes in (
                ([*CLI, "diagnose", "log"], [0]),
                (grep, [1]),
                ([*grep, "-i"], [1]),
            )
        )
        figures = f"{ours:9.2f}{size / ours:7.0f}{peer:9.2f}{ours / peer:7.1f}{folded:10.2f}"
        print(f"{f'{kind}, {size} MB':20}{figures}", flush=True)


def floods(folder: Path) -> None:
    """CPU seconds for each MB of caught errors. The peer tries one pattern on each line."""
    log, size = folder / "log", 21

    def judge() -> None:
        FileAnalyzer(lambda: log).catch_up(final=True)

    def search() -> None:
        Search(lambda: log, ["no such text"]).history(15, final=True)

    def show() -> None:
        sum(map(len, Search(lambda: log).follow(final=True)))

    def peer() -> None:
        pattern = re.compile("Traceback|Error|Exception|Killed|nan", re.IGNORECASE)
        with log.open(encoding="utf-8") as lines:
            sum(1 for line in lines if pattern.search(line))

    print(
        f"\n{'CPU seconds a MB':24}{'verdict':>9}{'--grep':>9}{'watch':>9}{'peer':>9}{'ratio':>7}"
    )
    for kind in ("ordinary", *FLOODS):
        write_log(log, kind, size * MB)
        costs = [cpu_seconds_of(work) / size for work in (judge, search, show, peer)]
        figures = "".join(f"{cost:9.3f}" for cost in costs)
        print(f"{kind:24}{figures}{costs[0] / costs[-1]:7.1f}", flush=True)


def masking(folder: Path) -> None:
    """CPU milliseconds for each MB, to judge a log and to mask all of it. The peer is replace."""
    log, size = folder / "log", 21
    write_log(log, "ordinary", size * MB)
    pieces = list(LogReader(lambda: log).read())
    key = base64.encodebytes(os.urandom(1500)).decode()
    cases = {
        "none": [],
        "3 tokens": [f"hf_{os.urandom(17).hex()}" for _ in range(3)],
        "a key, 2 passwords": [key, "x7$K!p9@", "é☃é☃é☃é"],
    }

    def costs(secrets: list[str]) -> list[float]:
        lines = [line for secret in secrets for line in secret.splitlines()]
        works: list[Callable[[], object]] = [
            lambda: FileAnalyzer(lambda: log, secrets=secrets).catch_up(final=True),
            lambda: [redact(piece, secrets) for piece in pieces],
            lambda: [piece.replace(line, "***") is piece for piece in pieces for line in lines],
        ]
        return [1000 * min(cpu_seconds_of(work) for _ in range(REPEATS)) / size for work in works]

    print(f"\n{'CPU ms a MB':24}{'verdict':>9}{'mask all':>9}{'peer':>9}")
    for name, secrets in cases.items():
        print(f"{name:24}{''.join(f'{cost:9.1f}' for cost in costs(secrets))}", flush=True)


def cpu_seconds_of(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def latency(folder: Path) -> None:
    """From the first traceback in the log to the exit of `watch --until step=`."""
    rig = importlib.import_module("tests.rig.lab")
    kind = "container-openssh" if os.geteuid() == 0 else "local"
    folder.chmod(0o755)
    lab, delays = rig.Lab(kind, folder), []
    try:
        shutil.copy(Path(__file__).parents[1] / "tests/rig/dying_threads.py", lab.project)
        lab.configure(command="python dying_threads.py", python=sys.executable)
        for _ in range(5):
            lab.launch(flags=["--fresh", "--now"])
            watch = lab.start("watch", "--until", "step=")
            wait(lambda watch=watch: "ready" in watch.out)  # type: ignore[misc]
            lab.release_job()
            wait(lambda: "Traceback" in lab.log(), poll=0.002)
            began = time.perf_counter()
            watch.finish(code=1)
            delays.append(time.perf_counter() - began)
    finally:
        lab.close()
    print(f"\nfirst traceback to exit 1, {kind}: median {median(delays):.2f} s, ", end="")
    print(f"longest {max(delays):.2f} s")


def main() -> None:
    parts = {part.__name__: part for part in (scale, diagnose, floods, masking, latency)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"there is no part {min(unknown)!r}: pick from {', '.join(parts)}")
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory(prefix="logs", dir="/tmp") as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()

"""Checks that end in each way that the runner of scripts/gpu-check must survive. No torch."""

import os
import signal
import subprocess
import threading

from benchmarks.gpu_check.check import CheckFailed, Skipped


def passes(setup):
    print("warning: a part fell back")
    yield "all is well"


def fails(setup):
    yield "so far so good"
    raise CheckFailed("off by 1")


def raises(setup):
    yield str(1 / 0)


def skips(setup):
    raise Skipped("it needs two GPUs")


def crashes(setup):
    yield "about to crash"
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(setup):
    child = subprocess.Popen(["sleep", "600"])
    yield "about to hang"
    (setup.folder / "pid").write_text(str(child.pid))
    (setup.folder / "pid").rename(setup.folder / "hanging")
    threading.Event().wait()


def reads_the_report(setup):
    lines = (setup.folder / "report.txt").read_text().splitlines()
    yield "had no result: " + ", ".join(x.split()[2] for x in lines if x.startswith("not run"))

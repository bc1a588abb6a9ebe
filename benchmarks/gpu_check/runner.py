"""Running each check in a process of its own, under a deadline.

A CUDA error spoils its whole process, and a hung kernel can only be killed with it.
"""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from benchmarks.gpu_check.check import ROOT, Check, Setup
from benchmarks.gpu_check.report import FAILED, OK, SKIPPED, Report, Result
from benchmarks.gpu_check.worker import SKIP_CODE

# Shares of the time limit: for the checks that run at once, and for each timed one.
_UNTIMED_SHARE, _TIMED_SHARE = 0.55, 0.3
# No check starts with less than this share left.
_LEAST_SHARE = 0.03
_GRACE_SECONDS = 5
_POLL_SECONDS = 0.1


def run_checks(
    checks: Sequence[Check], setup: Setup, report: Report, seconds: float, at_once: int
) -> None:
    """Run the untimed checks, then each timed one alone, and then those that had no turn."""
    began, least = monotonic(), _LEAST_SHARE * seconds
    end = began + seconds

    def run(group: Sequence[Check], deadline: float) -> list[Check]:
        """Return the checks that did not start."""
        waiting, running = list(group), list[_Process]()
        try:
            while running or (waiting and monotonic() < deadline - least):
                while waiting and len(running) < at_once and monotonic() < deadline - least:
                    running.append(_Process(waiting.pop(0), setup, end - monotonic()))
                time.sleep(_POLL_SECONDS)
                late = monotonic() > deadline
                for process in [p for p in running if late or p.has_ended()]:
                    process.ask_to_stop()
                for process in [p for p in running if p.is_stopping]:
                    report.add(process.name, process.result())
                    running.remove(process)
        finally:
            for process in running:
                process.ask_to_stop()
            for process in running:
                report.add(process.name, process.result())
        return waiting

    timed = [check for check in checks if check.timed]
    untimed = [check for check in checks if not check.timed]
    left = run(untimed, began + _UNTIMED_SHARE * seconds if timed else end)
    for check in timed:
        run([check], min(end, monotonic() + max(_TIMED_SHARE, 1 / len(checks)) * seconds))
    run(left, end)


class _Process:
    def __init__(self, check: Check, setup: Setup, seconds: float) -> None:
        self.name, self._began = check.name, time.perf_counter()
        self.is_stopping, self._was_running, self._kill_at = False, False, 0.0
        order, self._notes, self._log = (
            setup.folder / f"{check.name}.{kind}" for kind in ("order", "notes", "log")
        )
        order.write_bytes(pickle.dumps((check, setup, self._notes, seconds)))
        self._notes.touch()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "benchmarks.gpu_check.worker", order],
                cwd=ROOT,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask_to_stop(self) -> None:
        """If it still runs, it prints its stacks and cleans up."""
        if not self.is_stopping:
            self.is_stopping, self._was_running = True, not self.has_ended()
            self._kill_at = time.perf_counter() + _GRACE_SECONDS
            self._process.terminate()

    def result(self) -> Result:
        """Kill what is left of its process group. One that is stuck in the driver is left."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, self._kill_at - time.perf_counter()))
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        code, seconds = self._process.returncode, time.perf_counter() - self._began
        notes, log = (path.read_text("utf-8", "replace") for path in (self._notes, self._log))
        lines = notes.splitlines()
        if self._was_running:
            return Result(FAILED, seconds, [*lines, "it was stopped before it finished"], log)
        if code < 0:
            lines.append(f"it died of signal {-code}, {signal.strsignal(-code)}")
        return Result({0: OK, SKIP_CODE: SKIPPED}.get(code, FAILED), seconds, lines, log)

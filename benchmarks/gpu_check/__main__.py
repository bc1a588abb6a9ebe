"""Check the trainer and dflashctl on this machine's GPUs, time the trainer, and write a report."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_check.check import FULL_SIZES, ROOT, SMALL, Check, Setup
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.runner import run_checks

_PACKAGE = "benchmarks.gpu_check"
# The most telling come first, in case time runs out.
CHECKS = (
    Check("parts", f"{_PACKAGE}.tuned:parts_match_the_reference"),
    Check("steps", f"{_PACKAGE}.tuned:steps_follow_the_reference"),
    Check("nvidia-smi", f"{_PACKAGE}.job:nvidia_smi_agrees_with_torch"),
    Check("routes", f"{_PACKAGE}.devices:routes_deliver"),
    Check("gpus", f"{_PACKAGE}.devices:two_gpus_follow_one"),
    Check("threads", f"{_PACKAGE}.threads:threads_follow_one"),
    Check("resume", f"{_PACKAGE}.job:a_resumed_run_gives_the_same_bits"),
    Check("job", f"{_PACKAGE}.job:dflashctl_runs_a_job"),
    Check("ranks", f"{_PACKAGE}.ranks:two_ranks_follow_one_process"),
    Check("dflash2", f"{_PACKAGE}.tuned:dflash2_and_a_window_match_the_reference"),
    Check("families", f"{_PACKAGE}.tuned:other_families_match_the_reference"),
    Check("graph", f"{_PACKAGE}.tuned:the_graph_changes_nothing"),
    Check("flex", f"{_PACKAGE}.reference:flex_equals_sdpa"),
    Check("cpu", f"{_PACKAGE}.devices:hidden_states_cross_to_the_cpu"),
    Check("decoding", f"{_PACKAGE}.reference:decoding_is_lossless"),
    Check("speed", f"{_PACKAGE}.speed:tuned", timed=True),
    Check("speed-off", f"{_PACKAGE}.speed:reference", timed=True),
    Check("specforge", f"{_PACKAGE}.speed:beside_specforge", timed=True),
    Check("speed-graph", f"{_PACKAGE}.speed:with_the_graph", timed=True),
)
_PROBE_SECONDS = 120
_MAX_AT_ONCE = 8
_CORES_A_CHECK, _GIB_A_CHECK = 2, 5


def _arguments() -> argparse.Namespace:
    names = [check.name for check in CHECKS]
    parser = argparse.ArgumentParser(
        "scripts/gpu-check",
        description=__doc__,
        epilog="The report goes to the folder $OUT, or else to out/. PYTHON names the interpreter.",
    )
    parser.add_argument("checks", nargs="*", help=f"Default: all of {', '.join(names)}.")
    parser.add_argument("--minutes", type=float, default=9.5, help="The time limit. Default: 9.5.")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.checks if name not in names]:
        parser.error(f"there is no check {unknown[0]}; choose from {', '.join(names)}")
    if not 0 < arguments.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day")
    return arguments


def _error(cause: str, advice: str) -> int:
    print(f"error: {cause}\n  {advice}", file=sys.stderr)
    return 3


def main() -> int:
    arguments, began = _arguments(), time.monotonic()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    probe = [sys.executable, "-m", f"{_PACKAGE}.machine"]
    try:
        probed = subprocess.run(probe, cwd=ROOT, stdout=subprocess.PIPE, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        cause = f"torch did not reach a GPU in {_PROBE_SECONDS} s"
        return _error(cause, "check nvidia-smi, and look for Xid errors in the host's dmesg")
    if probed.returncode:
        advice = "check nvidia-smi, or set PYTHON to the interpreter that trains"
        return _error(f"{sys.executable} cannot run the trainer on a GPU", advice)

    machine = json.loads(probed.stdout.splitlines()[-1])
    free, cores = machine["free_gib"], len(os.sched_getaffinity(0))
    (wanted, largest), *_ = FULL_SIZES.items()
    full = next(size for needed, size in FULL_SIZES.items() if free >= needed)
    at_once = max(2, min(_MAX_AT_ONCE, cores // _CORES_A_CHECK, int(free // _GIB_A_CHECK)))
    shape = f"the full size is {full.name}'s"
    if full != largest:
        shape += f", since {largest.name}'s needs {wanted} GiB free"
    header = [*machine["lines"], f"{cores} cores, {at_once} checks at once; {shape}"]

    checks = [check for check in CHECKS if check.name in (arguments.checks or [check.name])]
    name = time.strftime("gpu-check-%Y%m%d-%H%M%S.txt")
    path = Path(os.environ.get("OUT") or ROOT / "out", name).absolute()
    try:
        report = Report(path, header, [check.name for check in checks])
    except OSError as error:
        return _error(f"cannot write the report: {error}", "set OUT to a folder that you can write")
    # The checks share the cores, and Inductor's usual cache.
    for variable in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(variable, str(max(2, min(4, cores // at_once))))
    for switch in ("OFFLINE", "DISABLE_TELEMETRY", "DISABLE_PROGRESS_BARS"):
        os.environ[f"HF_HUB_{switch}"] = "1"
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
        setup = Setup(tuple(machine["devices"]), Path(folder), full, SMALL)
        seconds = 60 * arguments.minutes - (time.monotonic() - began)
        try:
            run_checks(checks, setup, report, seconds, at_once)
        finally:
            report.finish()
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())

"""Signals and failures, as a supervisor sees them from outside the process."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.trainer import tiny

STUCK_BESIDE_A_FAILURE = """
import runpy, threading
from trainer.training import replica

backpropagate, stuck = replica.backpropagate, threading.Event()

def faulty(*args):
    name = threading.current_thread().name
    if name == "drafter-0":
        stuck.set()
        threading.Event().wait()
    if name == "drafter-1":
        stuck.wait()
        raise RuntimeError("CUDA out of memory")
    return backpropagate(*args)

replica.backpropagate = faulty
runpy.run_module("trainer", run_name="__main__")
"""


@contextmanager
def started(arguments, entry=("-m", "trainer")):
    with subprocess.Popen(
        [sys.executable, *entry, *arguments],
        cwd=tiny.ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def terminate_at(process, text):
    lines = []
    for line in process.stdout:
        lines.append(line)
        if text in line:
            process.send_signal(signal.SIGTERM)
            break
    output = "".join(lines) + process.stdout.read()
    assert process.wait() == 143, output
    assert "Traceback" not in output
    return output


def test_sigterm_saves_the_last_whole_step(job, tmp_path):
    # With a warm-up as long as the run, the rate depends only on lr / steps.
    ramp = {"warmup_ratio": 1, "drafter_devices": "cpu,cpu"}
    with started(job.arguments(steps=10_000, lr=1.0, **ramp)) as process:
        output = terminate_at(process, "step=3/")
    last = int(re.findall(r"step=(\d+)", output)[-1])
    assert re.sub(r" in [\d.]+ s", "", output).splitlines()[-2:] == [
        f"saved {job.output}/checkpoints/step-{last:08d}",
        "stopped by SIGTERM; the same command resumes",
    ]
    rest = {"steps": last + 3, "lr": (last + 3) / 10_000, **ramp}
    assert job.run(**rest) == job.run(**rest, output=tmp_path / "unbroken") == 0
    assert job.column("loss") == pytest.approx(job.column("loss", tmp_path / "unbroken"), rel=1e-6)


def test_sigterm_while_loading_is_harmless(job):
    with started(job.arguments(max_rows=8)) as process:
        output = terminate_at(process, "using only the first 8 rows")
    assert output.endswith("stopped by SIGTERM; nothing needed saving\n")
    assert job.run(max_rows=8) == 0


def test_sigterm_while_answering_keeps_the_answers(job, tmp_path, capsys):
    data = tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": str(n)} for n in range(2000)])
    settings = {"data": data, "max_new_tokens": 8, "prepare_batch_size": 2}
    with started(job.arguments(**settings)) as process:
        terminate_at(process, "prepare: 8 of 2000")
    kept = (job.output / "responses.jsonl").read_bytes().count(b"\n")
    assert kept >= 8
    assert job.run(**settings, max_rows=kept + 3) == 0
    assert "the target answers 3 rows" in capsys.readouterr().err


def test_a_failure_ends_the_process_though_another_thread_is_stuck(job):
    arguments = job.arguments(drafter_devices="cpu,cpu")
    with started(arguments, ("-c", STUCK_BESIDE_A_FAILURE)) as process:
        output = process.stdout.read()
        assert process.wait() == 1
    assert "Exception in thread drafter-1:\nTraceback" in output
    assert "RuntimeError: CUDA out of memory\nerror: thread drafter-1 failed" in output

"""The trainer under torchrun itself, on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.trainer import tiny
from tests.trainer.helpers import forked_ranks


@pytest.fixture
def port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def torchrun(port, options, arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    with subprocess.Popen(
        [*command, f"--master-port={port}", *options, "-m", "trainer", *arguments],
        cwd=tiny.ROOT,
        env=os.environ | forked_ranks.LOOPBACK,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            # On SIGKILL it would leave its workers behind.
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=60)
            process.kill()


def read_until(process, text):
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(process.stdout.readline())
        assert lines[-1], "".join(lines)
    return "".join(lines)


def test_sigterm_to_torchrun_saves_a_step_that_one_process_resumes(job, tmp_path, port):
    # With a warm-up as long as the run, the rate depends only on lr / steps.
    job.settings |= {"warmup_ratio": 1, "shard_optimizer": True}
    with torchrun(port, ["--nproc-per-node=2"], job.arguments(steps=10_000, lr=1.0)) as node:
        log = read_until(node, "step=3/")
        node.terminate()
        log += node.stdout.read()
    done = [int(step) for step in re.findall(r"^step=(\d+)/", log, re.MULTILINE)]
    assert done == list(range(1, len(done) + 1))
    assert os.listdir(job.output / "checkpoints") == [f"step-{done[-1]:08d}"]
    assert "stopped by SIGTERM; the same command resumes" in log
    assert "peer rank" not in log

    rest = {"steps": done[-1] + 3, "lr": (done[-1] + 3) / 10_000}
    assert job.run(**rest) == job.run(**rest, output=tmp_path / "unbroken") == 0
    assert job.column("loss") == pytest.approx(job.column("loss", tmp_path / "unbroken"), rel=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the worker in /proc")
def test_killing_a_worker_ends_both_nodes_and_the_run_resumes(job, tmp_path, port):
    job.settings |= {"checkpoint_every": 2, "warmup_ratio": 1}

    def both(stack, **changes):
        return [
            stack.enter_context(
                torchrun(
                    port, ["--nnodes=2", f"--node-rank={rank}"], job.arguments(**own, **changes)
                )
            )
            for rank, own in enumerate(forked_ranks.disks(job, "ab"))
        ]

    with ExitStack() as stack:
        first, second = both(stack, steps=10_000, lr=1.0)
        read_until(second, "step=5/")
        (worker,) = Path(f"/proc/{second.pid}/task/{second.pid}/children").read_text().split()
        os.kill(int(worker), signal.SIGKILL)
        survivor, killed = first.stdout.read(), second.stdout.read()
        assert (first.wait(), second.wait()) == (1, 1)
    assert "[rank0]: error: lost a peer rank while " in survivor
    assert "failed (exitcode: -9)" in killed

    steps = job.column("step", tmp_path / "a")[-1] + 3
    rest = {"steps": steps, "lr": steps / 10_000}
    with ExitStack() as stack:
        for node in both(stack, **rest):
            log = node.stdout.read()
            assert (node.wait(), "resuming after step " in log) == (0, True), log
            assert f"step={steps}/{steps} loss=" in log
    assert job.run(**rest) == 0
    for name in "ab":
        assert job.column("loss", tmp_path / name) == pytest.approx(job.column("loss"), rel=1e-4)

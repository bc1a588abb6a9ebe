"""Failures with no traceback: exit reports, fatal lines, and overflows that never end."""

from itertools import pairwise

import pytest

from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.diagnosis import is_degraded
from tests.unit.agent.logs.test_diagnosis import crash, findings, ids, steps

BAR = "Epoch 1:  29%|#   | 9/32 [00:18<00:33,  1.33s/it, loss=3.2]"
WORKER_FAILED = "E0102 03:04:05.6 api.py:9] failed (exitcode: 1) local_rank: 0 (pid: 5)\n" + crash(
    "torch.distributed.elastic.ChildFailedError: \n=====\nt.py FAILED"
)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("[ERROR] [launch.py:3] ['python', 't.py'] exits with return code = -7", "crashed"),
        ("mpirun noticed that process rank 1 exited on signal 9 (Killed).", "killed"),
        ("srun: error: node3: tasks 0-3: Segmentation fault", "crashed"),
        ("srun: error: node3: task 1: Exited with exit code 2", "worker-died"),
        ("slurmstepd: error: *** JOB 7 ON a CANCELLED AT 03:04 DUE TO TIME LIMIT", "terminated"),
        ("[rank: 1] Child process with PID 8 terminated with code -9.", "killed"),
        ("Process finished with exit code 139", "crashed"),
        ("the launcher's exit code: 247", "killed"),
        ("W0102 03:04:05 init.cc:2] *** SIGSEGV (@0x0) received by PID 7", "crashed"),
        ("run.sh: line 12:  3456 Killed                  python t.py", "killed"),
        ("run.sh: 行 4: 1346 段错误               (核心已转储) python t.py", "crashed"),
        ("[1]    1234 killed     python t.py", "killed"),
        ("Getötet", "killed"),
        ("已杀死", "killed"),
        (f"{BAR}Terminated", "terminated"),
        ("F0102 03:04:05.6 7 net.cc:2] Check failed: ok == CUDNN_STATUS_SUCCESS", "crashed"),
        ("2031-01-02 03:04:05.6: F core/a.cc:2] the stream is gone", "crashed"),
        ("t.py: error: argument --lr: invalid float value: 'x'", "bad-arguments"),
        ("python: can't open file 't.py': [Errno 2] No such file", "missing-file"),
        ("run.sh: line 3: torchrun: command not found", "missing-file"),
        ("Failed to initialize NVML: Unknown Error", "cuda-unavailable"),
        ("(raylet) A worker died or was killed while executing a task", "worker-died"),
        ("ZeroDivisionError: division by zero", "exception"),
        ("error: the recipe has two optimizers", "fatal-error"),
        ("03:04:05 | ERROR | main:12 - the tokenizer cannot pad", "fatal-error"),
        ("E0102 03:04:05.6 7 a.py:2] the shard is missing", "fatal-error"),
    ],
)
def test_a_log_that_ends_in_a_fatal_line_has_failed(line, expected):
    [found] = findings(f"{steps(1, 3)}{line}\n")
    assert (found["id"], found["message"]) == (expected, line.removeprefix(BAR))
    assert ids(f"{steps(1, 3)}{line}\n{steps(4, 9)}") == []


@pytest.mark.parametrize(
    "line",
    [
        "Process finished with exit code 0",
        "W0102 03:04:05.6 api.py:9] Sending process 9 closing signal SIGTERM",
        "Received signal 15, saving a checkpoint",
        "the unit test's exit code 1 gives no reward",
        "Episode 3 Terminated",
        "Train Error: 0.32",
        "RootMeanSquaredError: nan",
        "CRITICAL best accuracy so far, no improvement",
        "WARNING the import failed with ImportError: no apex",
        "E0102 03:04:05.6 7 cuda_fft.cc:4] Unable to register cuFFT factory",
        "ERROR: ld.so: object 'a.so' from LD_PRELOAD cannot be preloaded: ignored.",
        "Could not find a better threshold",
        "answer: ValueError: it is raised for a bad value",
    ],
)
def test_a_healthy_log_may_end_in(line):
    assert ids(f"{steps(1, 3)}{line}\n") == []


def test_a_complaint_counts_only_as_the_end_of_a_log_that_is_over():
    complaint = "ERROR cannot read the cache\n"
    assert ids(complaint) == ["fatal-error"]
    assert ids(complaint, ended=False) == []
    assert ids(complaint + "wrote a shard\n" * 3) == []
    assert ids(steps(399, 400) + complaint) == []
    assert ids(complaint + crash("KeyError: 1")) == ["exception"]


def test_a_complaint_is_left_to_the_finding_on_the_exit_code():
    assert ids("run.sh: line 3: python: command not found\n", failed=True) == []
    assert ids("KeyError: 'lr'\n", failed=True) == ["exception"]


def test_a_launchers_report_is_shown_only_if_nothing_explains_it():
    assert "exitcode: 1" in findings(WORKER_FAILED)[0]["message"]
    assert ids(crash("KeyError: 1") + WORKER_FAILED) == ["exception"]
    assert ids("error: two optimizers\n" + "closing a worker\n" * 7 + WORKER_FAILED) == [
        "fatal-error"
    ]


@pytest.mark.parametrize("prefix", ["", "2031-01-02T03:04:05Z "])
def test_a_native_exception_is_named_by_its_message(prefix):
    lines = ["terminate called after throwing an instance of 'E'", "  what():  cuDNN error: 8"]
    found = findings("".join(f"{prefix}{line}\n" for line in lines) + "Aborted (core dumped)\n")
    assert [one["id"] for one in found] == ["gpu-library-error", "crashed"]


def test_a_panic_keeps_its_message():
    [found] = findings("thread 'main' panicked at src/a.rs:1:5:\nindex out of bounds\n")
    assert (found["id"], found["message"][-19:]) == ("crashed", "index out of bounds")


def test_a_complaint_explains_the_crash_that_follows_it():
    text = "Could not load libcudnn.so: cannot open shared object file\nAborted (core dumped)\n"
    assert ids(text) == ["missing-extension", "crashed"]


def overflows(*scales, rank=0):
    line = "[INFO] OVERFLOW! Rank {} Skipping step. Attempted loss scale: {}, reducing to {}\n"
    return "".join(line.format(rank, *pair) for pair in pairwise(scales))


@pytest.mark.parametrize(
    ("text", "diverged"),
    [
        (overflows(*(2**power for power in range(32, 3, -1))), False),
        ("".join(overflows(64, 64, rank=rank) for rank in range(64)), False),
        (overflows(1, 1, 1, 1) + steps(1, 9), False),
        ("gradient overflow detected, setting loss scale to: 0.125\n" * 9, False),
        (overflows(4, 2, 1, 1, 1), True),
        (overflows(*[128] * 21), True),
        ("Gradient overflow. Skipping step, reducing loss scale to 1e-20\n" * 3, True),
    ],
    ids=["start", "ranks", "recovered", "low", "floor", "static", "vanished"],
)
def test_overflows_are_divergence_once_no_lower_scale_can_help(text, diverged):
    analyzer = LogAnalyzer()
    analyzer.feed(text)
    assert (ids(text), is_degraded(analyzer)) == (["diverged"] * diverged, diverged)


@pytest.mark.parametrize(
    ("ending", "expected", "words"),
    [
        (
            "slurmstepd: error: Exceeded job memory limit\n" + steps(4, 5),
            "killed",
            "memory limit",
        ),
        (
            "FloatingPointError: the total is NaN at 4\nloss_a=nan loss_b=nan\nloss=nan a=0.5\n",
            "diverged",
            "the total is NaN",
        ),
        (
            'ERROR the shard cannot be read\nTraceback (most recent call last):\n  File "t.py"\n',
            "fatal-error",
            "the shard",
        ),
        (
            "Error executing job with overrides: []\nError locating target 'a.B'\n",
            "missing-module",
            "a.B",
        ),
    ],
)
def test_the_most_telling_of_the_last_lines_is_shown(ending, expected, words):
    [found] = findings(steps(1, 3) + ending)
    assert (found["id"], words in found["message"]) == (expected, True)

"""Findings from logs that are written out. test_real_failures.py provokes those that a CPU can."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflashctl.agent.logs.analyzer import LogAnalyzer
from dflashctl.agent.logs.diagnosis import diagnose
from dflashctl.agent.logs.error_events import ErrorEvents
from dflashctl.agent.logs.failures import IN_THE_LOG
from dflashctl.agent.logs.file_analyzer import FileAnalyzer
from dflashctl.agent.logs.finding_text import paragraphs
from dflashctl.agent.logs.tracebacks import Tracebacks
from dflashctl.operations.diagnose import diagnose_file

FX = "RuntimeError: Detected that you are using FX to symbolically trace a dynamo-optimized code."
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
TIMEOUT = "[E101 ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout: WorkNCCL()"
GLOG = "E0102 03:04:05.678000 77 torch/_inductor/select_algorithm.py:99] [0/0] "


def crash(exception, prefix="", thread=None):
    lines = ["Traceback (most recent call last):", '  File "t.py", line 7, in run', "    go()"]
    lines = [f"Exception in thread {thread}:"] * bool(thread) + lines + exception.splitlines()
    return "".join(f"{prefix}{line}\n" for line in lines)


def steps(first, last, loss="2.5"):
    return "".join(f"step={n}/400 loss={loss} tok/s=1234\n" for n in range(first, last + 1))


def findings(text, **options):
    analyzer = LogAnalyzer()
    analyzer.feed(text)
    return diagnose(analyzer, **options)


def ids(text, **options):
    return [found["id"] for found in findings(text, **options)]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("torch.AcceleratorError: CUDA error: out of memory", "cuda-oom"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `f()`", "cuda-oom"),
        ("RuntimeError: Triton Error [CUDA]: out of memory", "cuda-oom"),
        ("DistBackendError: NCCL error\nLast error:\nCuda failure 2 'out of memory'", "cuda-oom"),
        ("OutOfResources: out of resource: shared memory, Required: 9", "triton-resources"),
        (
            "InductorError: backend raised:\nRuntimeError: No valid triton configs",
            "triton-resources",
        ),
        (
            "RuntimeError: accessing tensor output of CUDAGraphs that has been overwritten",
            "cudagraph-overwritten",
        ),
        ("RuntimeError: CUDA error: device-side assert triggered", "device-assert"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "illegal-access"),
        ("RuntimeError: CUDA error: misaligned address", "illegal-access"),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "gpu-lost"),
        ("RuntimeError: The NVIDIA driver on your system is too old (11040)", "driver-mismatch"),
        (
            "RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 803: system has "
            "unsupported display driver / cuda driver combination",
            "driver-mismatch",
        ),
        ("RuntimeError: CUDA unknown error - this may be due to a setup", "cuda-unavailable"),
        ("RuntimeError: CUDA error: no kernel image is available for it", "cuda-unavailable"),
        ("RuntimeError: Cannot re-initialize CUDA in forked subprocess.", "cuda-fork"),
        ("ImportError: a.so: undefined symbol: _ZN3c104cuda9SetDeviceEi", "missing-extension"),
        ("ImportError: libcudart.so.12: cannot open shared object file", "missing-extension"),
        ("RuntimeError: Failed to find C compiler. Please specify it", "missing-compiler"),
        (
            "RuntimeError: unable to write to file </torch_1_2_3>: No space left on device",
            "shm-full",
        ),
        ("OSError: [Errno 122] Disk quota exceeded", "disk-full"),
        ("OSError: 401.\n\nCannot access gated repo for url https://example.com/m", "model-access"),
        ("Exception: Current loss scale already at minimum - cannot decrease it", "diverged"),
        ("RuntimeError: " + crash("OSError: [Errno 28] No space left on device"), "disk-full"),
        ("ValueError: anything else", "exception"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "[rank3]: ", "2031-01-02T03:04:05Z (Worker pid=12) "])
def test_an_exception_is_known_by_its_message(message, expected, prefix):
    assert ids(steps(1, 3) + crash(message, prefix)) == [expected]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.", "gpu-lost"),
        ("Failed to initialize NVML: Driver/library version mismatch", "driver-mismatch"),
        ("main.c:5:10: fatal error: Python.h: No such file or directory", "missing-compiler"),
        ("E0102 api.py:9] failed (exitcode: -9) local_rank: 0 (pid: 5)", "killed"),
        ('{"level": "error", "message": "CUDA out of memory"}', "cuda-oom"),
        ("step=9 failed with CUDA out of memory", "cuda-oom"),
        (" 12%|#  | 12/100 [00:03<00:20,  4.1it/s]ERROR: CUDA out of memory", "cuda-oom"),
        ("x" * 300_000 + " CUDA out of memory", "cuda-oom"),
        ("[m] The fast path is not available because a library is missing", "slow-path"),
        (
            "warning: using slower reference code in place of the fused cross-entropy, "
            "which on cuda:0 failed with RuntimeError: no kernel",
            "tuned-fallback",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_failure_with_no_traceback(line, expected):
    assert ids(steps(1, 3) + line + "\n") == [expected]


@pytest.mark.parametrize("failure", IN_THE_LOG, ids=lambda failure: failure.id)
def test_no_wording_is_hidden_by_the_sieve_or_by_an_earlier_row(failure):
    lines = [wording.strip("^$").replace("...", " 12 ") for wording in failure.signatures]
    assert [ids(f"{line}\n") for line in lines] == [[failure.id]] * len(lines)


@pytest.mark.parametrize(
    "text",
    [
        f"{GLOG}Runtime error during autotuning:\n{GLOG}No valid triton configs.\n",
        f"{GLOG}CUDA error: out of memory\n{GLOG}Ignoring this choice.\n",
        f"{GLOG}Exception out of resource: smem, Required: 1 for benchmark choice Caller(a.py)\n"
        + crash("RuntimeError: No valid triton configs", GLOG),
        crash("RuntimeError: backend failed", "W" + GLOG[1:]),
        "HTTP Error 503 thrown while requesting GET https://example.com\nRetrying in 2s [1/5].\n",
        crash("ReadTimeout: timed out") + "Trying to resume download...\n",
        "E cuda_fft.cc:477] Unable to register cuFFT factory: already registered\n",
        "[W socket.cpp] The client socket cannot be initialized to connect to a (errno: 97\n",
        "WARNING: destroy_process_group() was not called before program exit\n",
        "Running this sequence through the model will result in indexing errors\n",
        " iteration 4/ 9 | lm loss: 4.1E+00 | number of nan iterations:   0 |\n" * 9,
        "{'loss': 1.5, 'grad_norm': nan, 'epoch': 0.1}\n" * 9,
        steps(4, 6, "nan") + steps(7, 8),
        "step=4 loss=nan\n" * 8,  # one step, of eight ranks
        "held-out: loss nan\nskipped step 7: the loss is not finite\n" * 9,
        crash(OOM) + steps(4, 5),
        "CUDA out of memory, retrying with half the batch\n",
        crash("KeyError: 1") + "wrote a shard\n" * 60,
        "Exception ignored in: <function A.__del__>\n" + crash("AttributeError: gone"),
        "sample 3: RuntimeError: CUDA out of memory means that the card is full\n",
        "the model said 'it's a device-side assert triggered by you'\n",
        '{"text": "see:\\nTraceback (most recent call last):\\n  File"}\n',
        "Killed the dragon\n",
        "io.py:13: UserWarning: Failed to load image.so: undefined symbol: _ZN3c104Error\n",
    ],
    ids=lambda text: text[-40:],
)
def test_harmless(text):
    assert ids(steps(1, 3) + text) == []


def test_a_fatal_error_right_after_harmless_autotuning_counts():
    noise = f"{GLOG}Runtime error during autotuning:\n{GLOG}oops\n{GLOG}Ignoring this choice.\n"
    assert ids(noise + crash("RuntimeError: No valid triton configs")) == ["triton-resources"]


def test_a_message_in_the_source_of_a_traceback_is_not_its_cause():
    text = crash("KeyError: 1").replace("go()", 'log("CUDA out of memory", sizes[1])')
    assert ids(text) == ["exception"]


def test_an_assert_with_no_message_is_known_by_its_source():
    text = crash("AssertionError", thread="a").replace("go()", "assert torch._C._is_key_in_tls(n)")
    assert ids(text + steps(1, 9)) == ["cudagraph-threads"]


def test_a_job_that_trains_on_without_its_gpu_gets_a_warning():
    [found] = findings("UserWarning: CUDA initialization: CUDA unknown error\n" + steps(1, 9))
    assert (found["id"], found["severity"]) == ("cuda-unavailable", "warning")


def test_the_cause_comes_before_its_consequences_though_it_was_written_after_them():
    text = (
        f"[rank0]:{TIMEOUT}\n[rank2]:{TIMEOUT}\n"
        + crash(OOM, "[rank1]: ")
        + steps(4, 5)
        + crash("RuntimeError: Connection closed by peer", "[rank3]: ")
        + "W0102 api.py] Sending process 9 closing signal SIGTERM\n"
        + crash("torch.distributed.elastic.ChildFailedError: \n=====\nt.py FAILED")
    )
    assert [(f["id"], f["ranks"]) for f in findings(text)] == [
        ("cuda-oom", [1]),
        ("nccl-timeout", [0, 2]),
    ]


def test_the_trainers_words_for_a_hung_rank_and_for_its_peers():
    text = (
        "[rank0]: error: timed out waiting for a peer rank while summing gradients: 750 s\n"
        "[rank2]: error: this rank hung: it has not met the other ranks for 600 s\n"
        "[rank1]: error: lost a peer rank while summing gradients: it went away\n"
    )
    assert [(f["id"], f["ranks"]) for f in findings(text)] == [
        ("rank-hung", [2]),
        ("nccl-timeout", [0]),
        ("peer-lost", [1]),
    ]


def test_an_error_that_stdout_was_flushed_after_explains_a_failed_exit():
    text = crash(OOM) + steps(1, 3)
    assert (ids(text), ids(text, failed=True)) == ([], ["cuda-oom"])


def test_a_consequence_alone_is_still_an_error():
    assert ids(crash("torch.distributed.elastic.ChildFailedError: ")) == ["worker-died"]


def test_a_box_that_rich_draws():
    box = "╭── Traceback (most recent call last) ──╮\n│ 9 raise E('Disk quota exceeded') │\n╰──╯\n"
    assert ids(box + OOM + "\n") == ["cuda-oom"]


def test_repeats_are_folded():
    text = "".join(
        crash(error, thread=name)
        for name, error in (("drafter-2", FX), ("target-2", OOM), ("drafter-1", FX))
    )
    found = findings(text + steps(1, 9) + crash(FX))
    assert [f["thread"] for f in found] == ["drafter-2", "target-2", "drafter-1"]
    assert [paragraph.title for paragraph in paragraphs(found)] == [
        "drafter-1, drafter-2: fx-trace-race: ",
        "target-2: cuda-oom: ",
    ]


def test_exceptions_that_were_glued_together():
    head = "Exception in thread a:Exception in thread b:\n" + crash("") * 2
    found = findings(f"{head}{FX}{OOM}\n\n")
    assert [(f["thread"], f["id"]) for f in found] == [("a", "fx-trace-race"), ("b", "cuda-oom")]
    assert "interleaved" in found[0]["advice"]


@pytest.mark.parametrize(
    "text",
    [
        # As CPython wrote them: b cuts into a's traceback, or into its first line.
        crash("", thread="a") + crash(OOM, thread="b") + f'  File "t.py", line 9, in f\n{FX}\n',
        "Exception in thread " + crash(OOM, thread="b") + "a:\n" + crash(FX),
        "Exception in thread Exception in thread a:\nb:\n" + crash("") * 2 + f"{FX}\n{OOM}\n",
    ],
    ids=["frames", "header", "headers"],
)
def test_a_thread_that_cuts_into_another(text):
    assert {f["thread"]: f["id"] for f in findings(text)} == {"a": "fx-trace-race", "b": "cuda-oom"}


@pytest.mark.parametrize(
    ("details", "advice"),
    [
        ("Process 7 has 20.00 GiB memory in use. Including x, this process has 3 GiB", "hold 20.0"),
        (
            "Process 7 has 23.00 GiB memory in use. Of the allocated memory 22.50 GiB is allocated",
            "lower the batch",
        ),
        ("and 6.00 GiB is reserved by PyTorch but unallocated.", "expandable_segments:True"),
    ],
)
def test_the_advice_on_memory_fits_the_message(details, advice):
    assert advice in findings(crash(f"{OOM} {details}"))[0]["advice"]


def test_the_hugging_face_trainer_hides_a_nan_as_zero():
    line = "{'loss': '0', 'grad_norm': 'nan', 'epoch': '0.5'}\n"
    [found] = findings("{'loss': 0.0, 'grad_norm': 0.0}\n" * 9 + line * 5)
    assert (found["id"], found["line"]) == ("diverged", 10)


def test_a_restart_leaves_the_past_behind():
    assert ids(crash(FX, thread="a") + "dflashctl: restart 1 of 3, after fx-trace-race\n") == []


def test_a_flood_of_errors_takes_bounded_memory_and_keeps_the_first():
    analyzer = LogAnalyzer()
    analyzer.feed(
        crash(OOM) + "".join(crash(FX, thread=f"t{n}") + crash("E: x") for n in range(500))
    )
    assert len(analyzer.errors.found) <= 200
    assert diagnose(analyzer)[0]["id"] == "cuda-oom"


PARTS = [
    crash(FX, thread="a"),
    crash(OOM),
    crash("KeyError: 1"),
    f"{TIMEOUT}\n",
    "Retrying in 1s\n",
]
PARTS += [steps(1, 1), steps(2, 20), steps(21, 26, "nan"), "note\n" * 40, "\r 1%|#| 1/99 [1<2]\n"]


PARTS += [
    "Exception in thread b:\n",
    "sample:\n",
    "error: no data\n",
    "  what(): bad\n",
    "Killed\n",
]
PARTS += [crash("ImportError: no a:\nNo module named 'a'", "[rank1]: "), "Training finished\n"]
PARTS += ["OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 1, reducing to 1\n" * 2]
PARTS += ["\nDuring handling of the above exception:\n\n", crash("EOFError", "12:00 ", thread="c")]


@settings(derandomize=True, deadline=None, database=None, max_examples=120)
@given(
    parts=st.lists(st.sampled_from(PARTS), min_size=2, max_size=8),
    cuts=st.lists(st.tuples(st.floats(0, 1), st.booleans()), min_size=1, max_size=8),
)
def test_the_supervisor_a_command_and_a_file_agree(tmp_path_factory, parts, cuts):
    """The log arrives in pieces that end at any byte, and some are read from a snapshot."""
    log, data = tmp_path_factory.getbasetemp() / "pieces.log", "".join(parts).encode()
    analyzer = FileAnalyzer(lambda: log)
    for cut, restored in [*sorted(cuts), (1, False)]:
        log.write_bytes(data[: int(cut * len(data))])
        analyzer.catch_up()
        if restored:
            analyzer = FileAnalyzer(lambda: log, json.loads(json.dumps(analyzer.snapshot())))
    assert diagnose(analyzer) == diagnose_file(log)["findings"]


def test_events_that_an_earlier_version_stored_are_continued():
    origin = {"serial": 1, "thread": "a", "rank": None, "overlaps": False, "cut_in": False}
    event = {"id": None, "line": 1, "last_line": 1, "thread": "a", "rank": None, "message": ""}
    event |= {"serial": 1, "fatal": True, "guessed": False, "headway": 0, "time": 1, "repeats": 1}
    analyzer = LogAnalyzer()
    analyzer.errors = ErrorEvents(found=[event], excused_until=0, excused_serial=None)
    analyzer.tracebacks = Tracebacks(open=[origin], announced=1, serial=1, gap=0)
    analyzer.feed(crash(FX))
    assert [(f["thread"], f["id"]) for f in diagnose(analyzer)] == [("a", "fx-trace-race")]

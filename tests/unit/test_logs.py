import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflashctl.agent.logs.health import Health
from dflashctl.agent.logs.progress import parse_progress
from dflashctl.agent.logs.reader import LogReader
from dflashctl.agent.logs.search import Search

CHAINED = """
import threading
def load():
    try:
        raise KeyError("first line")
    except KeyError:
        raise RuntimeError("backend raised:\\nthe real cause\\n\\tdetail")
print("before", flush=True)
thread = threading.Thread(target=load, name="target-0")
thread.start(), thread.join()
print("after")
"""
INTERLEAVED = """\
step=1 loss=5.0
Exception in thread drafter-1:
Exception in thread drafter-2:
Traceback (most recent call last):
Traceback (most recent call last):
  File "a.py", line 1, in one
step=2 loss=4.0
  File "b.py", line 2, in two
RuntimeError: first
torch.OutOfMemoryError: second
step=3 loss=3.0
"""


def output_of(program):
    command = [sys.executable, "-c", program]
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


@pytest.fixture
def log(tmp_path):
    return tmp_path / "train.log"


def grep(log, text, pattern, count=15):
    log.write_bytes(text.encode())
    return Search(lambda: log, [pattern]).history(count, final=True)


def deaths(log, text):
    log.write_bytes(text.encode())
    health = Health(lambda: log)
    health.catch_up(final=True)
    return [(c["line"], c["thread"], c["exception"]) for c in health.seen["dead_threads"]]


@pytest.mark.parametrize(
    "pattern", ["KeyError", "target-0", "the real cause", "detail$", "in load"]
)
def test_a_match_anywhere_in_a_traceback_shows_all_of_it(log, pattern):
    text = output_of(CHAINED)
    assert grep(log, text, pattern, count=1) == text.splitlines()[1:-1]


def test_a_chain_claims_the_rest_of_a_long_message(log):
    text = output_of(CHAINED.replace("KeyError", "OSError").replace("first line", "one\\ntwo"))
    assert "two" in text.splitlines()
    assert grep(log, text, "RuntimeError") == text.splitlines()[1:-1]


def test_a_thread_gets_the_last_exception_of_its_chain(log):
    assert deaths(log, output_of(CHAINED)) == [(2, "target-0", "RuntimeError: backend raised:")]


def test_interleaved_threads(log):
    assert grep(log, INTERLEAVED, "OutOfMemory") == [
        line for line in INTERLEAVED.splitlines() if not line.startswith("step")
    ]
    assert deaths(log, INTERLEAVED) == [
        (2, "drafter-1", "RuntimeError: first"),
        (3, "drafter-2", "torch.OutOfMemoryError: second"),
    ]


def test_neighbouring_tracebacks_stay_apart(log):
    first, second = output_of("1 / 0"), output_of("{}['key']")
    assert grep(log, first + second, "KeyError") == second.splitlines()


def test_a_script_that_does_not_compile(log):
    text = output_of("def f(:")
    assert grep(log, "noise\n" + text, "SyntaxError") == text.splitlines()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exception groups came with Python 3.11")
def test_an_exception_group(log):
    text = output_of("try: 1 / 0\nexcept Exception as e: f = e\nraise ExceptionGroup('g', [f, f])")
    assert grep(log, text + "after\n", "ZeroDivision") == text.splitlines()


def test_rank_prefixes_colours_and_a_bar_glued_on(log):
    text = (
        "\r 10%|#\r 20%|##Exception in thread Thread-1 (run):\r\n"
        "[rank3]: Traceback (most recent call last):\r\n"
        '[rank3]:   File "a.py", line 1, in run\r\n'
        "[rank3]: \x1b[35mValueError\x1b[0m: bad\r\n"
    )
    assert deaths(log, text) == [(1, "Thread-1 (run)", "ValueError: bad")]
    assert len(grep(log, text, "ValueError: bad")) == 4


def test_text_that_only_quotes_a_death_is_none(log):
    assert (
        deaths(log, "sample: 'Exception in thread main:\nException in thread x: is common\n") == []
    )


def test_history_reaches_far_back_and_keeps_a_traceback_whole(log):
    traceback = output_of(CHAINED).splitlines()[1:-1]
    filler = "x" * 99 + "\n"
    # At each of these distances, the first window that is read begins inside the traceback.
    for rows in range(2612, 2622):
        text = filler * 3000 + "\n".join(traceback) + "\n" + filler * rows
        assert grep(log, text, "RuntimeError", count=1) == traceback


def test_the_frames_of_a_bar_count_as_one_line(log):
    text = "start\n" + "".join(f"\r{n}%" for n in range(100)) + "\ndone\n"
    assert grep(log, text, "") == ["start", "98%", "99%", "done"]


def test_a_huge_line_and_bytes_that_are_not_text(log):
    log.write_bytes(b"x" * 10_000_000 + b"\n\xff\x00\x9bok\n")
    pieces = list(LogReader(lambda: log).read())
    assert max(map(len, pieces)) < 300_000
    assert sum(piece.count("x") for piece in pieces) == 10_000_000
    assert pieces[-1].endswith("\n\ufffd\ufffdok\n")


def test_a_log_that_is_replaced_is_read_from_its_start(log):
    log.write_text("one\n")
    reader = LogReader(lambda: log)
    assert list(reader.read()) == ["one\n"]
    log.rename(log.with_suffix(".old"))
    log.write_text("a longer two\n")
    assert list(reader.read()) == ["a longer two\n"]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(cuts=st.lists(st.integers(0, 400), max_size=12))
def test_how_the_log_arrives_changes_nothing(tmp_path_factory, cuts):
    log = tmp_path_factory.mktemp("log") / "train.log"
    data = INTERLEAVED.replace("first", "é☃\x1b[1m").replace("\n", "\r\n").encode()
    whole = grep(log, data.decode(), "Error|step=3"), deaths(log, data.decode())
    log.write_bytes(b"")
    search, health, lines = Search(lambda: log, ["Error|step=3"]), Health(lambda: log), []
    for cut in [*sorted(cuts), len(data)]:
        log.write_bytes(data[:cut])
        lines += [line for batch in search.follow() for line in batch]
        health.catch_up()
        health = Health(lambda: log, snapshot) if (snapshot := health.snapshot()) else health
    assert (lines, [tuple(crash.values()) for crash in health.seen["dead_threads"]]) == whole


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("step=12/400 loss=5.1234 acc=0.123 lr=6.0e-04 tok/s=1234", (12, 400, 5.1234, 1234)),
        ("[rank0]: step=7 val_loss=9 1.2K tok/s", (7, None, None, 1200)),
        ("step: 10  loss:  8.5  grad_norm: 1.0  tps: 1,234", (10, None, 8.5, 1234)),
        ("iter 10: loss 3.25, time 120.00ms", (10, None, 3.25, None)),
        (" iteration   42/  200 | lm loss: 4.5E+00 |", (42, 200, 4.5, None)),
        ("{'loss': '0.15', 'epoch': '0.08'}", (None, None, 0.15, None)),
        ("step=3 loss=nan", (3, None, None, None)),
        ("Step 1: downloading the model", None),
        ("Namespace(warmup_step=100, max_steps=400)", None),
        ("    loss = 0.0", None),
        ("loss information is logged every step", None),
        ("Loading checkpoint shards: 50%|#####| 1/2", None),
    ],
)
def test_progress(line, expected):
    progress = parse_progress(line)
    keys = ("step", "total_steps", "loss", "tokens_per_s")
    assert (tuple(map(progress.get, keys)) if progress else None) == expected


def test_a_line_that_says_less_erases_nothing_but_a_nan_does(log):
    log.write_text("step=4/9 loss=2.5 tok/s=10\nsaved step=5\n")
    health = Health(lambda: log)
    health.catch_up()
    assert health.seen["progress"] == {"step": 5, "total_steps": 9, "loss": 2.5, "tokens_per_s": 10}
    with log.open("a") as file:
        file.write("step=6/9 loss=nan\n")
    health.catch_up()
    assert health.seen["progress"]["loss"] is None


def test_a_message_goes_on_in_sentences_but_not_in_log_lines(log):
    text = output_of("raise OSError('no such model\\nIf it is private, pass a token.')")
    for following in ("Epoch 3 of the run has started\n", "done\n"):
        assert grep(log, text + following, "OSError") == text.splitlines()

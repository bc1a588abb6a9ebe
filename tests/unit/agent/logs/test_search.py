import json
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflashctl.agent.common.text import clean_bytes
from dflashctl.agent.logs.file_analyzer import FileAnalyzer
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
    analyzer = FileAnalyzer(lambda: log)
    analyzer.catch_up(final=True)
    return deaths_in(analyzer)


def deaths_in(analyzer):
    return [(t["line"], t["thread"], t["message"]) for t in analyzer.errors.found if t["thread"]]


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


def test_a_thread_gets_the_last_exception_of_its_chain_and_then_the_first(log):
    message = (
        "RuntimeError: backend raised: the real cause detail; it followed KeyError: 'first line'"
    )
    assert deaths(log, output_of(CHAINED)) == [(2, "target-0", message)]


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
    search, analyzer, lines = Search(lambda: log, ["Error|step=3"]), FileAnalyzer(lambda: log), []
    for cut in [*sorted(cuts), len(data)]:
        log.write_bytes(data[:cut])
        lines += [line for batch in search.follow() for line in batch]
        analyzer.catch_up()
        # At each cut, other readers take over, as after a snapshot or a dropped connection.
        analyzer = FileAnalyzer(lambda: log, json.loads(json.dumps(analyzer.snapshot())))
        search, bookmark = Search(lambda: log, ["Error|step=3"]), search.bookmark()
        search.resume(bookmark)
    assert (lines, deaths_in(analyzer)) == whole


def test_a_log_that_is_emptied_and_outgrows_its_old_size_is_read_from_its_start(log):
    log.write_text("one\n")
    reader = LogReader(lambda: log)
    assert list(reader.read()) == ["one\n"]
    log.write_text("a longer two\n")
    assert list(reader.read()) == ["a longer two\n"]


def test_a_search_resumes_in_the_piece_where_until_matched(log):
    log.write_text("one\nready\nthree\n")
    first, second = Search(lambda: log, until="ready"), Search(lambda: log, until="ready")
    assert first.history(5) == ["one", "ready"]
    second.resume(first.bookmark())
    assert (second.matched, list(second.follow())) == ("ready", [])
    second.give_up_until()
    assert list(second.follow()) == [["three"]]


@settings(derandomize=True, database=None)
@given(st.lists(st.sampled_from([b"\x1b", b"[", b"]", b"2J", b"\xc2", b"\x9b", b"\0", b"\x07"])))
def test_no_mix_of_bytes_leaves_a_control_code(parts):
    assert not [c for c in clean_bytes(b"".join(parts)) if unicodedata.category(c) == "Cc"]


def test_a_message_goes_on_in_sentences_but_not_in_log_lines(log):
    text = output_of("raise OSError('no such model\\nIf it is private, pass a token.')")
    for following in ("Epoch 3 of the run has started\n", "done\n"):
        assert grep(log, text + following, "OSError") == text.splitlines()

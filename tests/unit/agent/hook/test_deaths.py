"""The exceptions that the hook reports, in Pythons that die awkwardly."""

import pytest

IN_A_THREAD = "import threading; threading.Thread(target=lambda: 1 / 0, name='loader').start()"
OUT_OF_DESCRIPTORS = """
import resource, threading
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
def leak(kept=[]):
    while True:
        kept.append(open("/dev/null"))
threading.Thread(target=leak, name="loader").start()
"""
OUTLIVED_BY_A_CHILD = """
import multiprocessing, os
multiprocessing.get_context("fork").Process(target=os.read, args=(0, 1)).start()
raise RuntimeError("boom")
"""
CAUGHT_AS_PYTEST_DOES = """
import sys
def run():
    try:
        1 / 0
    except Exception:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
run()
"""
PRINTED_BY_HAND = """
import sys
try:
    1 / 0
except Exception:
    sys.excepthook(*sys.exc_info())
"""


def deaths(receiver):
    found = receiver.facts("exception")
    return [(death["thread"], death["traceback"].splitlines()[-1]) for death in found]


def test_a_dead_thread_is_reported_as_it_is_printed(receiver):
    printed = receiver.run("-c", IN_A_THREAD)
    [death] = receiver.facts("exception")
    assert printed == f"Exception in thread {death['thread']}:\n{death['traceback']}"


def test_a_dead_thread_is_reported_before_the_jobs_own_excepthook_runs(receiver):
    own = "import os, threading; threading.excepthook = lambda _: os._exit(7)"
    receiver.run("-c", f"{own}\n{IN_A_THREAD}", code=7)
    assert deaths(receiver) == [("loader", "ZeroDivisionError: division by zero")]


def test_a_thread_that_ran_out_of_descriptors(receiver):
    assert "Exception in thread loader:\nTraceback" in receiver.run("-c", OUT_OF_DESCRIPTORS)
    assert deaths(receiver) == [("loader", "OSError: [Errno 24] Too many open files: '/dev/null'")]


def test_an_uncaught_exception_is_whole_and_is_printed_as_without_the_hook(receiver):
    script = "raise ValueError('first\\nsecond \\udc80') from KeyError('cause')"
    assert receiver.run("-c", script, code=1) == receiver.run("-c", script, code=1, hooked=False)
    [death] = receiver.facts("exception")
    assert death["thread"] is None
    assert death["traceback"].startswith("KeyError: 'cause'")
    assert death["traceback"].endswith("ValueError: first\nsecond \udc80\n")


@pytest.mark.parametrize(
    "excepthook",
    ["lambda *_: None", "lambda *error, old=sys.excepthook: (old(*error), os._exit(1))"],
    ids=["replaced", "chained"],
)
def test_an_uncaught_exception_under_the_jobs_own_excepthook(receiver, excepthook):
    receiver.run("-c", f"import os, sys; sys.excepthook = {excepthook}; 1 / 0", code=1)
    assert deaths(receiver) == [(None, "ZeroDivisionError: division by zero")]


@pytest.mark.parametrize("arguments", [["broken.py"], ["-m", "broken"]])
def test_a_script_that_does_not_parse(receiver, tmp_path, arguments):
    (tmp_path / "broken.py").write_text("1 +")
    receiver.run(*arguments, code=1)
    assert deaths(receiver) == [(None, "SyntaxError: invalid syntax")]


def test_a_huge_exception_loses_its_middle(receiver):
    receiver.run("-c", "raise ValueError('start' + '\\U0001f600' * 500_000 + 'end')", code=1)
    [death] = receiver.facts("exception")
    assert "ValueError: start" in death["traceback"]
    assert death["traceback"].endswith("end\n")


def test_a_main_thread_that_is_outlived_by_a_child(receiver):
    receiver.start("-c", OUTLIVED_BY_A_CHILD)
    receiver.read_until(lambda: "Exception in thread MainThread:\nTraceback" in receiver.output)
    assert deaths(receiver) == [(None, "RuntimeError: boom"), ("MainThread", "RuntimeError: boom")]


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ("raise SystemExit(3)", 3),
        ("raise KeyboardInterrupt", -2),
        ("import sys, threading; threading.Thread(target=sys.exit).start()", 0),
        (CAUGHT_AS_PYTEST_DOES, 0),
        (PRINTED_BY_HAND, 0),
    ],
    ids=["exit", "interrupt", "a thread's exit", "caught by pytest", "printed by hand"],
)
def test_what_is_no_death(receiver, script, code):
    receiver.run("-c", script, code=code)
    assert receiver.facts("hello")
    assert deaths(receiver) == []


def test_an_old_python(receiver, too_old_python):
    watchers = "hf_trainer, keras, lightning, pytorch, trackers"
    script = f"from _dflashctl_hook.frameworks import {watchers}; {IN_A_THREAD}; [][0]"
    receiver.run("-c", script, python=too_old_python, code=1)
    assert {thread for thread, _ in deaths(receiver)} == {"loader", None}

"""The hook's connection, through forks, closed descriptors, and a supervisor that fails."""

import pytest

from dflashctl.agent.hook import connection, facts
from tests.rig.waiting import wait_for

PRELUDE = "import os, sys, time; from _dflashctl_hook.outbox import outbox\n"
FLOOD = """
import resource
def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before, values = peak(), {f"metric{n}": 0.5 for n in range(20)}
for step in range(1, 200_001):
    outbox.step("optimizer", step)
    outbox.logged(step, dict(values), None)
    if step % 10_000 == 0:
        outbox.flush()
print("grew little" if peak() - before < 20_000 else "grew much", flush=True)
sys.stdin.read()
"""
REUSED_DESCRIPTORS = """
os.closerange(3, 100)
files = [open(f"file{n}", "wb", buffering=0) for n in range(8)]
outbox.step("optimizer", 1)
if os.fork() == 0:
    [file.write(b"child ") for file in files]
    os._exit(0)
os.wait()
[file.write(b"parent") for file in files]
"""
FORKS = """
import multiprocessing, subprocess
def train():
    outbox.step("optimizer", 1)
    outbox.step("optimizer", 2)
for target in (int, train):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join()
subprocess.run([sys.executable, "-c", ""], env={**os.environ, "RANK": "3"})
"""
SIGNAL_INSIDE_THE_HOOK = """
import signal
from _dflashctl_hook.patching import safely
def alarm(*_):
    raise TimeoutError("the job's own")
signal.signal(signal.SIGALRM, alarm)
safely(lambda: 1 / 0)
safely(signal.raise_signal, signal.SIGALRM)
"""


def test_both_ends_agree():
    assert connection.SOCKET_VARIABLE == facts.SOCKET_VARIABLE
    assert connection.MAX_PACKET_BYTES == facts.MAX_PACKET_BYTES


def test_the_hook_loads_no_slow_module_and_none_with_a_name_that_a_job_might_use(receiver):
    script = "import sys, threading, select; print(*sys.modules)"
    plain = set(receiver.run("-X", "dev", "-c", script, hooked=False).split())
    added = set(receiver.run("-X", "dev", "-c", script).split()) - plain
    public = {name for name in added if not name.startswith("_")}
    assert public <= {"atexit", "faulthandler", "gc", "sitecustomize"}
    assert receiver.connections == [[{"kind": "hello", "rank": None, "nested": False}]]


def test_the_last_step_before_a_hang_arrives(receiver):
    steps = "for step in range(1, 1001): outbox.step('optimizer', step)\n"
    receiver.start("-c", PRELUDE + steps + "time.sleep(600)")
    receiver.read_until(lambda: receiver.last_step("optimizer") == (1000, None), 30)
    assert receiver.packets < 100


def test_a_slow_jobs_last_step_survives_a_kill(receiver):
    script = "time.sleep(0.6); outbox.stepped = True; time.sleep(0.6); outbox.step('optimizer', 1)"
    receiver.run("-c", f"{PRELUDE}{script}; os.kill(os.getpid(), 9)", code=-9)
    assert receiver.last_step("optimizer") == (1, None)


def test_a_frozen_supervisor_holds_nothing_up_and_later_gets_the_newest_facts(receiver):
    receiver.start("-c", PRELUDE + FLOOD)
    wait_for(lambda: "\n" in receiver.output)
    assert receiver.output == "grew little\n"
    receiver.read_until(lambda: receiver.last_step("optimizer") == (200_000, None), 30)
    assert receiver.series("metric0")[-1] == (200_000, 0.5)


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_dead_supervisor_goes_unnoticed(receiver, when):
    if when == "before":
        receiver.die()
    script = "import signal; signal.signal(13, signal.SIG_DFL); input(); outbox.step('logger', 1)"
    job = receiver.start("-c", PRELUDE + script)
    if when == "during":
        receiver.read_until(lambda: receiver.facts("hello"))
        receiver.die()
    job.stdin.write(b"\n")
    job.stdin.flush()
    assert (job.wait(), receiver.output) == (0, "")


def test_a_job_that_reuses_the_hooks_descriptors_keeps_its_files(receiver, tmp_path):
    assert receiver.run("-W", "ignore", "-c", PRELUDE + REUSED_DESCRIPTORS) == ""
    assert [file.read_text() for file in tmp_path.glob("file*")] == ["child parent"] * 8
    assert receiver.last_step("optimizer") == (1, None)


def test_children_are_nested_and_a_fork_connects_only_to_say_something(receiver):
    receiver.run("-c", PRELUDE + FORKS)
    hellos = [(facts[0]["rank"], facts[0]["nested"]) for facts in receiver.connections]
    assert hellos == [(None, False), (None, True), (3, True)]
    assert receiver.connections[1][-1]["step"] == 2


def test_a_fork_does_not_keep_its_parents_connection_and_reports_by_itself(receiver):
    child = "os.read(0, 1); outbox.step('optimizer', 1); outbox.step('optimizer', 2); os.read(0, 1)"
    job = receiver.start("-c", f"{PRELUDE}if os.fork() == 0: {child}")
    receiver.read_until(lambda: receiver.connections and not receiver.open_connections, 30)
    job.stdin.write(b"\n")
    job.stdin.flush()
    receiver.read_until(lambda: receiver.last_step("optimizer") == (2, None), 30)


def test_the_hook_swallows_its_own_errors_and_not_those_of_the_jobs_signal_handlers(receiver):
    assert receiver.run("-c", SIGNAL_INSIDE_THE_HOOK, code=1).endswith("the job's own\n")


def test_activity_follows_any_thread_until_the_first_step(receiver, tmp_path):
    (tmp_path / "slow.py").write_text("input()")
    script = """
import threading, slow
compiler = {"__name__": "torch._dynamo.convert_frame"}
exec("def _compile(): input()", compiler)
thread = threading.Thread(target=compiler["_compile"])
thread.start(), thread.join(), input()
outbox.step("optimizer", 1)
compiler["input"] = lambda: time.sleep(1)
compiler["_compile"]()
"""
    job = receiver.start("-c", PRELUDE + script)

    def activities():
        return [fact["name"] for fact in receiver.facts("activity")]

    for expected in ("importing", "compiling", None):
        receiver.read_until(lambda expected=expected: activities()[-1:] == [expected], 30)
        job.stdin.write(b"\n")
        job.stdin.flush()
    receiver.read_until(lambda: job.poll() is not None)
    assert activities()[-2:] == ["compiling", None]
    assert activities().count("compiling") == 1

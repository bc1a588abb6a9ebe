"""Facts decide a verdict: healthy jobs that look ill, and ill jobs that look healthy."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
import yaml

from tests.rig.kinds import on
from tests.rig.waiting import wait_for

PRELUDE = """
import os, socket, subprocess, sys, threading, time
def steps(first, last, total=10):
    for step in range(first, last + 1):
        print(f"step={step}/{total} loss={5 / step:.3f}", flush=True)
        time.sleep(0.1)
def die(name):
    thread = threading.Thread(target=lambda: 1 / 0, name=name)
    thread.start()
    thread.join()
def hold():
    while not os.path.exists("go"):
        time.sleep(0.05)
QUOTE = (
    "Exception in thread worker-3:\\nTraceback (most recent call last):\\n"
    '  File "a.py", line 1, in run\\nValueError: bad'
)
"""


def launch(lab, source, **settings):
    lab.write("own.py", PRELUDE + source)
    lab.configure(**{"command": "python3 own.py", "restarts": 1, **settings})
    lab.launch(code=None)


def ended(lab, tag="tl"):
    states = ("succeeded", "failed")
    return wait_for(lambda: (s := lab.status("--tag", tag))["state"] in states and s, 120)


def kinds(status, severity=None):
    return [f["id"] for f in status["findings"] if severity in (None, f["severity"])]


def each_second(line):
    return f"steps(1, 9, 99)\nfor n in range(1, 25):\n    print(f{line!r})\n    time.sleep(0.4)"


SOCKET = """
server = socket.create_server(("127.0.0.1", 0))
sender = socket.create_connection(server.getsockname())
receiver = server.accept()[0]
steps(1, 9)
for _ in range(48):
    sender.sendall(bytes(50_000))
    receiver.recv(50_000, socket.MSG_WAITALL)
    time.sleep(0.25)
"""
SANDBOX = """
steps(1, 3)
code = "import threading; threading.Thread(target=lambda: 1 / 0).start(); raise KeyError"
subprocess.run([sys.executable, "-c", code], capture_output=True)
steps(4, 40, 40)
"""
RETRY = "WARNING Exception in thread prefetch-0, retrying:"
PATTERN = r"step=(?P<step>\d+)/(?P<total>\d+) loss=(?P<loss>\S+)"
BAR = "Evaluating: {n}%|#| {n}/99 [00:01<00:09, 1.0it/s]"
HEALTHY = {
    "a retry": (f"steps(1, 3); print({RETRY!r}); steps(4, 40, 40)", {}),
    "a quoted traceback": ("steps(1, 3); print(QUOTE); steps(4, 40, 99)", {}),
    "a subprocess that is meant to fail": (SANDBOX, {}),
    "a thread that dies after the last step": ("steps(1, 10); die('pin'); time.sleep(3)", {}),
    "a background command that fails": (
        "steps(1, 10)",
        {"command": "(sleep 2; false) & python3 own.py"},
    ),
    "a job in the background": ("steps(1, 40, 40)", {"command": "python3 own.py & sleep 1"}),
    "a second stage in the background": (
        "steps(1, 10); open('stages', 'a').write('x')",
        {"command": "python3 own.py; (sleep 4; python3 own.py) &"},
    ),
    "an evaluation": (each_second("eval {n}/99 accuracy=0.{n}"), {"stall_after": 5}),
    "a pattern beside a bar": (each_second(BAR), {"stall_after": 5, "progress_pattern": PATTERN}),
    "output in a file of its own": (
        "steps(1, 100, 100)",
        {"command": "python3 own.py > mine.log", "stall_after": 4},
    ),
}


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_job_runs_once_and_succeeds(lab, case):
    source, settings = HEALTHY[case]
    launch(lab, source, **settings)
    status = ended(lab)
    assert (status["state"], status["restarts"], kinds(status, "error")) == ("succeeded", 0, [])
    if "in the background" in case:
        assert "left-running" not in kinds(status)
        assert status["progress"]["step"] == status["progress"]["total_steps"]
    if "stage" in case:
        assert lab.file("runs/tl/stages").read_text() == "xx"


def test_traffic_on_a_socket_is_work(lab):
    """A job that has done its last step gets `stall_after` if it is idle, and longer if busy."""
    launch(lab, SOCKET.replace("steps(1, 9)", "steps(1, 10)"), stall_after=5)
    assert (ended(lab)["state"], lab.status()["restarts"]) == ("succeeded", 0)


def test_without_the_hook_a_job_that_steps_on_is_not_stopped_or_run_again(lab):
    launch(lab, "steps(1, 3, 99); die('loader'); steps(4, 50, 99)", python_hook=False)
    status = ended(lab)
    assert (status["progress"]["step"], status["exit_code"], status["restarts"]) == (50, 0, 0)
    assert (status["findings"][0]["id"], status["findings"][0]["evidence"]) == (
        "thread-died",
        "log",
    )


def test_without_the_hook_a_dead_thread_is_acted_on_once_progress_has_stopped(lab):
    source = "steps(1, 3, 99); die('loader'); hold()"
    launch(lab, source, python_hook=False, stall_after=3, on_unhealthy="stop")
    assert kinds(ended(lab)) == ["thread-died", "stalled"]


def test_a_python_without_the_hook_is_judged_by_its_text_beside_one_that_has_it(lab):
    wrapper = "import subprocess; subprocess.run(['python3', '-I', '-u', 'own.py'])"
    launch(lab, "steps(1, 3); die('loader'); hold()", command=f'python3 -c "{wrapper}"', restarts=0)
    assert kinds(lab.wait_for_state("degraded")) == ["thread-died"]


@pytest.mark.parametrize(
    "helper",
    [
        "eval $(ssh-agent -s);",
        "while :; do sleep 0.3; done &",
        "python3 -c 'import time; time.sleep(600)' &",
    ],
)
def test_what_a_finished_command_left_running_is_named_and_the_queue_goes_on(lab, need, helper):
    need(not shutil.which("ssh-agent") and "it needs ssh-agent")
    launch(lab, "hold(); steps(1, 10)", command=f"{helper} python3 own.py")
    lab.configure(command="echo second")
    lab.launch(tag="next", flags=["--after"])
    lab.release_job()
    status = ended(lab)
    assert (status["state"], status["restarts"], kinds(status)) == (
        "succeeded",
        0,
        ["left-running"],
    )
    assert ended(lab, "next")["state"] == "succeeded"


def test_a_server_that_outlives_a_job_with_no_total_is_no_stall(lab):
    source = "for n in range(1, 9): print(f'step={n} loss={5 / n}'); time.sleep(0.2)"
    server = "python3 -c 'import time; time.sleep(600)'"
    launch(lab, source, command=f"{server} & python3 own.py", stall_after=4)
    status = ended(lab)
    assert (status["state"], status["restarts"]) == ("succeeded", 0)
    assert kinds(status) == ["left-running"]


def test_stop_ends_what_a_finished_command_left_running(lab):
    launch(lab, "steps(1, 10)", command="sleep 600 & echo pid $!; python3 own.py")
    [pid] = lab.pids()
    assert f"sleep (pid {pid})" in ended(lab)["findings"][0]["message"]
    assert lab.alive(pid)
    assert lab.run("stop", "--json").json["state"] == "succeeded"
    assert not lab.alive(pid)


def test_a_job_that_hangs_in_the_background_is_stalled(lab):
    command = "python3 own.py & sleep 2; python3 -c pass"
    launch(lab, "steps(1, 5); hold()", command=command, stall_after=4, restarts=0)
    assert kinds(lab.wait_for_state("stalled")) == ["stalled"]


HUNG = {
    "ranks repeat old steps": "print('[rank0] heartbeat step=10\\n[rank1] heartbeat step=9')",
    "a clock": "print(time.strftime('%H:%M:%S'), 'best loss 2.00')",
    "a bar stands still": "print(f' 10%|#| 10/99 [00:{int(time.time()) % 60:02}<00:09, 1.0it/s]')",
}


@pytest.mark.parametrize("case", HUNG)
def test_a_hung_job_that_still_prints_is_stalled(lab, case):
    source = f"steps(1, 10, 99)\nwhile True:\n    {HUNG[case]}\n    time.sleep(0.5)"
    launch(lab, source, stall_after=4, on_unhealthy="stop")
    assert kinds(ended(lab)) == ["stalled"]


def test_a_hang_after_a_first_phase_has_reached_its_total_is_stalled(lab):
    source = "steps(1, 10)\nwhile True:\n    print('waiting for the server')\n    time.sleep(0.5)"
    launch(lab, source, stall_after=4, on_unhealthy="stop")
    assert kinds(ended(lab)) == ["stalled"]


@pytest.mark.parametrize("hook", [True, False])
@pytest.mark.parametrize("cover", ["a renamed log", "a forged restart line"])
def test_nothing_hides_a_dead_thread(lab, hook, cover):
    forged = "print('dflashctl: restart 1 of 3, after stalled')" if "forged" in cover else ""
    source = f"steps(1, 3); hold(); die('loader'); {forged}\nsteps(4, 6)"
    launch(lab, source, python_hook=hook, restarts=0)
    if "renamed" in cover:
        lab.wait_for_log("step=3/")
        lab.file("train_tl.log").rename(lab.file("rotated.log"))
    lab.release_job()
    status = ended(lab)
    found = status["findings"][0]
    assert (status["state"], found["thread"]) == ("failed", "loader")
    assert found["evidence"] == ("observed" if hook else "log")


def test_an_exception_is_named_though_the_job_prints_elsewhere(lab):
    source = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')"
    launch(lab, source, command="python3 own.py > mine.log 2>&1", restarts=0)
    [found] = ended(lab)["findings"]
    assert (found["id"], found["evidence"], found["line"]) == ("cuda-oom", "observed", None)


def test_a_secret_in_an_observed_exception_is_stored_nowhere(lab):
    lab.env["TOKEN"] = "s3cr3t-t0k3n"
    source = "sys.stderr = open(os.devnull, 'w'); die(os.environ['KEY']); int(os.environ['KEY'])"
    launch(lab, source, env={"KEY": "${TOKEN}"}, restarts=0)
    assert len(kinds(ended(lab), "error")) == 2
    records = lab.file(".dflashctl/records").rglob("*.json")
    assert not [path for path in records if "s3cr3t" in path.read_text()]


@on("ssh-openssh")
@pytest.mark.parametrize("jump", ["+1h", "-1h"])
def test_a_clock_that_jumps_neither_hides_a_hang_nor_outlasts_it(lab, need, oldest_python, jump):
    """libfaketime moves the wall clock of the supervisor and of every command."""
    library = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)
    need(not library and "it needs libfaketime")
    clock = lab.write("../clock", "+0")
    faked = f"LD_PRELOAD={library} FAKETIME_TIMESTAMP_FILE={clock} FAKETIME_NO_CACHE=1"
    # The library breaks `time.sleep` from Python 3.11 on.
    script = f'#!/bin/sh\n{faked} FAKETIME_DONT_FAKE_MONOTONIC=1 exec {oldest_python} "$@"'
    python = lab.write("../bin/python3", script, 0o755)
    # It also ties a process to its parent by a file in /dev/shm, so each Python loads it anew.
    lab.sh("mount -t tmpfs tmpfs /dev/shm")
    tmux = f'#!/bin/bash\nexec {shutil.which("tmux")} "${{@/#"{oldest_python}"/{python}}}"'
    lab.write("../bin/tmux", tmux, 0o755)
    lab.configure(stall_after=5, python=oldest_python, env={"LD_PRELOAD": ""})
    lab.launch("train", "hold", flags=["--wait"])
    clock.with_name("next").write_text(jump)
    clock.with_name("next").replace(clock)
    lab.release_job()
    status = lab.wait_for_state("stalled")
    assert abs(status["clock"] - time.time()) > 3000
    assert 0 < status["seconds"] < 600
    [record] = lab.file(".dflashctl/records").glob("*/run.json")
    supervisor = json.loads(record.read_text())["supervisor"]["pid"]
    assert "libfaketime" in lab.sh(f"cat /proc/{supervisor}/maps")
    lab.release_job()
    lab.wait_for_state("running")


def test_the_start_up_is_explained_during_and_after(lab):
    lab.write("slow.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)")
    lab.write("own.py", PRELUDE + "import slow; steps(1, 999, 999)")
    lab.configure(command="python3 own.py")
    waiting = lab.start("launch", "--deploy", "--tag", "tl", "--wait")
    wait_for(lambda: "tl is importing" in waiting.err)
    wait_for(lambda: lab.status()["startup"]["seconds"]["importing"] > 2)
    assert ", importing\n" in lab.run("status").out
    assert "nothing is wrong" not in lab.run("diagnose").out
    lab.release_job()
    assert re.search(r"start-up .*importing \d+s", waiting.finish().out)
    assert lab.status()["startup"]["finished"]


def test_a_pattern_is_proposed_when_no_progress_was_read_and_it_works(lab):
    lines = "for n in range(1, 30): print(f'>> {n * 5} ~ {9 / n:.3f} <<')"
    launch(lab, lines)
    [found] = ended(lab)["findings"]
    assert found["id"] == "no-progress"
    lab.configure(**yaml.safe_load(found["advice"].partition("hosts.yaml: ")[2]))
    progress = lab.launch(flags=["--wait", "--json"]).json["progress"]
    assert (progress["step"], progress["source"]) == (145, "pattern")


def test_every_metric_is_in_status_top_and_plot_and_outlives_the_log(lab):
    source = """
for n in range(1, 21):
    print(f"step={n}/20 loss={5 / n:.3f} grad_norm={n / 10}")
    if n % 5 == 0:
        print(f"step={n} val_loss={6 / n:.3f}")
"""
    launch(lab, source)
    status = ended(lab)
    assert status["metrics"].items() >= {"loss": 0.25, "grad_norm": 2.0, "val_loss": 0.3}.items()
    for command in ("status", "top"):
        assert "val_loss 0.3" in lab.run(command).out
    [record] = lab.file(".dflashctl/records").iterdir()
    wait_for((record / "metrics.json").exists)
    lab.file("train_tl.log").unlink()
    [curves] = lab.run("plot", "--json", "--metric", "VAL_LOSS").json["curves"]
    assert curves["metrics"]["val_loss"] == [[5, 1.2], [10, 0.6], [15, 0.4], [20, 0.3]]
    assert len(curves["loss"]) == 20
    refused = lab.run("plot", "--metric", "gradnorm", code=2).err
    assert "pick one of these: grad_norm, " in refused


def test_a_flood_is_skipped_by_commands_and_does_not_hold_up_stop(lab):
    """The supervisor is frozen, so that only the commands' own budget can end their reading."""
    lab.launch("steps:2", "hold", flags=["--wait"])
    [record] = lab.file(".dflashctl/records").iterdir()
    supervisor = json.loads((record / "run.json").read_text())["supervisor"]["pid"]
    os.kill(supervisor, signal.SIGSTOP)
    caught = 'Traceback (most recent call last):\n  File "a.py", line {0}, in f\nKeyError: {0}\n'
    block = "".join(map(caught.format, range(10_000)))
    with lab.file("train_tl.log").open("a") as log:
        log.writelines([block] * 500)
        log.write("step=77/9999 loss=1.5\nstep=78/9999 loss=1.4\n")
    for status in (lab.status(), lab.run("runs", "--json").json["runs"][0]):
        assert (status["progress"]["step"], kinds(status)) == (78, ["log-skipped"])
    lab.run("watch", "--timeout", "2", code=4)
    status = lab.run("stop", "--now", "--json").json
    assert (status["state"], status["progress"]["step"]) == ("stopped", 78)
    assert json.loads((record / "health.json").read_text())["skipped_at"]


# What the hook reports for a framework, without the seconds that importing one takes.
HOOKED = """
outbox = next(m for name, m in sys.modules.items() if name.endswith(".outbox")).outbox
def silent_steps(counter, first, last, total=None):
    for step in range(first, last + 1):
        outbox.step(counter, step, total)
        time.sleep(0.3)
"""
THREAD_DIES = "import threading, time; threading.Thread(target=lambda: 1 / 0).start()"
SEVERAL_PYTHONS = {
    "a thread of a quiet monitor dies": (
        "steps(1, 40, 40)",
        f"python3 -c 'import time; time.sleep(1); {THREAD_DIES}; time.sleep(3)' &>/dev/null & "
        "python3 own.py",
    ),
    "a thread dies in a sandbox whose output is shown": (
        f"steps(1, 5); subprocess.run(['python3', '-c', {THREAD_DIES!r}]); steps(6, 50, 50)",
        "python3 own.py",
    ),
    "a thread dies at the end of the first stage": (
        "(steps(1, 10), die('pin')) if sys.argv[1:] else (time.sleep(1), steps(1, 40, 40))",
        "python3 own.py first; python3 own.py",
    ),
    "a side loss that was logged first is NaN": (
        HOOKED + "outbox.logged(1, {'aux_loss': float('nan')}, 'aux_loss')\n"
        "for n in range(1, 9): outbox.logged(n, {'aux_loss': float('nan'), 'loss': 1.0}, 'loss')",
        "python3 own.py",
    ),
}


@pytest.mark.parametrize("case", SEVERAL_PYTHONS)
def test_what_befalls_another_python_or_loss_is_not_the_trainings_failure(lab, case):
    source, command = SEVERAL_PYTHONS[case]
    launch(lab, source, command=command)
    status = ended(lab)
    assert (status["state"], status["restarts"], kinds(status, "error")) == ("succeeded", 0, [])
    assert status["progress"]["loss"]


def test_a_probe_that_failed_quietly_is_not_the_cause(lab):
    source = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')"
    launch(lab, source, command="python3 -c 'import flash' 2>/dev/null; python3 own.py", restarts=0)
    assert kinds(ended(lab)) == ["cuda-oom"]


@pytest.mark.parametrize("steps", ["steps(1, 9, 99)", "silent_steps('logger', 1, 6)"])
def test_a_busy_stage_after_the_training_is_not_timed_by_its_steps(lab, steps):
    busy = "end = time.time() + 8\nwhile time.time() < end: time.sleep(0.001); sum(range(9999))"
    lab.write("evaluate.py", f"import time\n{busy}")
    launch(lab, HOOKED + steps, command="python3 own.py && python3 evaluate.py", stall_after=4)
    status = ended(lab)
    assert (status["state"], status["restarts"]) == ("succeeded", 0)


@pytest.mark.parametrize("fault", ["die('loader')", "outbox.logged(n, {'l': float('nan')}, 'l')"])
def test_a_second_stage_is_not_hidden_by_a_first_that_finished(lab, fault):
    first = "silent_steps('framework', 1, 3, 3); outbox.logged(3, {'loss': 1.0}, 'loss')"
    second = f"time.sleep(3); steps(1, 5, 99)\n    for n in range(8): {fault}\n    hold()"
    source = f"{HOOKED}if sys.argv[1:]:\n    {first}\nelse:\n    {second}"
    launch(lab, source, command="python3 own.py first; python3 own.py", restarts=0)
    assert lab.wait_for_state("degraded", seconds=30)["progress"]["step"] == 5


@pytest.mark.parametrize("command", ["python3 own.py; seq 9", "python3 own.py &>/dev/null & wait"])
def test_a_script_that_exits_0_does_not_hide_its_trainers_crash(lab, command):
    launch(lab, HOOKED + "silent_steps('optimizer', 1, 3); {}['key']", command=command, restarts=0)
    [found] = ended(lab)["findings"]
    assert (found["message"], found["evidence"]) == ("KeyError: 'key'", "observed")


def test_a_job_that_outlives_its_supervisor_is_judged_by_its_log(lab):
    source = """
silent_steps('framework', 1, 3, 99); outbox.logged(3, {'loss': 9.0}, 'loss')
steps(1, 3, 99); hold(); time.sleep(3); steps(4, 10, 99); time.sleep(600)
"""
    launch(lab, HOOKED + source)
    wait_for(lambda: lab.status()["metrics"].get("loss") == 9)
    [record] = lab.file(".dflashctl/records").glob("*/run.json")
    os.kill(json.loads(record.read_text())["supervisor"]["pid"], signal.SIGKILL)
    lab.release_job()
    lab.wait_for_log("step=10/")
    for status in (lab.status(), lab.run("stop", "--json").json):
        progress = status["progress"]
        assert (progress["step"], progress["loss"], status["metrics"]["loss"]) == (10, 0.5, 0.5)


def test_a_secret_in_a_metrics_name_is_stored_nowhere(lab):
    lab.env["TOKEN"] = "hunter_two_abc"
    source = "for n in range(1, 9): print(f'step={n} loss={5 / n} {os.environ[\"KEY\"]}_acc=0.{n}')"
    launch(lab, source, env={"KEY": "${TOKEN}"})
    [record] = lab.file(".dflashctl/records").iterdir()
    wait_for((record / "metrics.json").exists)
    assert not [path for path in record.glob("*.json") if "hunter_two" in path.read_text()]


def test_a_helper_that_outlives_a_job_with_no_steps_does_not_get_it_run_again(lab):
    launch(lab, "time.sleep(1)", command="sleep 600 > gpu.csv & python3 own.py", stall_after=3)
    status = ended(lab)
    assert (status["state"], status["restarts"]) == ("succeeded", 0)


def test_a_background_job_that_is_still_starting_is_no_leftover(lab):
    lab.write("slow.py", "import time; time.sleep(6)")
    source = "steps(1, 10) if sys.argv[1:] else (__import__('slow'), steps(1, 20, 20))"
    launch(lab, source, command="python3 own.py & python3 own.py short")
    status = ended(lab)
    assert (status["progress"]["step"], kinds(status)) == (20, [])


def test_a_sandbox_beside_a_hooked_trainer_never_degrades_it(lab):
    """One sandbox has ended, and its output is quoted. Others, without the hook, come and go."""
    source = f"""
def sandboxes():
    while True:
        subprocess.Popen(['python3', '-I', '-c', 'import time; time.sleep(1)'])
        time.sleep(0.5)
silent_steps('optimizer', 1, 3)
threading.Thread(target=sandboxes, daemon=True).start()
print(subprocess.getoutput({f"python3 -c {THREAD_DIES!r}"!r}))
time.sleep(1); print(QUOTE); time.sleep(1); print('quoted'); hold()
"""
    launch(lab, HOOKED + source)
    lab.wait_for_log("quoted")
    assert lab.wait_for_state("running", seconds=20)["restarts"] == 0


def test_two_trainings_in_one_job_do_not_mix_their_curves(lab):
    source = """
for n in range(1, 21):
    outbox.step('optimizer', n)
    outbox.logged(n + int(sys.argv[1]), {'loss': 1.0}, 'loss')
    time.sleep(0.2)
"""
    launch(lab, HOOKED + source, command="python3 own.py 0 & python3 own.py 100 & wait")
    ended(lab)
    [curves] = lab.run("plot", "--json").json["curves"]
    assert max(step for step, _ in curves["loss"]) <= 240


def test_many_and_odd_metrics_crowd_out_no_evaluation_and_keep_the_json_strict(lab):
    source = """
odd = {'two\\nlines': 1.0, 'huge': 1.7e308, 'tokens_per_s': 5.0, 'loss': 2.0}
for _ in range(2):
    outbox.logged(1, odd | {f'layer{n}/norm': 1.0 for n in range(300)}, 'loss')
outbox.logged(1, {'val_accuracy': 0.5}, None)
"""
    launch(lab, HOOKED + source)
    ended(lab)
    [row] = re.findall(r"  metrics .*", lab.run("status").out)
    assert "val_accuracy 0.5" in row
    assert "two lines 1" in row
    plotted = lab.run("plot", "--json", "--metric", "tokens_per_s").out
    assert json.loads(plotted, parse_constant=pytest.fail)["curves"][0]["tokens_per_s"] == [[1, 5]]

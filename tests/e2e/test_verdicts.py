"""What `status`, `diagnose` and `stacks` say of jobs that really fail, hang or get killed."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from tests.rig.kinds import in_container
from tests.rig.notices import kinds
from tests.rig.waiting import wait_for

RIG = Path(__file__).parents[1] / "rig"


def innermost(processes):
    """Thread name: the function that it is in."""
    threads = [thread for process in processes for thread in process["threads"]]
    return {
        thread["name"]: thread["frames"][0]["function"].rpartition(".")[2]
        for thread in threads
        if thread["frames"]
    }


@in_container
def test_three_dead_threads_are_named_with_both_causes_and_the_next_steps(lab):
    shutil.copy(RIG / "dying_threads.py", lab.project)
    lab.configure(command="python dying_threads.py", python=sys.executable)
    lab.launch()
    watch = lab.start("watch", "--until", "step=")
    wait_for(lambda: "ready" in watch.out, 180)
    lab.release_job()

    assert "Traceback (most recent call last):" in watch.finish(code=1).out

    wait_for(lambda: lab.log().count("Exception in thread") == 3)
    status = lab.status()
    assert status["state"] == "degraded"
    assert {found["thread"]: found["id"] for found in status["findings"]} == {
        "drafter-1": "fx-trace-race",
        "drafter-2": "fx-trace-race",
        "target-2": "cuda-oom",
    }
    text = lab.run("status", code=1).out
    for words in ("drafter-1, drafter-2: fx-trace-race", "target-2: cuda-oom"):
        assert words in text
    for next_step in ("trainer.fx_patch", "token budget"):
        assert text.count(next_step) == 1


@in_container
def test_by_its_own_pace_a_deadlock_is_a_stall_and_a_quiet_start_and_pauses_are_not(lab):
    """The quiet start outlasts the minute that the deadlock gets, and the pauses 30 steps."""
    lab.configure(notify="cat >>~/notices")
    healthy = ["sleep:65", *["steps:8", "sleep:3"] * 3, "exit:0"]
    lab.launch(*healthy, tag="healthy", flags=["--session", "side"])
    lab.launch("steps:10", "deadlock")

    watched = lab.run("watch", "--tag", "tl", code=1).err

    assert "tl: stalled" in watched
    assert "after step 10" in watched
    for thread, code in (("update-0", "optimizer.acquire()"), ("save-0", "weights.acquire()")):
        assert code in watched.partition(f"  {thread} (sleeping)\n")[2].splitlines()[0]
    lab.run("watch", "--tag", "healthy")
    notices = lab.file("/root/notices")
    wait_for(lambda: "succeeded" in notices.read_text())
    told = [json.loads(line) for line in notices.read_text().splitlines()]
    assert sorted((n["tag"], n["state"]) for n in told) == [
        ("healthy", "succeeded"),
        ("tl", "stalled"),
    ]
    assert lab.alive(lab.pids()[0])


def test_a_run_that_moves_again_is_running_again_and_keeps_its_stacks(lab):
    lab.configure(stall_after="2s")
    lab.launch("steps:3", "hold", flags=["--wait"], code=None)
    assert kinds(lab.wait_for_state("stalled")) == ["stalled"]
    lab.release_job()
    assert lab.wait_for_state("running")["stacks"] == []
    lab.run("stop")
    saved = lab.run("stacks", "--json").json
    assert (saved["saved"], innermost(saved["processes"])) == (True, {"MainThread": "hold"})


@pytest.mark.parametrize(
    ("settings", "source"),
    [
        ({}, "hook"),
        ({"python_hook": False}, "py-spy"),
        ({"python_hook": False, "python": "/usr/bin/python3"}, "kernel"),
    ],
)
@in_container
def test_stacks_shows_each_thread_and_leaves_the_job_alive(lab, settings, source):
    lab.configure(**{"python": sys.executable, **settings})
    lab.launch("deadlock")
    wait_for(lambda: lab.pids() and len(lab.sh(f"ls /proc/{lab.pids()[0]}/task").split()) >= 3)

    def deadlocked():
        [process] = lab.run("stacks", "--json").json["processes"]
        assert process["source"] == source
        wanted = {"update-0": "update", "save-0": "save"}.items()
        return len(process["threads"]) == 3 and (
            source == "kernel" or innermost([process]).items() >= wanted
        )

    wait_for(deadlocked)
    assert ("pip install py-spy" in lab.run("stacks").out) == (source == "kernel")
    assert lab.status()["state"] == "running"


STUCK = """
import multiprocessing, re, time
def work():
    print("worker")
    time.sleep(600)
def hold_the_gil():
    print("holding")
    re.match("(a+)+$", "a" * 99 + "!")
multiprocessing.get_context("fork").Process(target=work).start()
hold_the_gil()
"""


@in_container
def test_stacks_of_a_forked_worker_and_of_a_thread_that_keeps_the_gil(lab):
    lab.write("stuck.py", STUCK)
    lab.configure(command="nice python3 stuck.py", python="/usr/bin/python3")
    lab.launch()
    wait_for(lambda: "worker" in lab.log() and "holding" in lab.log())
    processes = lab.run("stacks", "--json").json["processes"]
    assert [(p["source"], *innermost([p]).values()) for p in processes] == [
        ("faulthandler", "match"),
        ("hook", "work"),
    ]
    assert lab.status()["state"] == "running"


def test_the_hook_hides_no_sitecustomize_and_leaves_the_path_as_it_was(lab):
    lab.write("own/sitecustomize.py", "print('own sitecustomize')")
    show = "import sys; print([entry for entry in sys.path if 'agents' in entry])"
    lab.configure(command=f'python3 -c "{show}"', env={"PYTHONPATH": "own"})
    lab.launch(flags=["--wait"])
    assert lab.log() == "own sitecustomize\n[]\n"


def test_a_main_thread_that_dies_while_another_keeps_the_process_alive(lab):
    lab.launch("linger", "raise:no data", code=None)
    [found] = lab.wait_for_state("degraded", seconds=45)["findings"]
    assert (found["id"], found["thread"]) == ("exception", "MainThread")
    assert found["message"] == "RuntimeError: no data"


def test_a_loss_that_stays_nan_is_degraded_until_it_is_finite_again(lab):
    lab.launch(*(f"say:step={n} loss=nan" for n in range(20, 26)), "hold", code=None)
    assert kinds(lab.wait_for_state("degraded")) == ["diverged"]
    lab.release_job()
    lab.wait_for_state("running")


def test_diagnose_names_the_signal_and_who_else_holds_the_card(lab):
    lab.set_gpus(gpus=[{"index": 0, "memory.used": 9000}, {"index": 1, "memory.used": 7000}])
    lab.configure(command='ulimit -c 0; exec python3 job.py "$@"')
    lab.launch("steps:1", "signal:SIGSEGV", flags=["--wait", "--gpus", "1"], code=None)
    lab.wait_for_state("failed")
    report = lab.run("diagnose", "--json", code=1).json
    assert [(found["id"], found["message"]) for found in report["findings"]] == [
        ("crashed", "the job was ended by SIGSEGV"),
        (
            "gpu-shared",
            "GPU 1 has 7000 MiB in use, and is held by a process that cannot be seen from here",
        ),
    ]
    assert report["progress"]["step"] == 1


@in_container
def test_diagnose_names_another_run_on_the_card_and_a_broken_driver(lab):
    lab.set_gpus(gpus=[{"index": 0, "memory.used": 9000}])
    lab.launch("open:/dev/nvidia0", flags=["--wait"])
    assert "nothing is wrong" in lab.run("diagnose").out
    lab.launch("open:/dev/nvidia0", tag="side", flags=["--wait", "--session", "side"])
    assert f"job.py (pid {lab.pids('side')[0]}, tag side)" in lab.run("diagnose", "-t", "tl").out
    lab.set_gpus(exit=18, says="Failed to initialize NVML: Driver/library version mismatch")
    assert kinds(lab.run("diagnose", "--json").json) == ["driver-mismatch"]


@in_container
def test_a_full_disk_is_named_though_the_log_could_not_say_so(lab):
    lab.sh("mount -t tmpfs -o size=20m tmpfs /workspace")
    lab.configure(command="yes 2>/dev/null")
    lab.launch(code=None)
    assert kinds(lab.wait_for_state("failed")) == ["disk-full"]


@in_container
def test_a_full_dev_shm_is_named(lab):
    lab.sh("mount --options-mode ignore -o remount,size=1m /dev/shm")
    lab.write("share.py", "import torch\ntorch.zeros(10**6).share_memory_()")
    lab.configure(command="python share.py", python=sys.executable)
    assert kinds(lab.launch(flags=["--wait", "--json"], code=1).json)[0] == "shm-full"


@in_container
@pytest.mark.parametrize("orderly", [False, True])
def test_after_a_reboot_the_run_is_lost(lab, orderly):
    lab.configure(restarts=3)
    lab.launch(flags=["--wait"])
    if orderly:
        lab.sh("trap '' TERM; kill -TERM -1")  # as the container's init would
        wait_for(lambda: list(lab.file(".dflashctl").rglob("outcome.json")))
    lab.pve.reboot_container()
    status = lab.run("status", "--json", code=1).json
    assert (status["state"], kinds(status)) == ("lost", ["lost"])
    assert "has restarted" in status["findings"][0]["message"]


def test_a_pattern_of_the_users_own_counts_as_progress(lab):
    lab.configure(progress_pattern=r"update (?P<step>\d+) nll (?P<loss>\S+)")
    launched = lab.launch("say:update 7 nll 2.5", "hold", flags=["--wait", "--json"]).json
    assert (launched["progress"]["step"], launched["progress"]["loss"]) == (7, 2.5)
    here = lab.run("diagnose", "--json", str(lab.file("train_tl.log"))).json
    assert here["progress"]["step"] == 7


def test_records_of_format_1_still_open(lab):
    """format-1/ is a workspace as the first dflashctl left it, after one of its threads died."""
    shutil.copytree(Path(__file__).with_name("format-1"), lab.workspace)
    Path(lab.workspace, "private").rename(Path(lab.workspace, ".dflashctl"))
    status = lab.run("diagnose", "--json", code=1).json
    assert (status["state"], status["progress"]["step"]) == ("failed", 2)
    assert [(f["id"], f["thread"], f["line"]) for f in status["findings"]] == [
        ("cuda-oom", "target-0", 3)
    ]
    assert lab.run("plot", "--json").json["curves"][0]["loss"] == [[1, 5.0], [2, 4.0]]
    lab.launch("exit:0", flags=["--wait"])
    assert [run["state"] for run in lab.run("runs", "--json").json["runs"]] == [
        "succeeded",
        "failed",
    ]

"""An end that nobody asked for: a shutdown, a stranger's SIGTERM, or the OOM killer's aftermath."""

import sys

import pytest

from tests.rig.kinds import in_container, on, under_systemd
from tests.rig.notices import RECORD, kinds, notices
from tests.rig.waiting import wait_for

# It counts its signals, takes `sys.argv[1]` seconds to save, and exits 0 as Lightning does.
SAVER = """
import itertools, os, signal, sys, time
def note(*_):
    os.write(1, b"got SIGTERM\\n")
    asked.append(time.monotonic())
asked = []
signal.signal(signal.SIGTERM, note)
print("pid", os.getpid())
for step in itertools.count(1):
    if asked:
        break
    print(f"step={step}/9999 loss=1.0")
    time.sleep(0.1)
while time.monotonic() < asked[0] + float(sys.argv[1]):
    time.sleep(0.05)
print("saved")
"""
SUPERVISOR = "$(tmux display -p -t =train: '#{pane_pid}')"
TORCHRUN = "python -m torch.distributed.run --nproc-per-node 2 --master-port 29731 saver.py"


def start_saver(lab, seconds=2, command="python3 saver.py", **settings):
    lab.write("saver.py", SAVER)
    lab.configure(command=command, notify=RECORD, **settings)
    lab.launch(str(seconds), flags=["--wait"])


def assert_saved_after_one_signal(lab):
    lab.wait_for_log("saved")
    assert lab.log().count("got SIGTERM") == 1


@on("container-systemd", "ssh-systemd")
def test_a_shutdown_loses_the_run_and_its_queue_after_one_sigterm(lab):
    start_saver(lab, restarts=3, python_hook=False)
    lab.launch("0", tag="next", flags=["--after"])

    lab.pve.shut_down_container()

    assert_saved_after_one_signal(lab)
    [notice] = notices(lab)
    assert notice["state"] == "lost"
    assert "the host is shutting down" in notice["text"]
    assert "tmux" not in notice["text"]
    lab.pve.start_container()
    status = lab.run("status", "--tag", "tl", "--json", code=1).json
    assert (status["state"], kinds(status)) == ("lost", ["lost"])
    assert "a shutdown ended the run" in status["findings"][0]["message"]
    assert (lab.status("--tag", "next")["state"], lab.log("next")) == ("lost", "")


@under_systemd
def test_a_run_that_a_stranger_ended_is_not_lost_by_a_later_reboot(lab):
    start_saver(lab, 0)
    lab.sh(f"kill {SUPERVISOR}")
    lab.wait_for_state("failed")
    lab.pve.reboot_from_inside()
    assert kinds(lab.status()) == ["terminated"]
    assert lab.run("resume", "--json").json["resumed"] == []


@in_container
@pytest.mark.parametrize(
    ("targets", "hook"),
    [(SUPERVISOR, True), (f"{SUPERVISOR} JOB", True), ("JOB", True), ("-1", False)],
    ids=["the supervisor", "each Python", "the job", "everything"],
)
def test_a_strangers_sigterm_fails_the_run_and_is_not_repeated(lab, targets, hook):
    start_saver(lab, python_hook=hook)
    lab.sh(f"trap '' TERM; kill -TERM {targets.replace('JOB', lab.pids()[0])}")

    assert "a SIGTERM that dflashctl did not send" in lab.run("watch", code=1).err
    assert_saved_after_one_signal(lab)
    assert [(n["state"], kinds(n)) for n in notices(lab, 1)] == [("failed", ["terminated"])]


def test_it_is_named_while_the_job_still_saves(lab):
    start_saver(lab, 600, stop_timeout=600)
    lab.sh(f"kill {SUPERVISOR}")
    assert kinds(lab.wait_for_state("failed")) == ["terminated"]
    assert notices(lab, 1)[0]["state"] == "failed"
    assert lab.alive(lab.pids()[0])
    stop = lab.start("stop")
    wait_for(lambda: "to save and exit" in stop.err)
    assert lab.log().count("got SIGTERM") == 1
    lab.run("stop", "--now")


def test_a_later_stage_does_not_hide_a_training_that_was_cut_short(lab):
    start_saver(lab, 0, 'python3 saver.py "$@" && python3 job.py exit:0')
    lab.sh(f"kill {lab.pids()[0]}")
    assert kinds(lab.wait_for_state("failed")) == ["terminated"]


@on("ssh-systemd")
def test_torchruns_workers_get_one_sigterm_from_a_stop_and_save_at_a_shutdown(lab):
    def start():
        start_saver(lab, 2, TORCHRUN, python=sys.executable)
        wait_for(lambda: lab.log().count("step=2/") == 2)

    start()
    lab.run("stop")
    assert (lab.log().count("got SIGTERM"), lab.log().count("saved")) == (2, 2)
    start()
    lab.pve.shut_down_container()
    assert lab.log().count("saved") == 2


def test_a_job_that_dies_of_sigterm_is_named_too(lab):
    status = lab.launch("signal:SIGTERM", flags=["--wait", "--json"], code=1).json
    assert (status["exit_code"], kinds(status)) == (143, ["terminated"])


@pytest.mark.parametrize(
    "command",
    [
        "timeout --preserve-status 2 bash -c 'trap : TERM; python3 saver.py 0'",
        'python3 saver.py "$@" >/dev/null & python3 job.py steps:9 exit:0; kill $!; wait',
    ],
    ids=["a time limit", "a helper"],
)
def test_the_commands_own_sigterm_is_no_failure(lab, command):
    start_saver(lab, 0, command)
    assert "succeeded" in lab.run("watch").err


@pytest.mark.parametrize("how", ["send-keys -t =train: C-c", "kill-session -t =train:"])
def test_ctrl_c_in_the_pane_and_kill_session_stay_clean_stops(lab, how):
    start_saver(lab, 0)
    lab.sh(f"tmux {how}")
    assert kinds(lab.wait_for_state("stopped")) == ["interrupted"]
    assert_saved_after_one_signal(lab)
    assert lab.run("resume", "tl", "--json").json["resumed"] == []


@in_container
@pytest.mark.parametrize("victim", ["the job", "a worker"])
def test_an_oom_kill_outranks_the_sigterm_that_follows_it(lab, victim):
    def count_kills(number):
        for name in ("memory.events", "memory/memory.oom_control"):
            lab.put(f"/sys/fs/cgroup/{name}", f"oom_kill {number}\n")

    count_kills(0)
    start_saver(lab, 0)
    count_kills(1)
    kill = f"kill -KILL {lab.pids()[0]};" if victim == "the job" else ""
    lab.sh(
        f"trap '' TERM; {kill} kill -TERM -1"
    )  # as systemd stops a scope whose OOMPolicy is stop

    status = lab.wait_for_state("failed")
    assert kinds(status) == ["killed"]
    assert "1 OOM kill" in status["findings"][0]["message"]
    wait_for(lambda: notices(lab))
    lab.pve.reboot_container()
    assert lab.status()["state"] == "failed"

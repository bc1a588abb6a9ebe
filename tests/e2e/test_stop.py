import json

from tests.rig.kinds import here_and_in_container, in_container
from tests.rig.waiting import wait_for


def supervisor(lab):
    return lab.sh("tmux list-panes -t =train: -F '#{pane_pid}'").strip()


def test_nothing_to_stop_is_no_error_but_a_wrong_tag_is(lab):
    assert lab.run("stop", "--json").json["stopped"] is False
    assert "nothing was launched" in lab.run("status", code=2).err
    lab.launch()
    assert "these tags have runs: tl" in lab.run("stop", "--tag", "lt", code=2).err
    assert "no run has used the session trian" in lab.run("stop", "--session", "trian", code=2).err
    assert lab.status()["state"] == "running"


def test_a_job_that_ignores_sigterm_is_killed_after_the_timeout(lab):
    lab.launch("stubborn", flags=["--wait"])
    lab.configure(stop_timeout="1s")
    assert "killing python3 job.py: still alive 1s after SIGTERM" in lab.run("stop").err
    assert not lab.alive(lab.pids()[0])


def test_now_skips_the_checkpoint(lab):
    lab.launch("checkpoint", flags=["--wait"])
    lab.launch("checkpoint", flags=["--wait", "--now"])
    assert lab.run("stop", "--now", "--json").json["state"] == "stopped"
    assert not lab.file("runs/tl/checkpoint").exists()


def test_now_on_launch_does_not_shorten_the_new_runs_own_timeout(lab):
    lab.launch("checkpoint", flags=["--wait", "--now"])
    lab.sh("tmux kill-session -t =train:")
    wait_for(lambda: lab.status()["state"] == "stopped")
    assert lab.file("runs/tl/checkpoint").exists()


def test_now_cuts_short_another_stop(lab):
    lab.configure(stop_timeout="1h")
    lab.launch("checkpoint:held", flags=["--wait"])
    patient = lab.start("stop")
    lab.wait_for_log("saving")
    lab.run("stop", "--now")
    assert "tl: stopped" in patient.finish().out


def test_a_job_piped_through_tee_can_still_print_while_it_saves(lab):
    lab.configure(command='python3 job.py "$@" 2>&1 | tee copy.log')
    lab.launch("checkpoint", flags=["--wait"])
    lab.run("stop")
    assert lab.file("runs/tl/checkpoint").exists()
    assert "still saving" in lab.log()


@here_and_in_container
def test_a_job_outlives_its_supervisor(lab):
    lab.launch("checkpoint", "hold", "thread:drafter-0")
    lab.sh(f"kill -9 {supervisor(lab)}")
    status = lab.status()
    assert (status["state"], status["findings"][0]["id"]) == ("running", "unsupervised")

    lab.release_job()
    lab.wait_for_log("step=")
    assert lab.status()["state"] == "degraded"
    assert lab.run("stop", "--json").json["state"] == "stopped"
    assert lab.file("runs/tl/checkpoint").exists()


def test_a_run_whose_processes_vanish_is_lost(lab):
    lab.launch(flags=["--wait"])
    lab.sh(f"kill -9 {supervisor(lab)} {lab.pids()[0]}")
    assert lab.run("status", "--json", code=1).json["state"] == "lost"
    assert lab.launch(flags=["--json"]).json["state"] == "running"


def test_a_killed_job_says_so(lab):
    lab.launch(flags=["--wait"])
    lab.sh(f"kill -9 {lab.pids()[0]}")
    lab.run("watch", code=1)
    status = lab.status()
    assert (status["exit_code"], status["findings"][0]["id"]) == (137, "killed")


def test_a_reused_pid_is_never_signalled(lab):
    lab.launch("exit:0", flags=["--wait"])
    bystander = lab.sh("sh -c 'sleep 600 & wait' >/dev/null 2>&1 & echo $!").strip()
    [file] = lab.file(".dflashctl/records").glob("*/run.json")
    record = json.loads(file.read_text())
    record["supervisor"]["pid"] = int(bystander)
    file.write_text(json.dumps(record))
    assert lab.run("stop", "--json").json["stopped"] is False
    assert lab.alive(bystander)


@in_container
def test_the_new_run_waits_for_the_old_ones_gpu_memory(lab):
    lab.set_gpus(gpus=[{"index": 0, "memory.used": 70000}, {"index": 1, "memory.used": 50000}])
    lab.launch("open:/dev/nvidia0", flags=["--wait"])
    launch = lab.start("launch", "--tag", "next")

    wait_for(lambda: "waiting for GPU memory to be released: 70000 MiB on GPU 0\n" in launch.err)
    assert lab.log("next") == ""
    lab.set_gpus(gpus=[{"index": 0, "memory.used": 3}, {"index": 1, "memory.used": 50000}])

    assert "something else holds" not in launch.finish().err


@in_container
def test_gpu_memory_that_stays_is_named(lab):
    lab.set_gpus(gpus=[{"index": 0, "memory.used": 70000}])
    lab.launch("open:/dev/nvidia0", flags=["--wait"])
    assert "something else holds 70000 MiB on GPU 0" in lab.run("stop").err


LOADER = """
import signal, sys, time
from torch.utils.data import DataLoader
asked = []
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
for step, _ in enumerate(DataLoader(range(10**6), num_workers=1)):
    print(f"step={step}")
    time.sleep(0.05)
    if asked:
        time.sleep(0.5)
        open("checkpoint", "w").close()
        sys.exit()
"""


def test_a_jobs_data_workers_live_while_it_saves(lab):
    lab.write("loader.py", LOADER)
    lab.configure(command="python3 loader.py")
    lab.launch(flags=["--wait"])
    assert "killing" not in lab.run("stop").err
    assert lab.file("runs/tl/checkpoint").exists()


def test_an_exception_while_saving_is_reported(lab):
    lab.launch("checkpoint", flags=["--wait"])
    lab.file("runs/tl/checkpoint").mkdir()
    assert "warning: missing-file: IsADirectoryError" in lab.run("stop").out

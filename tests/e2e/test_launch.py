import json
import sys
from pathlib import Path

import pytest

from tests.rig.kinds import here_and_in_container, in_container
from tests.rig.waiting import wait_for

SECRET = "hf_s3cr3t_t0k3n"


def test_launch_names_the_release_and_the_local_files_that_differ(lab):
    assert "nothing is deployed" in lab.run("launch", "--tag", "tl", code=2).err
    release = lab.run("deploy", "--json").json["release"]
    assert "the first launch needs a tag" in lab.run("launch", code=2).err
    same = lab.run("launch", "--tag", "tl", "--", "exit:0").err
    assert f"release {release}, deployed " in same
    assert "differ" not in same
    lab.write("notes.txt", "")
    assert "local files differ from it: notes.txt" in lab.run("launch", "--", "exit:0").err


def test_wait_returns_at_the_first_progress_line(lab):
    lab.run("deploy")
    launch = lab.start("launch", "--tag", "tl", "--wait", "--json", "--", "hold")
    wait_for(lambda: (lab.status().get("seconds") or 0) > 3)
    assert launch.process.poll() is None
    lab.release_job()
    assert launch.finish().json["progress"]["step"] >= 1


@pytest.mark.parametrize(
    ("end", "code", "state"), [("exit:0", 0, "succeeded"), ("exit:7", 1, "failed")]
)
def test_wait_returns_at_the_end(lab, end, code, state):
    assert lab.launch(end, flags=["--wait", "--json"], code=code).json["state"] == state


def test_exit_0_after_a_dead_thread_is_a_failure(lab):
    lab.launch("thread:target-0", "exit:0", code=1)
    status = wait_for(lambda: (s := lab.status())["state"] != "degraded" and s)
    assert (status["state"], status["exit_code"]) == ("failed", 0)


def test_a_failed_command_takes_its_workers_with_it(lab):
    lab.launch("strays", "exit:3", flags=["--wait"], code=1)
    wait_for(lambda: not any(map(lab.alive, lab.pids())))
    assert lab.status()["exit_code"] == 3


def test_a_script_may_put_its_job_in_the_background(lab):
    lab.configure(command='nohup python3 job.py "$@" &')
    assert lab.launch("hold", "exit:5", flags=["--json"]).json["state"] == "running"
    lab.release_job()
    lab.run("watch", code=1)
    assert lab.status()["exit_code"] == 5


def test_arguments_are_the_command_when_there_is_none(lab):
    lab.configure(command=None)
    assert "has no `command`" in lab.launch(code=2).err
    lab.launch("python3", "job.py", "say:a b", "exit:0", flags=["--wait"])
    assert "a b\n" in lab.log()


@here_and_in_container
def test_the_jobs_environment(lab):
    lab.env["FROM_LAPTOP"] = "laptop"
    lab.configure(python=sys.executable, env={"A": "${FROM_LAPTOP}-${UNSET:-default}"})
    names = ["A", "DFLASHCTL_TAG", "PYTHONUNBUFFERED", "CUDA_VISIBLE_DEVICES", "HOME", "PATH"]
    names += ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]
    lab.launch(*(f"env:{name}" for name in names), "exit:0", flags=["--gpus", "2,3", "--wait"])
    assert lab.log().splitlines()[1:6] == [
        "A=laptop-default",
        "DFLASHCTL_TAG=tl",
        "PYTHONUNBUFFERED=1",
        "CUDA_VISIBLE_DEVICES=2,3",
        f"HOME={lab.scratch}",
    ]
    assert f"PATH={Path(sys.executable).parent}:" in lab.log()
    assert "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=60\n" in lab.log()


@here_and_in_container
def test_a_secret_reaches_the_job_and_nothing_else(lab):
    lab.env["TOKEN"] = SECRET
    lab.configure(env={"HF_TOKEN": "${TOKEN}"})
    outputs = [lab.launch("env:HF_TOKEN", "hold", "leak:HF_TOKEN")]
    lab.wait_for_log(f"HF_TOKEN={SECRET}")
    del lab.env["TOKEN"]
    visible = lab.sh(
        "cat /proc/[0-9]*/cmdline; tmux show-env -g; tmux show-env -t train; tmux capture-pane -p",
        check=False,
    )
    assert "HF_TOKEN=***" in visible
    lab.env["TOKEN"] = SECRET
    lab.release_job()
    outputs += [lab.run("watch", code=1), lab.run("status", "--json", code=1)]

    assert "ValueError" in outputs[-1].out
    records = [path.read_bytes() for path in lab.file(".dflashctl").rglob("*.json")]
    assert b"ValueError" in b"".join(records)
    everything = [visible, str(records), *(result.out + result.err for result in outputs)]
    assert [text for text in everything if SECRET in text] == []


REFUSALS = [
    ({"python": "/opt/none/python"}, [], 3, "interpreter /opt/none/python is not on the host"),
    ({"python": "/bin/false"}, [], 3, "interpreter /bin/false does not run"),
    ({"env": {"A": "${UNSET}"}}, [], 2, "needs the variable UNSET"),
    ({"command": "echo 'open"}, [], 2, "bash cannot read `command`"),
    ({"links": {"data": "/no/such"}}, [], 2, "points to /no/such"),
    ({"links": {"job.py": "/usr"}}, [], 2, "would hide job.py"),
    ({"copy_to": "job.py/inner"}, [], 3, "is not a folder"),
    ({"copy_to": "."}, [], 2, "holds the project's"),
    ({}, ["--gpus", "1"], 2, "--gpus names 1, and the host has 0"),
    ({}, ["exp2"], 2, "unexpected argument 'exp2'"),
    ({"command": "python3 job.py | tee x"}, ["--", "a"], 2, "where its arguments go"),
    ({"command": "python3 job.py &"}, ["--", "a"], 2, "where its arguments go"),
    ({"command": "python3 job.py # note"}, ["--", "a"], 2, "where its arguments go"),
    ({}, ["--gpus", "one"], 2, "not a list of GPUs"),
    ({}, ["--session", "a.b"], 2, "cannot name a tmux session"),
    ({}, ["--tag", "../up"], 2, "cannot be a tag"),
]


def test_a_refused_launch_stops_nothing(lab):
    lab.set_gpus(gpus=[{"index": 0}])
    before, sound = lab.launch(flags=["--json"]).json["run"], dict(lab.settings)
    for settings, flags, code, said in REFUSALS:
        lab.settings = dict(sound)
        lab.configure(**settings)
        assert said in lab.run("launch", *flags, code=code).err
        status = lab.status()
        assert (status["run"], status["state"]) == (before, "running"), said


@in_container
def test_a_full_disk_refuses_a_launch_and_still_lets_a_run_stop(lab):
    lab.sh("mount -t tmpfs -o size=20m tmpfs /workspace")
    lab.launch("hold")
    lab.sh("cat /dev/zero > /workspace/filler", check=False)
    assert "the disk at /workspace/runs/tl has 0 B free" in lab.run("launch", code=3).err
    status = lab.status()
    assert (status["state"], status["findings"][0]["id"]) == ("running", "disk-full")
    assert lab.run("stop", "--json").json["state"] == "stopped"


def test_a_second_session_runs_beside_the_first(lab):
    lab.launch(tag="a")
    lab.launch("env:CUDA_VISIBLE_DEVICES", tag="b", flags=["--session", "side", "--gpus", "1"])
    assert "pick one with --tag or --session" in lab.run("stop", code=2).err

    again = lab.run("launch", "--json", "--", "env:CUDA_VISIBLE_DEVICES").json
    assert (again["tag"], again["session"]) == ("b", "side")
    lab.wait_for_log("CUDA_VISIBLE_DEVICES=1", tag="b")

    assert lab.run("stop", "--session", "side", "--json").json["tag"] == "b"
    assert lab.status("--tag", "a")["state"] == "running"


def test_a_tag_has_one_live_run_across_sessions(lab):
    lab.launch()
    [old] = lab.pids()
    lab.launch(flags=["--session", "side"])
    assert not lab.alive(old)
    assert lab.sh("tmux ls -F '#S'").split() == ["side"]


def test_a_long_healthy_run_of_another_tag_takes_a_confirmation(lab):
    lab.launch("say:step=1 loss=2.0", "hold", tag="week")
    snapshot = wait_for(
        lambda: next(
            (
                f
                for f in lab.file(".dflashctl").rglob("health.json")
                if '"step": 1' in f.read_text()
            ),
            None,
        )
    )
    record = json.loads(snapshot.read_text())
    record["first_progress"] -= 31 * 60
    snapshot.write_text(json.dumps(record))

    refused = lab.launch(tag="quick", code=1).err

    assert "runs week, which is healthy and has made progress for over 30 minutes" in refused
    assert lab.status()["state"] == "running"
    lab.launch(tag="quick", flags=["--force"])
    assert lab.status("--tag", "week")["state"] == "stopped"


def test_a_tmux_config_cannot_end_the_session_or_keep_it(lab):
    lab.put(f"{lab.home}/.tmux.conf", "set -g destroy-unattached on\nset -g remain-on-exit on\n")
    assert lab.launch(flags=["--json"]).json["state"] == "running"
    lab.run("stop")
    wait_for(lambda: lab.sh("tmux ls", check=False) == "")


def test_a_crash_behind_tee_is_a_failure(lab):
    lab.configure(command="python3 job.py import:nothing 2>&1 | tee copy.log")
    assert "No module named" in lab.launch(flags=["--wait"], code=1).out


def test_a_crash_that_a_script_hides_is_a_warning(lab):
    lab.configure(command="python3 job.py import:nothing; echo done")
    assert "warning: missing-module: ModuleNotFoundError" in lab.launch(flags=["--wait"]).out


def test_a_helper_that_the_script_ends_is_no_failure(lab):
    helper = 'trap \\"sleep 0.3; trap - TERM; kill \\$\\$\\" TERM; while :; do sleep 0.05; done'
    lab.configure(command=f'bash -c "{helper}" & sleep 0.3; kill $!')
    assert lab.launch(flags=["--wait", "--json"]).json["state"] == "succeeded"


def test_output_that_goes_to_another_file_is_pointed_out(lab):
    lab.configure(command="python3 job.py > own.log 2>&1")
    lab.launch()
    [finding] = lab.status()["findings"]
    assert f"watch --tag tl --log {lab.workspace}/runs/tl/own.log" in finding["advice"]


def test_relaunching_a_side_job_keeps_it_at_the_side(lab):
    lab.launch(tag="main")
    lab.launch(tag="side", flags=["--session", "side", "--gpus", "1"])
    lab.launch("env:CUDA_VISIBLE_DEVICES", tag="side", flags=["--wait"])
    assert "CUDA_VISIBLE_DEVICES=1" in lab.log("side")
    assert lab.status("--tag", "main")["state"] == "running"

"""The main loop, the same on every kind of host and both transports."""

import json
import signal

from tests.rig.kinds import EVERY_HOST, on, on_both_transports, on_every_host, on_three_hosts
from tests.rig.waiting import wait_for

CARD = {"index": 0, "name": "NVIDIA RTX 6000", "memory.used": 10, "memory.total": 49140}
AWKWARD = 'it\'s "$(touch pwned)" `id`; && \\ é☃ -rf\nsecond line'


@on(*EVERY_HOST, "container-privileged")
def test_deploy_launch_watch_gpus_status_stop(lab):
    lab.set_gpus(gpus=[CARD])
    deployed = lab.run("deploy", "--json").json
    assert deployed["changed"] == ["job.py"]

    launched = lab.run("launch", "--tag", "tl", "--json", "--", "checkpoint").json
    assert (launched["state"], launched["release"]) == ("running", deployed["release"])

    watched = lab.run("watch", "--grep", "step=[12]/", "--until", "step=3/")
    assert [line.split()[0] for line in watched.out.splitlines()] == [
        "step=1/9999",
        "step=2/9999",
        "step=3/9999",
    ]
    assert [gpu["name"] for gpu in lab.run("gpus", "--json").json["gpus"]] == ["NVIDIA RTX 6000"]

    status = lab.status()
    assert status["progress"]["step"] >= 3
    assert status["progress"]["tokens_per_s"] == 1234
    assert {key: status[key] for key in ("host", "tag", "exit_code", "log", "dir", "findings")} == {
        "host": "lab",
        "tag": "tl",
        "exit_code": None,
        "log": f"{lab.workspace}/train_tl.log",
        "dir": f"{lab.workspace}/runs/tl",
        "findings": [],
    }
    assert "step=" in lab.sh("tmux capture-pane -p -t =train:")

    assert lab.run("stop", "--json").json["state"] == "stopped"
    assert lab.file("runs/tl/checkpoint").read_text() == "saved"
    assert not lab.alive(lab.pids()[0])


@on(*EVERY_HOST, "container-privileged")
def test_a_relaunch_stops_only_its_own_and_keeps_checkpoint_and_log(lab):
    bystander = lab.sh(
        "python3 -c 'import time; time.sleep(600)' >/dev/null 2>&1 & echo $!"
    ).strip()
    lab.sh("tmux new -d -s train-big 'sleep 600'")
    lab.launch("checkpoint", "strays", "say:first run", flags=["--wait"])
    old = lab.pids()
    assert len(old) == 4

    result = lab.launch("say:second run", flags=["--wait"])

    assert [pid for pid in old if lab.alive(pid)] == []
    assert lab.alive(bystander)
    assert lab.sh("tmux ls -F '#S'").split() == ["train", "train-big"]
    assert lab.file("runs/tl/checkpoint").read_text() == "saved"
    assert "tl keeps its earlier outputs: checkpoint" in result.err
    [kept] = lab.file("logs").iterdir()
    assert "first run" in kept.read_text()
    assert "first run" not in lab.log()
    assert "second run" in lab.log()


@on_three_hosts
def test_a_dead_thread_ends_watch_with_its_whole_traceback(lab):
    lab.launch("say:noise", "hold", "thread:drafter-1")
    watch = lab.start("watch", "--grep", "Error")
    wait_for(lambda: "running" in watch.err)
    lab.release_job()

    result = watch.finish(code=1)

    lines = result.out.splitlines()
    assert lines[:2] == ["Exception in thread drafter-1:", "Traceback (most recent call last):"]
    assert any("in forward" in line for line in lines)
    assert lines[-1] == "RuntimeError: drafter-1 broke"
    assert "tl: degraded" in result.err
    [finding] = lab.run("status", "--json", code=1).json["findings"]
    assert (finding["id"], finding["thread"], finding["line"]) == ("thread-died", "drafter-1", 3)
    assert lab.alive(lab.pids()[0])


@on_three_hosts
def test_a_command_that_fails_at_once_fails_the_launch(lab):
    result = lab.launch("say:loading", "import:no_such_module", code=1)
    assert "tl: failed with exit code 1" in result.out
    assert "Traceback (most recent call last):" in result.err
    assert "No module named 'no_such_module'" in result.out


@on_every_host
def test_users_text_stays_text(lab):
    name = "-" + AWKWARD
    lab.write(name, "content")
    lab.write("show.py", "import json, os, sys\nprint(json.dumps([sys.argv[1:], os.environ['V']]))")
    lab.configure(command="python3 show.py", env={"V": AWKWARD})

    lab.launch(AWKWARD, "", "--flag", "trailing;", tag="é-1.0", flags=["--wait"])

    assert json.loads(lab.log("é-1.0")) == [[AWKWARD, "", "--flag", "trailing;"], AWKWARD]
    assert lab.file(f"runs/é-1.0/{name}").read_text() == "content"
    assert "pwned" in lab.run("watch", "--grep", r"\$\(touch pwned\).*`id`; &&").out
    assert not list(lab.folder.rglob("pwned"))


@on_three_hosts
def test_two_launches_at_once_leave_one_run(lab):
    lab.run("deploy")
    launches = [lab.start("launch", "--tag", tag) for tag in "abc"]
    for launch in launches:
        launch.finish()
    states = sorted(lab.status("--tag", tag)["state"] for tag in "abc")
    assert states == ["running", "stopped", "stopped"]
    assert sum(lab.alive(pid) for tag in "abc" for pid in lab.pids(tag)) == 1


@on_every_host
def test_ctrl_c_leaves_the_run_going(lab):
    lab.launch()
    watch = lab.start("watch")
    wait_for(lambda: "step=" in watch.out)
    watch.signal(signal.SIGINT)
    # nsenter stands between, and dies of the signal itself.
    watch.finish(code=-signal.SIGINT if lab.pve else 130)
    assert "Traceback" not in watch.err
    assert lab.status()["state"] == "running"


@on("ssh-openssh", "ssh-fabric", "container-openssh", "container-fabric")
def test_a_launch_finishes_though_the_connection_drops(lab):
    lab.launch("checkpoint:held", flags=["--wait"])
    lab.put("train_next.log", "an earlier log, so the agent has a notice for nobody")
    launch = lab.start("launch", "--tag", "next")
    lab.wait_for_log("saving")

    lab.pve.cut_connections()

    assert "lost the connection" in launch.finish(code=3).err
    lab.release_job()
    lab.wait_for_log("step=5/", tag="next")
    assert lab.status("--tag", "next")["state"] == "running"


@on("local", "container-here")
def test_a_launch_finishes_though_it_is_interrupted(lab):
    lab.launch("checkpoint:held", flags=["--wait"])
    launch = lab.start("launch", "--tag", "next")
    lab.wait_for_log("saving")
    launch.signal(signal.SIGINT)
    launch.finish(code=None)
    wait_for(lambda: "old run continues" in launch.err)
    lab.release_job()
    lab.wait_for_log("step=5/", tag="next")
    assert lab.status("--tag", "next")["state"] == "running"


@on_both_transports
def test_each_command_costs_one_pct_exec(lab):
    def verbs(*arguments):
        lab.run(*arguments)
        calls = lab.pve.pct_calls()
        assert all(len(word) < 200 and word.isascii() for call in calls for word in call)
        return [call[0] for call in calls]

    for number in range(30):
        lab.write(f"module_{number}.py", f"x = {number}")
    assert verbs("launch", "--deploy", "--tag", "tl") == ["exec", "push"]
    for command in (["deploy"], ["launch"], ["watch", "--once"], ["gpus"], ["status"], ["stop"]):
        assert verbs(*command) == ["exec"]
    # OpenSSH's one connection lingers. fabric makes one for each command.
    assert lab.pve.logins() == (1 if lab.settings["transport"] == "openssh" else 7)

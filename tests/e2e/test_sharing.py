"""Two people, or two projects, on one host."""

import os
import shutil

from tests.rig.kinds import in_container, on
from tests.rig.pair import Pair
from tests.rig.waiting import wait_for


def become(lab, name):
    """Be this person, with a version of the project that only they have."""
    lab.env["DFLASHCTL_OWNER"] = f"{name}@laptop"
    lab.write("whose.txt", name)


def code_in(lab, tag):
    return lab.file(f"runs/{tag}/whose.txt").read_text()


def test_a_second_person_is_asked_and_each_runs_their_own_code(lab):
    lab.configure(protect_runs=True, keep_releases=1)
    become(lab, "alice")
    lab.launch(tag="a")
    lab.write("extra.txt", "1")
    alices = lab.run("deploy", "--json").json["release"]

    become(lab, "bob")
    refused = lab.run("launch", "--tag", "b", code=1).err
    assert f"release {alices} has the code of alice@laptop" in refused
    for command in (["launch", "--deploy", "--tag", "b"], ["stop"], ["stop", "--all"]):
        refused = lab.run(*command, code=1).err
        assert "this stops a, which belongs to alice@laptop" in refused
        assert "--force" in refused
    queue_in_her_folder = lab.run("launch", "--after", "--tag", "a", code=1).err
    assert "takes over the folder of a, which belongs to alice@laptop" in queue_in_her_folder
    status = lab.status()
    assert (status["state"], status["owner"], status["stopped_by"]) == (
        "running",
        "alice@laptop",
        None,
    )

    lab.write("extra.txt", "2")  # two more releases, so that pruning has the chance to take hers
    lab.run("deploy")
    lab.write("extra.txt", "3")
    terminal = lab.terminal("launch", "--deploy", "--tag", "b")
    terminal.expect("[y/N]")
    terminal.type("y\n")
    assert terminal.finish() == 0
    assert lab.status("--tag", "a")["stopped_by"] == "bob@laptop"
    assert code_in(lab, "b") == "bob"

    become(lab, "alice")
    again = lab.run("launch", "--tag", "a", "--session", "hers", "--json")
    assert (again.json["release"], code_in(lab, "a")) == (alices, "alice")
    assert "bob@laptop has made" in again.err

    terminal = lab.terminal("stop", "--tag", "b")
    terminal.expect("Go on? [y/N]")
    terminal.type("y\n")
    assert terminal.finish() == 0
    assert lab.status("--tag", "b")["stopped_by"] == "alice@laptop"


def test_without_protection_the_owner_is_named_and_the_command_goes_on(lab):
    become(lab, "alice")
    lab.launch(tag="a")
    become(lab, "bob")
    assert "this stops a, which belongs to alice@laptop" in lab.launch(tag="b").err
    become(lab, "alice")
    said = lab.run("launch", "--tag", "a").err
    assert "has the code of bob@laptop" in said
    assert code_in(lab, "a") == "bob"

    assert "the other files are those of bob@laptop" in lab.run("deploy", "whose.txt").err
    become(lab, "bob")
    assert "this stops a, which belongs to alice@laptop" in lab.run("stop").err


def test_stop_takes_a_glob_and_all_stops_every_run_at_the_same_time(lab):
    lab.configure(stop_timeout="1h")
    lab.launch("checkpoint:held", tag="a", flags=["--wait"])
    lab.run("launch", "--after", "--tag", "next")
    refused = lab.run("stop", code=2).err
    assert "1 run is live: a (session train); 1 launch is queued: next\n" in refused
    for tag, *arguments in (["b", "checkpoint:held"], ["s-1"], ["s-2"]):
        lab.run("launch", "--tag", tag, "--session", tag, "--wait", "--", *arguments)
    assert "no tag here matches x*" in lab.run("stop", "--tag", "x*", code=2).err
    assert "neither --tag" in lab.run("stop", "--all", "--tag", "a", code=2).err

    by_glob = lab.run("stop", "--tag", "s-*")
    assert "s-1: stopped" in by_glob.out
    assert "s-2: stopped" in by_glob.out
    assert "nothing was saved when s-1 stopped at step" in by_glob.err

    stop = lab.start("stop", "--all", "--json")
    wait_for(lambda: "saving" in lab.log("a") and "saving" in lab.log("b"))
    lab.release_job("a")
    lab.release_job("b")
    done = stop.finish()
    assert {run["tag"]: run["state"] for run in done.json["runs"]} == dict.fromkeys("ab", "stopped")
    assert done.json["cancelled"] == ["next"]
    assert "nothing was saved" not in done.err
    assert not lab.log("next")


@in_container
def test_a_second_project_gets_its_own_place_and_sees_the_first(lab):
    lab.set_gpus(gpus=[{"index": 0}, {"index": 1}])
    become(lab, "alice")
    lab.launch("say:private", tag="first", flags=["--gpus", "1", "--wait"])
    assert lab.run("gpus", "--json").json["others"] == []

    first, lab.project = lab.project, lab.folder / "second"
    lab.project.mkdir()
    shutil.copy(first / "job.py", lab.project)
    become(lab, "bob")
    terminal = lab.terminal("init", "--ssh", "pve", "--command", "python3 job.py")
    for question, keys in (("The container", ""), ("The job's Python", "/usr/bin/python3")):
        terminal.expect(question)
        terminal.type(keys + "\n")
    assert terminal.finish() == 0
    assert "\nprotect_runs: true\n" in (lab.project / "hosts.yaml").read_text()
    second = lab.launch(tag="mine", flags=["--gpus", "0", "--json"]).json
    assert (second["dir"], second["session"]) == ("/workspace/projects/second/runs/mine", "second")

    line = "also here: first of alice@laptop on GPU 1, in /workspace: running for"
    assert line in " ".join(lab.run("gpus").out.split())
    top = lab.run("top", "--once", "--json")
    [other] = top.json["hosts"][0]["others"]
    assert (other["tag"], other["state"], other["gpu_ids"]) == ("first", "running", [1])
    assert "private" not in top.out


@on("ssh-openssh")
def test_another_unix_users_run_shows_by_its_claim(lab):
    lab.set_gpus(gpus=[{"index": 0}, {"index": 1}])
    for name in ("alice", "tmux-1000"):
        (lab.folder / name).mkdir(0o700, exist_ok=True)
        os.chown(lab.folder / name, 1000, 1000)
    lab.configure(ssh="alice@pve")
    lab.launch(flags=["--gpus", "1"])
    lab.configure(ssh="pve")
    shown = " ".join(lab.run("top", "--once").out.split())
    assert "also here: a run of the user alice (pid " in shown
    assert ") on GPU 1" in shown


@in_container
def test_resume_takes_another_persons_run_only_by_name(lab):
    lab.configure(protect_runs=True)
    for name in ("alice", "bob"):
        become(lab, name)
        lab.launch(tag=name, flags=["--session", name])
    lab.pve.reboot_container()
    assert "cancels alice, which belongs to alice@" in lab.run("stop", "--all", code=1).err

    result = lab.run("resume", "--json").json
    assert ([run["tag"] for run in result["resumed"]], result["older"]) == (["bob"], ["alice"])
    [hers] = lab.run("resume", "alice", "--json").json["resumed"]
    assert (hers["state"], hers["owner"]) == ("running", "alice@laptop")


@in_container
def test_a_group_asks_once_and_stops_on_all_members_or_none(lab):
    lab.configure(protect_runs=True)
    Pair(lab)
    become(lab, "alice")
    lab.launch()
    become(lab, "bob")
    assert "nothing was stopped on any member" in lab.run("stop", "--all", code=1).err
    terminal = lab.terminal("stop", "--all")
    terminal.expect("Go on? [y/N]")
    terminal.type("y\n")
    assert terminal.finish() == 0
    members = lab.status()["members"]
    assert [(one["state"], one["stopped_by"]) for one in members] == [("stopped", "bob@laptop")] * 2

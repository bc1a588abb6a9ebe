import fcntl
import os

import pytest

from tests.rig.kinds import in_container, on, on_both_transports, on_every_host
from tests.rig.waiting import wait_for


def current(lab):
    return lab.run("deploy", "--dry-run", "--json").json["previous"]


def check_out(lab):
    lab.run("launch", "--tag", "tl", "--", "exit:0")


@on_every_host
def test_only_what_changed_is_sent(lab):
    weights = os.urandom(3_000_000)
    lab.write("data/blob.bin", weights)
    lab.write("start.sh", "#!/bin/sh\n", mode=0o755)
    lab.write("empty", "")
    first = lab.run("deploy", "--json").json
    assert first["bytes_sent"] > len(weights)

    lab.write("new.py", "x = 1\n")
    (lab.project / "data/blob.bin").rename(lab.project / "data/moved.bin")
    second = lab.run("deploy", "--json").json
    assert (second["changed"], second["removed"]) == (
        ["data/moved.bin", "new.py"],
        ["data/blob.bin"],
    )
    assert 0 < second["bytes_sent"] < 100

    third = lab.run("deploy", "--json").json
    assert (third["release"], third["changed"], third["bytes_sent"]) == (second["release"], [], 0)

    check_out(lab)
    assert lab.file("runs/tl/data/moved.bin").read_bytes() == weights
    assert lab.file("runs/tl/start.sh").stat().st_mode & 0o100
    assert not lab.file("runs/tl/new.py").stat().st_mode & 0o111
    assert list(lab.file(".dflashctl/inbox").iterdir()) == []
    assert not lab.pve or list(lab.pve.staging.iterdir()) == []


@on("container-openssh", "container-fabric", "container-here")
def test_stream_makes_no_push(lab):
    blob = os.urandom(3_000_000)
    lab.write("blob.bin", blob)
    lab.configure(transfer="stream")
    lab.run("deploy")
    assert [call[0] for call in lab.pve.pct_calls()] == ["exec"]
    check_out(lab)
    assert lab.file("runs/tl/blob.bin").read_bytes() == blob


@in_container
def test_all_faults_are_reported_before_any_connection(lab):
    lab.write("a.py", "x = 1\ndef f(:\n")
    lab.write("pkg/b.py", "return [rank3]\n")
    result = lab.run("deploy", "--json", code=1)
    assert [(f["file"], f["line"], f["text"]) for f in result.json["faults"]] == [
        ("a.py", 2, "def f(:"),
        ("pkg/b.py", 1, "return [rank3]"),
    ]
    assert "a.py:2: invalid syntax\n    def f(:\n          ^\n" in result.err
    assert "return [rank3]" in lab.run("check", code=1).err
    assert "no errors in 1 Python file" in lab.run("check", "job.py").out
    assert lab.pve.logins() == 0
    assert "a.py" in lab.run("deploy", "--no-check", "--json").json["changed"]


def test_a_dry_run_touches_nothing(lab):
    result = lab.run("deploy", "--dry-run")
    assert "added    job.py\nwould deploy release" in result.out
    assert not lab.file("").exists()


def test_named_files_are_laid_over_the_release(lab):
    lab.write("a.txt", "old")
    lab.write("b.txt", "old")
    lab.run("deploy")
    lab.write("a.txt", "new")
    (lab.project / "b.txt").unlink()

    result = lab.run("deploy", "a.txt", "--json").json

    assert (result["changed"], result["removed"]) == (["a.txt"], [])
    check_out(lab)
    assert [lab.file(f"runs/tl/{name}").read_text() for name in ("a.txt", "b.txt")] == [
        "new",
        "old",
    ]
    lab.write("b.txt/inner", "")
    assert "both a file and a folder" in lab.run("deploy", "b.txt", code=1).err


def test_a_deploy_leaves_a_running_job_alone(lab):
    lab.write("config.txt", "old")
    launched = lab.launch(flags=["--json"]).json
    lab.write("config.txt", "new")
    lab.run("deploy")
    assert lab.file("runs/tl/config.txt").read_text() == "old"
    assert lab.status()["release"] == launched["release"] != current(lab)


@on_both_transports
def test_a_push_that_is_cut_short_changes_nothing(lab):
    before = lab.run("deploy", "--json").json["release"]
    lab.write("new.py", "x = 1")
    (lab.pve.lxc / "full").write_text("10")

    assert "arrived with 10 of its" in lab.run("deploy", code=3).err

    assert current(lab) == before
    assert list(lab.pve.staging.iterdir()) == []
    (lab.pve.lxc / "full").unlink()
    assert lab.run("deploy", "--json").json["changed"] == ["new.py"]


@on_both_transports
@pytest.mark.parametrize("fault", ["lock", "cut"])
def test_a_push_that_never_happens_leaves_nothing_behind(lab, fault):
    with (lab.pve.lxc / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        deploy = lab.start("deploy")
        wait_for(lambda: list(lab.pve.staging.glob("*/bundle")))
        if fault == "cut":
            lab.pve.cut_connections()
        result = deploy.finish(code=3)
        wait_for(lambda: not list(lab.pve.staging.iterdir()))
    assert ("locked by another Proxmox task" if fault == "lock" else "error: ") in result.err
    wait_for(lambda: not list(lab.file(".dflashctl/inbox").iterdir()))
    assert current(lab) is None


@in_container
def test_a_workspace_that_pct_would_garble(lab):
    lab.configure(workspace="/workspace/étude 1")
    assert "not ASCII" in lab.run("deploy").err
    lab.run("launch", "--tag", "tl", "--", "say:hello", "exit:0")
    assert "hello" in lab.file("étude 1/train_tl.log").read_text()


def test_a_damaged_release_is_refused_and_a_deploy_repairs_it(lab):
    lab.launch()
    [stored] = lab.file(".dflashctl/objects").iterdir()
    stored.chmod(0o600)
    stored.write_bytes(b"#" * stored.stat().st_size)

    assert "is damaged on the host: job.py" in lab.run("launch", "--tag", "tl", code=3).err

    assert lab.status()["state"] == "running"
    assert lab.run("deploy", "--json").json["bytes_sent"] > 0
    lab.run("launch", "--tag", "tl")


def test_a_workspace_refuses_another_project(lab):
    lab.run("deploy")
    lab.configure(project="other")
    for command in ("deploy", "launch", "status", "stop"):
        assert "belongs to the project 'project'" in lab.run(command, code=2).err


def test_a_record_from_a_later_version_is_refused(lab):
    lab.run("deploy")
    lab.put(".dflashctl/current.json", '{"format": 2}')
    assert "upgrade dflashctl" in lab.run("deploy", code=3).err

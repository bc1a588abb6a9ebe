"""`releases`, `rollback`, `diff`, `launch --from`, and pruning."""

import json
import os
import signal
import subprocess

import pytest

from tests.rig.kinds import here_and_in_container


def deploy(lab, text):
    lab.write("version.txt", text)
    return lab.run("deploy", "--json").json["release"]


def releases(lab):
    return lab.run("releases", "--json").json["releases"]


def git(lab, *arguments):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=lab.project, text=True)


def test_releases_name_their_commit_and_whether_it_was_dirty(lab):
    without_git = deploy(lab, "0")
    git(lab, "init", "-qb", "trunk")
    lab.write("version.txt", "1")
    git(lab, "add", "job.py", "version.txt")  # not hosts.yaml, which is in no release
    git(lab, "commit", "-qm", "First")
    commit = git(lab, "rev-parse", "HEAD").strip()
    clean, dirty = deploy(lab, "1"), deploy(lab, "2")
    lab.run("launch", "--tag", "tl", "--", "exit:0")

    assert [(r["release"], r["current"], r["git"], r["tags"]) for r in releases(lab)] == [
        (dirty, True, {"commit": commit, "branch": "trunk", "dirty": True}, ["tl"]),
        (clean, False, {"commit": commit, "branch": "trunk", "dirty": False}, []),
        (without_git, False, None, []),
    ]
    assert f"{commit[:7]} trunk, dirty" in lab.run("releases").out
    git(lab, "commit", "-qam", "Second")
    assert deploy(lab, "2") == dirty
    assert not releases(lab)[0]["git"]["dirty"]


@here_and_in_container
def test_each_rollback_goes_one_further_back_and_spares_the_job(lab):
    first, second, third = (deploy(lab, text) for text in "123")
    lab.run("launch", "--tag", "tl")

    assert lab.run("rollback", "--dry-run", "--json").json["release"] == second
    back = lab.run("rollback", "--json").json
    assert (back["previous"], back["release"], back["changed"]) == (third, second, ["version.txt"])
    assert lab.run("rollback", "--json").json["release"] == first
    assert "no release before" in lab.run("rollback", code=2).err
    assert (lab.status()["state"], lab.file("runs/tl/version.txt").read_text()) == ("running", "3")

    lab.run("launch", "--tag", "old", "--session", "side")
    assert lab.file("runs/old/version.txt").read_text() == "1"
    assert lab.run("rollback", "tl", "--json").json["release"] == third
    assert lab.run("rollback", second[:6], "--json").json["release"] == second
    assert "no release or tag nope" in lab.run("rollback", "nope", code=2).err


def test_a_damaged_release_is_not_rolled_back_to(lab):
    deploy(lab, "first")
    second = deploy(lab, "second")
    [stored] = (p for p in lab.file(".dflashctl/objects").iterdir() if p.read_text() == "first")
    stored.unlink()
    assert "is damaged" in lab.run("rollback", code=3).err
    assert [r["release"] for r in releases(lab) if r["current"]] == [second]


@here_and_in_container
def test_diff_between_the_tree_a_release_and_two_tags(lab):
    lab.write("gone.txt", "old\n")
    lab.write("blob.bin", b"\0one")
    first = deploy(lab, "lr: 1\nsteps: 5\n")
    lab.run("launch", "--tag", "a", "--", "exit:0")
    assert "do not differ" in lab.run("diff", "--exit-code").out
    (lab.project / "gone.txt").unlink()
    lab.write("blob.bin", b"\0two")
    lab.write("version.txt", "lr: [red]2\nsteps: 5\n")
    expected = (
        "changed  blob.bin\n--- a/gone.txt\n+++ /dev/null\n@@ -1 +0,0 @@\n-old\n"
        "--- a/version.txt\n+++ b/version.txt\n@@ -1,2 +1,2 @@\n-lr: 1\n+lr: [red]2\n steps: 5\n"
    )
    assert lab.run("diff").out == expected
    lab.launch("exit:0", tag="b")
    assert lab.run("diff", "a", "b", "--exit-code", code=1).out == expected
    assert lab.run("diff", first).out == expected
    files = lab.run("diff", "b", "a", "--name-only", "--json").json["files"]
    assert [tuple(file.values()) for file in files] == [
        ("blob.bin", "changed", None),
        ("gone.txt", "added", None),
        ("version.txt", "changed", None),
    ]


def test_diff_shows_no_secret(lab):
    lab.env["TOKEN"] = "s3cret-value"
    lab.configure(files=[".env", "version.txt"], env={"TOKEN": "${TOKEN}"})
    lab.write(".env", "KEY=old-password")
    deploy(lab, "none\n")
    lab.write(".env", "KEY=new-password")
    lab.write("version.txt", "s3cret-value\n")
    shown = lab.run("diff").out
    assert "changed  .env" in shown
    assert "+***" in shown
    assert "password" not in shown


@here_and_in_container
def test_from_reuses_release_command_and_arguments_and_reads_secrets_afresh(lab):
    lab.configure(env={"TOKEN": "${TOKEN}"})
    lab.env["TOKEN"] = "first-token"
    first = deploy(lab, "1")
    lab.run("launch", "--tag", "tl", "--", "env:TOKEN", "say:original")
    lab.configure(command="echo another command")
    deploy(lab, "2")
    lab.env["TOKEN"] = "second-token"

    again = lab.run("launch", "--from", "1", "--tag", "copy", "--json", "--", "say:more").json

    assert (again["release"], again["tag"], again["state"]) == (first, "copy", "running")
    assert "TOKEN=second-token\noriginal\nmore\n" in lab.log("copy")
    assert lab.file("runs/copy/version.txt").read_text() == "1"
    assert lab.run("launch", "--from", "tl", "--json").json["tag"] == "tl"
    assert "no run or tag 9" in lab.run("launch", "--from", "9", code=2).err
    assert "already repeats" in lab.run("launch", "--from", "1", "--same-args", code=2).err


def test_pruning_spares_what_a_run_or_the_queue_needs_and_all_outputs(lab):
    def stored():
        texts = (path.read_text() for path in lab.file(".dflashctl/objects").iterdir())
        return sorted(text for text in texts if len(text) == 1)

    lab.configure(keep_releases=2)
    ran = deploy(lab, "1")
    lab.run("launch", "--tag", "tl", "--", "write:model.pt")
    queued = deploy(lab, "2")
    lab.run("launch", "--tag", "next", "--after")
    *_, before, current = (deploy(lab, text) for text in "3456")

    assert [r["release"] for r in releases(lab)] == [current, before, queued, ran]
    assert stored() == ["1", "2", "5", "6"]

    lab.run("stop", "--queued")
    lab.run("launch", "--tag", "tl")
    lab.configure(keep_runs=1)
    deploy(lab, "7")
    assert stored() == ["6", "7"]
    assert lab.file("runs/tl/model.pt").read_text() == "output"
    assert len(list(lab.file("logs").iterdir())) == 1
    assert lab.status()["state"] == "running"


def test_a_diff_in_a_pipe_is_a_patch(lab):
    name, old = "make\nfile", "all:\n\techo \x1b[31m" + "x" * 300 + "\r\n"
    lab.write(name, old)
    lab.run("deploy")
    lab.write(name, old.replace("echo", "printf"))
    patch = lab.pipe("diff").stdout
    subprocess.run(["git", "apply", "-R"], input=patch, cwd=lab.project, check=True)
    assert (lab.project / name).read_bytes() == old.encode()


def test_an_empty_name_rolls_nothing_back(lab):
    _, current = deploy(lab, "1"), deploy(lab, "2")
    assert "is empty" in lab.run("rollback", "", code=2).err
    assert releases(lab)[0]["release"] == current


def test_from_keeps_the_gpus_in_another_session(lab):
    lab.launch("env:CUDA_VISIBLE_DEVICES", "exit:0", flags=["--gpus", "2,3"])
    lab.run("launch", "--from", "tl", "--session", "side")
    assert "CUDA_VISIBLE_DEVICES=2,3" in lab.log()


def test_the_release_of_a_lost_launch_is_kept_until_its_record_goes(lab):
    lab.configure(keep_releases=1)
    lab.launch()
    queued = deploy(lab, "queued")
    lab.run("launch", "--after", "--tag", "next")
    [entry] = lab.file(".dflashctl/queue").iterdir()
    os.kill(json.loads(entry.read_text())["waiter"]["pid"], signal.SIGKILL)
    for text in "123":
        deploy(lab, text)
    assert queued in [one["release"] for one in releases(lab)]
    lab.configure(keep_runs=1)
    lab.launch()
    assert queued in [one["release"] for one in releases(lab)]
    deploy(lab, "4")
    assert queued in [one["release"] for one in releases(lab)]  # `resume` could still start it
    lab.run("stop", "--queued")
    deploy(lab, "5")
    assert queued not in [one["release"] for one in releases(lab)]


@pytest.mark.parametrize("flags", [["--deploy"], []])
def test_a_release_is_not_pruned_while_its_launch_waits_for_an_answer(lab, flags):
    lab.configure(keep_releases=1)
    lab.sh("tmux new -d -s train 'sleep 600'")
    deploy(lab, "asked for")
    terminal = lab.terminal("launch", "--tag", "tl", *flags)
    terminal.expect("[y/N]")
    for text in "123":
        deploy(lab, text)
    terminal.type("y\r")
    assert terminal.finish() == 0
    assert lab.file("runs/tl/version.txt").read_text() == "asked for"


def test_a_tag_named_current_does_not_stand_in_for_the_current_release(lab):
    old = lab.launch("exit:0", tag="current", flags=["--json"]).json["release"]
    lab.write("new.py", "")
    new = lab.run("deploy", "--json").json["release"]
    assert lab.run("diff", "--json").json == {
        "host": "lab",
        "old": new,
        "new": None,
        "files": [],
        "launch": [],
    }
    assert lab.run("diff", "current", "--json").json["old"] == old

"""A launch that could not start is refused while the old run is still alive."""

import os
import subprocess

import pytest

from dflashctl import UsageError, connect
from tests.rig.kinds import in_container

# What breaks the launch of the tag, what mends it, and what the error says.
OBSTACLES = [
    (
        "tl",
        "mount -t tmpfs -o ro tmpfs logs",
        "umount logs",
        "logs on the host: it is mounted read",
    ),
    ("tl", "rmdir logs; touch logs", "rm logs; mkdir logs", "logs on the host: it is not a folder"),
    (
        "new",
        "mkdir train_new.log",
        "rmdir train_new.log",
        "train_new.log on the host is not a file",
    ),
    ("new", "touch runs/new", "rm runs/new", "runs/new on the host: it is not a folder"),
    ("new", "ln -s /gone runs/new", "rm runs/new", "runs/new on the host: it is a link to nothing"),
    (
        "new",
        "mkdir runs/new; mount -t tmpfs -o nr_inodes=2 tmpfs runs/new",
        "umount runs/new",
        "has 1 free inodes",
    ),
    (
        "tl",
        "mount --bind /etc/passwd runs/tl/src/version",
        "umount runs/tl/src/version",
        "version on the host is a mount point",
    ),
]


def refused(lab, pid, *arguments, code=3):
    error = lab.run("launch", *arguments, code=code).err
    assert "stopping" not in error
    assert lab.alive(pid)
    return error


@in_container
def test_what_cannot_be_written_is_named_first(lab):
    lab.write("src/version", "1")
    lab.launch("write:model")
    [pid] = lab.pids()
    lab.write("src/version", "2")
    lab.run("deploy")
    for tag, breaks, mends, said in OBSTACLES:
        lab.sh(f"set -e; cd /workspace; {breaks}")
        assert said in refused(lab, pid, "--tag", tag)
        lab.sh(f"set -e; cd /workspace; {mends}")

    # The container's root may not write what an id outside its map owns.
    for folder in map(lab.file, ("logs", "runs/tl/src")):
        owner = folder.stat()
        os.chown(folder, 300_000, 300_000)
        assert f"{folder.name} on the host: its owner is outside the id map" in refused(lab, pid)
        os.chown(folder, owner.st_uid, owner.st_gid)
    assert lab.run("launch", "--json").json["state"] == "running"


def test_an_immutable_file_or_folder_is_named_first(lab, need):
    lab.write("version", "1")
    lab.launch("write:model")
    [pid] = lab.pids()
    lab.write("version", "2")
    lab.run("deploy")
    lab.file("saved").mkdir()
    [record] = lab.file(".dflashctl/records").glob("*/run.json")
    folders = [f".dflashctl/{name}" for name in ("records", "checkouts", "unfinished")]
    files = ["train_tl.log", "runs/tl/version", "saved", record]
    for letter, name in zip("iaiaiii", folders + files, strict=True):
        path = lab.file(name)
        need(
            subprocess.run(["chattr", f"+{letter}", path]).returncode and "it needs chattr to work"
        )
        try:
            error = refused(lab, pid)
        finally:
            subprocess.run(["chattr", f"-{letter}", path], check=True)
        assert f"{path} on the host is" in error
        assert f"chattr -{letter}" in error


def test_what_the_kernel_would_not_start_is_refused_and_the_largest_value_runs(lab, monkeypatch):
    lab.launch()
    [pid] = lab.pids()
    largest = 32 * os.sysconf("SC_PAGE_SIZE") - len("BIG=\0")
    lab.configure(env={"BIG": "x" * (largest + 1)})
    assert f"the variable BIG has {largest + 5:,} bytes" in refused(lab, pid, code=2)

    lab.configure(env={"BIG": "x" * largest})
    for name, value in lab.env.items():
        monkeypatch.setenv(name, value)
    client = connect("lab", lab.project / "hosts.yaml")
    for args, said in [
        (["say:a", "x" * (largest + 5)], "argument 2 has"),
        (["x" * 100_000] * 70, "the arguments and variables take"),
        (["say:a\0b"], "NUL"),
    ]:
        with pytest.raises(UsageError, match=said):
            client.launch("tl", args)
        assert lab.alive(pid)

    lab.launch("env:BIG")
    lab.wait_for_log("BIG=xxx")


@in_container
def test_a_tmux_that_can_start_no_session_is_noticed_first(lab):
    lab.launch()
    [pid] = lab.pids()
    lab.sh("mount --bind /dev/null /dev/ptmx")  # tmux gets no more terminals
    assert "tmux new-session failed" in refused(lab, pid)


def test_fresh_and_clear_take_nothing_away_that_the_launch_needs(lab):
    lab.launch()
    [pid] = lab.pids()
    inside = lab.put("runs/tl/own/keys.env", "A=1\n")
    lab.configure(env_file=str(inside))
    assert "--fresh would move `env_file`" in refused(lab, pid, "--fresh", code=2)
    lab.configure(env_file=str(inside), clear=["own"])
    assert "`env_file`" in refused(lab, pid, code=None)
    lab.configure(env_file=None, clear=None, links={"data": str(inside.parent)})
    assert "--fresh would move the target of the link" in refused(lab, pid, "--fresh", code=2)

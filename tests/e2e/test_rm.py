"""`du` and `rm`."""

import fcntl
import itertools
import os
import shutil
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed
from dflashctl.agent.common.protocol import Channel
from dflashctl.agent.handlers import rm  # noqa: F401 - registers the handlers
from dflashctl.agent.health.judge import status_of
from dflashctl.agent.store.context import HANDLERS, Context
from dflashctl.agent.store.curves import RunCurves
from dflashctl.agent.store.runs import history
from tests.rig.kinds import in_container, on
from tests.rig.pair import Pair
from tests.unit.agent.store.made_up import add_run

MB = 1 << 20
VERDICT = ("run", "state", "exit_code", "findings", "progress", "metrics", "seconds")


def finished(lab, tag, *steps, code=0):
    lab.launch(*steps, f"exit:{code}", tag=tag, code=None)
    lab.run("wait", tag, code=code and 1)


def verdict(status):
    return {key: status[key] for key in VERDICT}


def folders(lab):
    return sorted(os.listdir(lab.file("runs")))


class Agent(Context):
    """The handlers on a local workspace, in this process, so that a test can step between them."""

    def __init__(self, workspace):
        place = {"workspace": str(workspace), "project": "project", "in_container": False}
        place |= {"project_root": None, "group": None}
        super().__init__(Channel(bytes, len), place, ExitStack())

    def pause(self, seconds):
        pass

    def plan(self, tag, best=None):
        query = {"tags": [tag], "keep": [], "keep_best": best, "desc": False, "missing_ok": False}
        return HANDLERS[requests.PLAN_REMOVAL.name](self, query)["tags"]

    def remove(self, plan):
        HANDLERS[requests.REMOVE.name](self, plan)

    def story(self):
        runs = history(self.workspace)
        return [(verdict(status_of(run)), as_lists(RunCurves(run).read(True))) for run in runs]


def as_lists(curves):
    return [list(point) for point in curves["loss"]]


def forget_what_the_supervisors_read(lab):
    """Then only the logs hold the figures, as when a supervisor finds the disk full."""
    for name in ("health.json", "metrics.json", "extremes.json"):
        for path in lab.file(".dflashctl/records").glob(f"*/{name}"):
            path.unlink()


@on("container-fabric")
def test_all_trials_but_the_best_go_and_their_records_stay(lab):
    finished(lab, "s-1", "say:step=1 loss=3 acc=0.9", "say:step=2 loss=2 acc=0.1", "write:out")
    finished(lab, "s-2", "say:step=1 loss=3 acc=0.2", "say:step=2 loss=1 acc=0.3", "write:out")
    finished(lab, "s-3", "steps:2", "raise:the batch is bad", code=1)
    forget_what_the_supervisors_read(lab)
    precious = lab.put("data/precious", "x" * MB)
    os.link(precious, lab.file("runs/s-1/hard"))
    lab.file("runs/s-1/soft").symlink_to("../../data")
    lab.put("runs/s-1/big", "x" * 2 * MB)
    lab.put("runs/s-mine/events", "not a tag")

    usage = lab.run("du", "--json").json
    assert usage["tags"][0]["tag"] == "s-1"
    assert [n // MB for n in (usage["tags"][0]["bytes"], usage["parts"]["data"])] == [2, 1]
    assert "runs/s-mine" in [one["path"] for one in usage["other"]]
    assert 0 < usage["disks"][0]["free"] < usage["disks"][0]["bytes"]

    runs, diagnosis = lab.run("runs", "--json").json["runs"], lab.run("diagnose", code=1).out
    assert "the batch is bad" in diagnosis
    refused = lab.run("rm", "s-*", "--keep-best", "acc", "--desc", code=1).err
    assert "keeping s-1" in refused
    assert "--force" in refused
    assert "s-22" in lab.run("rm", "s-*", "--keep", "s-22", "--force", code=2).err
    assert (
        "--keep-best: no run reports"
        in lab.run("rm", "s-*", "--keep-best", "los", "--force", code=2).err
    )
    assert folders(lab) == ["s-1", "s-2", "s-3", "s-mine"]

    terminal = lab.terminal("rm", "s-*", "--keep-best", "loss")
    terminal.expect("[y/N]")
    assert "2 tags (3." in terminal.text
    terminal.type("y\n")
    assert terminal.finish() == 0
    assert folders(lab) == ["s-2", "s-mine"]
    assert [log.name for log in lab.file("").rglob("train_*")] == ["train_s-2.log"]
    assert precious.stat().st_size == MB

    after = lab.run("runs", "--sort", "loss", "--json").json["runs"]
    assert list(map(verdict, after)) == [verdict(runs[index]) for index in (1, 2, 0)]
    assert {one["tag"] for one in after if one["removed"]} == {"s-1", "s-3"}
    assert "the batch is bad" in lab.run("diagnose", code=1).out
    assert [one["best"] for one in after] == [1, 2, 2.5]
    for command in ("pull", "logs"):
        assert "removed by `dflashctl rm`" in lab.run(command, "--tag", "s-1", code=2).err
    assert lab.run("rm", "s-1").out == "nothing to remove\n"


def test_the_best_tag_stays_though_it_ran_again(tmp_path):
    agent = Agent(tmp_path)
    agent.workspace.old_logs.mkdir()
    for tag, loss, old_log in (("a", 1, "earlier.log"), ("b", 2, None), ("c", 3, None)):
        add_run(agent.workspace, tag, f"step=1 loss=9\nstep=2 loss={loss}\n", old_log=old_log)
    add_run(agent.workspace, "a", "an evaluation, which has no loss\n")
    assert [one["tag"] for one in agent.plan("*", best="loss")] == ["c"]


@pytest.mark.parametrize("options", [["--keep-best", ""], ["--desc"]])
def test_half_a_request_to_keep_the_best_removes_nothing(lab, options):
    assert "needs a metric" in lab.run("rm", "*", "--force", *options, code=2).err


def test_a_tag_that_is_in_use_stays_however_a_launch_races(lab):
    finished(lab, "a", "write:out")
    agent = Agent(lab.workspace)
    plan = agent.plan("a")

    # The answer arrives while a launch holds its lock, and the launch makes the tag live.
    terminal = lab.terminal("rm", "a")
    terminal.expect("[y/N]")
    lab.launch("hold", "exit:0", tag="a")
    lock = os.open(agent.workspace.records, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    terminal.type("y\n")
    terminal.expect("waiting for a launch")
    os.close(lock)
    assert terminal.finish() == 1
    assert "a is live" in terminal.text

    lab.launch("exit:0", tag="b", flags=["--after"])
    assert "b is queued" in lab.run("rm", "b", "--force", code=1).err
    lab.release_job("a")
    lab.run("wait", "a", "b")
    with pytest.raises(CheckFailed, match="launched again"):
        agent.remove(plan)
    assert lab.file("runs/a/out").exists()


class Killed(BaseException):
    pass


def kill_at(monkeypatch, step):
    """Let no change to the disk happen from this one on, not even a clean-up."""
    steps = itertools.count()

    def change(real, *arguments, **options):
        if next(steps) >= step:
            raise Killed
        real(*arguments, **options)

    for name in ("rename", "replace", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, partial(change, getattr(os, name)))


def test_a_kill_at_any_step_leaves_a_tag_whole_or_gone(lab, monkeypatch):
    finished(lab, "a", "steps:2", "write:out")
    finished(lab, "a", "steps:3", "raise:the batch is bad", code=1)
    forget_what_the_supervisors_read(lab)
    lab.put("runs/a/checkpoint/weights", "1")
    original = shutil.copytree(lab.workspace, lab.folder / "original")
    story = Agent(original).story()
    assert [len(loss) for _, loss in story] == [3, 2]

    def files(root):
        paths = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
        return {path for path in paths if path.parts[0] not in (".dflashctl", ".gitignore")}

    seen = set()
    for step in itertools.count():
        root = shutil.copytree(original, lab.folder / f"killed-{step}")
        agent = Agent(root)
        plan = agent.plan("a")
        with monkeypatch.context() as patch, suppress(Killed):
            kill_at(patch, step)
            agent.remove(plan)
            break
        gone = status_of(next(history(agent.workspace)))["removed"]
        assert not (root / "runs/a").exists() if gone else files(root) == files(original)
        assert agent.story() == story
        seen.add(gone)
        agent.remove(agent.plan("a"))
        assert (files(root), os.listdir(root / "runs"), agent.story()) == (set(), [], story)
    assert seen == {False, True}

    agent = Agent(lab.workspace)
    plan = agent.plan("a")
    with monkeypatch.context() as patch, suppress(Killed):
        kill_at(patch, 1)
        agent.remove(plan)
    assert "dflashctl rm a" in lab.run("du").err
    finished(lab, "a", "say:anew")
    assert (folders(lab), os.listdir(lab.file("runs/a"))) == (["a"], ["job.py"])
    assert (os.listdir(lab.file("logs")), agent.story()[1:]) == ([], story)
    assert "anew" in lab.log("a")


@in_container
def test_a_full_disk_a_mount_and_a_folder_that_is_a_link(lab):
    lab.sh("mount -t tmpfs -o size=30m tmpfs /workspace; mkdir -p /workspace/runs /root/big")
    lab.sh("ln -s /root/big /workspace/runs/linked")
    finished(lab, "linked", "steps:2", "write:out")
    finished(lab, "mounted")
    lab.sh("cd /workspace/runs/mounted; mkdir data; mount --bind /root/big data")
    assert "mounted at /workspace/runs/mounted/data" in lab.run("rm", "*", "-f", code=1).err
    skipped = [one["path"] for one in lab.run("du", "--json").json["skipped"]]
    assert sorted(skipped) == ["/workspace/runs/linked", "/workspace/runs/mounted/data"]

    # Only the log can make room for the verdict, since the folder is on another disk.
    lab.run("wait", "*")
    lab.sh("rm /workspace/.dflashctl/records/1-*/{health,metrics}.json")
    lab.sh("cd /workspace; yes '' | head -c 100k >> train_linked.log; ! cat /dev/zero > full")
    before = verdict(lab.status("--tag", "linked"))
    assert "/root/big stays" in lab.run("rm", "linked", "-f").err
    assert verdict(lab.status("--tag", "linked")) == before
    left = lab.sh("cd /workspace; ls -A runs; ls train_* /root/big/out").split()
    assert left == ["mounted", "/root/big/out", "train_mounted.log"]


@in_container
def test_resume_does_not_bring_a_removed_tag_back(lab):
    lab.launch(tag="lost")
    lab.launch(tag="behind", flags=["--after"])
    lab.pve.reboot_container()
    assert len(lab.run("rm", "lost", "behind", "--force", "--json").json["tags"]) == 2
    for named in ([], ["*"]):
        assert lab.run("resume", "--json", *named).json["resumed"] == []
    status = lab.status()
    assert (status["state"], folders(lab)) == ("lost", [])
    assert "cannot be resumed" in status["findings"][0]["advice"]


@in_container
def test_a_group_loses_a_tag_on_all_members_or_on_none(lab):
    pair = Pair(lab)
    finished(lab, "tl", "write:out")
    lab.launch("steps:2", "exit:0", tag="on-a", flags=["-H", "a", "--wait"])
    lab.launch("exit:0", tag="on-b", flags=["-H", "b", "--wait"])
    lab.launch(flags=["-H", "b"])
    assert "b: nothing was removed" in lab.run("rm", "tl", "on-a", "--force", code=1).err
    assert pair.file("a", "runs/tl/out").exists()
    lab.run("stop", "-H", "b", "--now")
    assert "typo" in lab.run("rm", "*", "--keep", "typo", "--force", code=2).err
    plan = lab.run("rm", "*", "--keep", "on-*", "--keep-best", "loss", "--dry-run", "--json").json
    assert plan["kept"] == ["on-a", "on-b"]
    lab.run("rm", "tl", "on-*", "on-a", "--force")
    assert [one["tags"] for one in lab.run("du", "--json").json["members"]] == [[], []]

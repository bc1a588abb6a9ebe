"""One damaged record blocks nothing else, and nothing is removed because of it."""

import json
import shutil
from pathlib import Path

import pytest

from dflashctl.agent.common.files import damage, write_record
from dflashctl.agent.health.judge import status_of
from dflashctl.agent.store.curves import RunCurves
from dflashctl.agent.store.runs import Run
from dflashctl.agent.store.workspace import Workspace
from tests.rig.waiting import wait_for


def record(lab, number, name="run.json"):
    return next(lab.file(".dflashctl/records").glob(f"{number}-*")) / name


def deploy(lab, version):
    lab.write("version", str(version))
    return lab.run("deploy", "--json")


def stored(lab):
    private = lab.file(".dflashctl")
    return {
        path for name in ("records", "releases", "objects") for path in private.glob(f"{name}/*")
    }


def variants(value, depth):
    """Yield the value with one key left out or of another type, down to this depth."""
    items = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, inner in items:
        others = [7, [7], None] if isinstance(inner, str) else ["text", None]
        if depth and isinstance(inner, (dict, list)):
            others += variants(inner, depth - 1)
        for other in others:
            yield {**value, key: other} if isinstance(value, dict) else [other]
        if isinstance(value, dict):
            yield {name: kept for name, kept in value.items() if name != key}


@pytest.fixture(autouse=True)
def no_damage_so_far(monkeypatch):
    monkeypatch.setattr(damage, "paths", set())


def test_a_run_is_judged_whatever_has_become_of_one_of_its_files(lab):
    lab.configure(notify="exit 1", on_unhealthy="stop")
    lab.launch("steps:4", "thread:loader", "hold", code=None)
    run_id = lab.wait_for_state("failed")["run"]
    names = ["run", "outcome", "health", "supervision", "metrics", "notify", "stacks"]
    paths = [record(lab, 1, f"{name}.json") for name in names]
    workspace = Workspace(Path(lab.workspace))
    wait_for(lambda: all(map(Path.exists, paths)) and not Run.load(workspace, run_id).alive())

    for path in paths:
        whole = path.read_bytes()
        cut = [b"", whole[: len(whole) // 2], bytes(len(whole)), b"[]", b"{}", b'{"format": 1}']
        changed = [json.dumps(one).encode() for one in variants(json.loads(whole), depth=1)]
        for data in cut + changed:
            damage.paths.clear()
            path.write_bytes(data)
            run = Run.load(workspace, run_id)
            assert status_of(run)["tag"] == "tl"
            assert RunCurves(run).read(final=True)["loss"]
            run.saved_stacks()
            assert damage.paths == {path} or (data in changed and not damage.paths)
        path.write_bytes(whole)


def test_an_old_runs_record_blocks_no_other_run_and_is_named_where_it_matters(lab):
    lab.launch("exit:0", tag="old")
    lab.launch(tag="live")
    record(lab, 1).write_text("")
    warning = f"the record {record(lab, 1)} is damaged"

    listed = lab.run("runs", "--json")
    assert [run["state"] for run in listed.json["runs"]] == ["running", "succeeded"]
    assert listed.err.count(warning) == 1
    assert "its record is damaged" in lab.run("launch", "--from", "old", code=3).err

    lab.file(".dflashctl/index").unlink()
    assert [run["tag"] for run in lab.run("runs", "--json").json["runs"]] == ["live"]
    stopped = lab.run("stop", "--json")
    assert (stopped.json["state"], warning in stopped.err) == ("stopped", False)
    lab.launch(tag="old")
    assert record(lab, 1).read_text() == ""


@pytest.mark.parametrize("indexed", [True, False])
def test_the_live_job_is_seen_stopped_and_replaced_without_its_own_record(lab, indexed):
    def break_record(number):
        record(lab, number).unlink()
        record(lab, number).mkdir()  # not even root can read this
        if not indexed:
            lab.file(".dflashctl/index").unlink()

    lab.launch("checkpoint", "steps:2")
    [pid] = lab.pids()
    break_record(1)
    seen = lab.run("status", "--json")
    assert (seen.json["state"], seen.err.count("cannot be read")) == ("running", 1)
    lab.launch("checkpoint")
    assert not lab.alive(pid)

    [pid] = lab.pids()
    break_record(2)
    assert lab.run("stop", "--tag", "tl", "--json").json["state"] == "stopped"
    assert "still saving" in lab.log()
    assert not lab.alive(pid)


def test_a_waiting_launch_is_cancelled_without_its_record(lab):
    lab.launch()
    lab.launch(tag="next", flags=["--after"])
    [entry] = lab.file(".dflashctl/queue").iterdir()
    entry.write_bytes(bytes(200))
    stopped = lab.run("stop", "--session", "train", "--json")
    assert (stopped.json["cancelled"], stopped.err.count(str(entry))) == (["next"], 1)
    assert not lab.file("train_next.log").exists()


def test_the_workspaces_own_records(lab):
    private = lab.file(".dflashctl")
    release = lab.launch("write:model", flags=["--json"]).json["release"]
    [ledger] = private.glob("checkouts/*")
    others = [private / name for name in ("turns.json", "workspace.json", "boots.json")]
    for path in (ledger, private / "current.json", *others):
        path.write_text('{"format": 1}')
    lab.put("runs/tl/job.py", "edited")

    assert "the current release is not known" in lab.run("launch", code=3).err
    assert "the current release is not known" in lab.run("deploy", "job.py", code=3).err
    assert lab.run("rollback", release, "--json").json["release"] == release
    again = lab.run("launch", "--json")

    assert again.json["state"] == "running"
    assert [again.err.count(f"{path} is damaged") for path in (ledger, *others[:2])] == [1, 1, 1]
    assert [path.read_text() for path in lab.file("saved").glob("*/job.py")] == ["edited"]
    assert lab.file("runs/tl/model").exists()
    assert lab.run("stop", "--json").json["state"] == "stopped"


def test_nothing_is_pruned_while_a_record_that_may_need_it_is_damaged(lab):
    private = lab.file(".dflashctl")
    for version in (1, 2):
        lab.write("version", str(version))
        used = lab.launch("exit:0", flags=["--json"]).json["release"]
    deploy(lab, 3)
    deploy(lab, 4)
    lab.configure(keep_releases=1, keep_runs=1)

    manifest = private / f"releases/{used}.json"
    for version, path in enumerate([record(lab, 2), private / "current.json", manifest], 5):
        whole, before = path.read_bytes(), stored(lab)
        path.write_bytes(whole[:40])
        (private / "index").unlink()
        assert "pruning is put off" in deploy(lab, version).err
        # A manifest says nothing about which runs stay on record.
        assert {one.parent.name for one in before - stored(lab)} <= {path == manifest and "records"}
        if path.name != "current.json":  # which the deploy has written anew
            path.write_bytes(whole)

    assert "pruned 5 old releases" in deploy(lab, 8).err
    lab.run("launch", "--from", "2")


def test_pruning_keeps_what_an_unfinished_launch_needs(lab):
    private = lab.file(".dflashctl")
    runs = []
    for version in (1, 2, 3):
        lab.write("version", str(version))
        runs.append(lab.launch("exit:0", flags=["--json"]).json)
    write_record(private / f"unfinished/{runs[0]['run']}.json", {})
    lab.configure(keep_releases=1, keep_runs=1)
    assert "pruned 1 old release" in deploy(lab, 4).err
    kept = [(private / f"releases/{run['release']}.json").exists() for run in runs]
    assert (
        kept == [(private / "records" / run["run"]).exists() for run in runs] == [True, False, True]
    )


def test_a_higher_format_is_refused_and_not_taken_for_damage(lab):
    lab.launch("exit:0")
    newer = shutil.copytree(record(lab, 1).parent, lab.file(".dflashctl/records/2-ab"))
    write_record(newer / "run.json", {}, version=2)
    assert "has format 2" in lab.run("launch", "--tag", "other", code=3).err

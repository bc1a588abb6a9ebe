"""Work that the last release left on a host goes on under this code."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rig.lab import CLI
from tests.rig.waiting import wait_for

RELEASE = "82fd7e9"  # 0.2.0
ROOT = Path(__file__).parents[2]
TRAIN = "-m trainer train --target target --data rows.jsonl --output out --steps 100000"
TRAIN += " --drafter-layers 1 --block-size 4 --anchors 4 --batch-tokens 64"


@pytest.fixture
def release(tmp_path, need):
    """The folder that the release is installed in."""
    archive = tmp_path / "release.tar"
    exported = subprocess.run(["git", "archive", "--prefix=src/", "-o", archive, RELEASE], cwd=ROOT)
    need(exported.returncode and f"it needs commit {RELEASE} in the git history")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target"]
    subprocess.run([*install, tmp_path / "site", archive], check=True)
    return tmp_path / "site"


def cli_of(release):
    start = f"import sys; sys.path.insert(0, {str(release)!r}); import dflashctl.__main__"
    return [sys.executable, "-c", start]


def test_a_live_run_a_queue_and_a_checkpoint_of_the_last_release_carry_on(lab, release):
    stored = ROOT / "tests/trainer/format-1"
    shutil.copytree(stored / "target", lab.project / "target")
    shutil.copy(stored / "prepared.jsonl", lab.project / "rows.jsonl")
    shutil.copytree(release / "trainer", lab.project / "trainer")
    lab.configure(command='python "$@"', python=sys.executable, env={"OMP_NUM_THREADS": "1"})
    lab.cli = cli_of(release)
    live = lab.launch(*TRAIN.split(), tag="train", flags=["--wait", "--json"]).json
    for tag in ("next", "dropped"):
        lab.launch("job.py", f"say:{tag}", "exit:0", tag=tag, flags=["--after"])
    [old_agent] = lab.file(".dflashctl/agents").glob("*.pyz")

    lab.cli = CLI
    result = lab.run("runs", "--json")
    assert "damaged" not in result.err
    listed = result.json["runs"]
    assert [run["state"] for run in listed] == ["queued", "queued", "running"]
    assert listed[-1]["run"] == live["run"]
    lab.run("watch", "--tag", "train", "--until", "step=3/")
    assert "hook" in [one["source"] for one in lab.run("stacks", "--json").json["processes"]]
    assert lab.run("stop", "--tag", "dropped", "--json").json["cancelled"] == ["dropped"]

    # The old supervisor lets the old trainer save, and then the old queue takes its turn.
    assert lab.run("stop", "--tag", "train", "--json").json["state"] == "stopped"
    lab.wait_for_state("succeeded", tag="next")
    assert lab.log("next").endswith("\nnext\n")
    saved = int(max(lab.file("runs/train/out/checkpoints").glob("step-*")).name.split("-")[1])

    shutil.rmtree(lab.project / "trainer")
    shutil.copytree(ROOT / "trainer", lab.project / "trainer")
    lab.launch(*TRAIN.split(), tag="train", flags=["--wait"])
    lab.run("stop")

    assert int(re.search(r"step=(\d+)/", lab.log("train"))[1]) == saved + 1
    rows = lab.file("runs/train/out/metrics.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in rows] == list(range(1, len(rows) + 1))
    assert len(rows) > saved >= 3
    assert {old_agent} < set(lab.file(".dflashctl/agents").glob("*.pyz"))


def test_a_supervisor_of_the_last_release_is_understood_through_a_restart(lab, release):
    lab.configure(restarts=1)
    lab.cli = cli_of(release)
    lab.launch("steps:3", "hold", "first:thread:loader", "steps:3", "hold", flags=["--wait"])
    lab.cli = CLI
    watch = lab.start("watch", "--json")
    wait_for(lambda: "running" in watch.out)
    lab.release_job()
    [found] = json.loads(watch.finish(code=1).out.splitlines()[-1])["findings"]
    assert (found["id"], found["thread"], found["evidence"]) == ("thread-died", "loader", "log")

    wait_for(lambda: "step=3/" in lab.log().partition("restart 1 of 1")[2])
    status = lab.wait_for_state("running")
    assert [found["id"] for found in status["findings"]] == ["restarted"]
    assert (status["progress"]["step"], status["startup"]) == (3, None)
    assert lab.run("stop", "--json").json["state"] == "stopped"
    for command in ("status", "runs", "releases", "plot", "launch"):
        assert "damaged" not in lab.run(command).err

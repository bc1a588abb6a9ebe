"""The real trainer under the real torchrun, in two containers."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.rig.kinds import in_container
from tests.rig.pair import Pair
from tests.rig.waiting import wait_for
from tests.trainer import tiny

STEPS = 24
RUN = tiny.SMALL_RUN | {"steps": STEPS, "batches_per_step": 4, "checkpoint_every": 2}
TRAIN = ["train", *tiny.flags(RUN | {"target": "target", "data": "rows.jsonl", "output": "out"})]
# b's worker pauses after step 5 until it is killed, so that the run cannot end too soon.
PAUSING = """
import os, pathlib, runpy, sys, time

class Pausing:
    def __getattr__(self, name):
        return getattr(sys.__stdout__, name)

    def write(self, text):
        sys.__stdout__.write(text)
        if text.startswith("step=5/") and os.environ["RANK"] == "1" and not os.path.exists("pid"):
            pathlib.Path("pid").write_text(str(os.getpid()))
            time.sleep(600)

sys.stdout = Pausing()
runpy.run_module("trainer", run_name="__main__", alter_sys=True)
"""
# No restart cures b's error, while a only loses its peer, which a restart can cure.
GIVING_UP = """
import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank():
    import no_such_module
dist.barrier()
"""


def losses(metrics):
    return [json.loads(line)["loss"] for line in metrics.read_text().splitlines()]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """With the losses of one process."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(tiny.ROOT / "trainer", folder / "trainer")
    tiny.make_target(folder / "target")
    tiny.write_rows(folder / "rows.jsonl", tiny.PAIRS)
    (folder / "pausing.py").write_text(PAUSING)
    subprocess.run([sys.executable, "-m", "trainer", *TRAIN], cwd=folder, check=True)
    alone = losses(folder / "out/metrics.jsonl")
    assert len(alone) == STEPS
    shutil.rmtree(folder / "out")
    return folder, pytest.approx(alone, rel=1e-4)


@pytest.fixture
def pair(lab, project):
    shutil.copytree(project[0], lab.project, dirs_exist_ok=True)
    pair = Pair(lab)
    pair.configure(python=sys.executable, command="torchrun --nproc-per-node 1")
    return pair


def launch_and_kill_the_second_worker(lab, pair):
    lab.launch("pausing.py", *TRAIN)
    pid = pair.file("b", "runs/tl/pid")
    wait_for(lambda: pid.exists() and pid.read_text(), 240)
    pair.sh("b", f"kill -KILL {pid.read_text()}")


def assert_both_trained_the_drafter(pair, alone):
    for member in "ab":
        assert losses(pair.file(member, "runs/tl/out/metrics.jsonl")) == alone
    a, b = (load_file(pair.file(name, "runs/tl/out/drafter/model.safetensors")) for name in "ab")
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@in_container
def test_two_containers_train_one_drafter_with_the_losses_of_one_process(lab, pair, project):
    lab.run("deploy")
    lab.run("launch", "--tag", "tl", "--", "-m", "trainer", *TRAIN)
    watched = lab.run("watch", "--grep", f"step={STEPS}/")

    assert sorted(line.split(" loss")[0] for line in watched.out.splitlines()) == [
        f"{member} | step={STEPS}/{STEPS}" for member in "ab"
    ]
    assert pair.states() == ["succeeded"] * 2
    assert_both_trained_the_drafter(pair, project[1])


@in_container
def test_a_killed_worker_ends_the_run_on_both_and_is_blamed(lab, pair):
    launch_and_kill_the_second_worker(lab, pair)
    lab.run("watch", code=1)
    wait_for(lambda: pair.states() == ["failed"] * 2)

    status = lab.status()
    assert status["blamed"] == {"host": "b", "rank": 1}
    assert [(f["host"], f["id"]) for f in status["findings"]] == [
        ("b", "killed"),
        ("a", "peer-lost"),
    ]


@in_container
def test_each_member_restarts_by_itself_and_the_run_resumes_and_finishes(lab, pair, project):
    pair.configure(restarts=1)
    launch_and_kill_the_second_worker(lab, pair)
    outcome = ".dflashctl/records/*/outcome.json"
    wait_for(lambda: all(list(pair.file(member, "").glob(outcome)) for member in "ab"), 240)

    status = lab.run("status", "--json").json
    assert [(m["state"], m["restarts"]) for m in status["members"]] == [("succeeded", 1)] * 2
    assert re.search(r"resuming after step [46]\b", pair.log("a"))
    assert_both_trained_the_drafter(pair, project[1])


@in_container
def test_when_one_member_gives_up_the_other_does_not_wait_for_torchrun(lab):
    lab.write("ranks.py", GIVING_UP)
    pair = Pair(lab)
    pair.configure(
        python=sys.executable, command="torchrun --nproc-per-node 1 ranks.py", restarts=3
    )
    lab.launch()
    outcome = ".dflashctl/records/*/outcome.json"
    wait_for(lambda: all(list(pair.file(member, "").glob(outcome)) for member in "ab"), 240)

    status = lab.run("status", "--json", code=1).json
    assert [member["state"] for member in status["members"]] == ["failed"] * 2
    assert status["blamed"]["host"] == "b"
    gone = [(f["host"], f["message"]) for f in status["findings"] if f["id"] == "member-gone"]
    assert gone == [("a", "the member b has failed, and will not restart")]

"""The shipped project: its hosts.yaml, its recipe, the real trainer and the pretrained target."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from tests.rig.kinds import in_container, on_three_hosts
from tests.rig.proxmox import MODEL_CACHE

ROOT = Path(__file__).parents[2]
SHIPPED = yaml.safe_load((ROOT / "hosts.yaml").read_text())
# The recipe, cut down to a few steps.
SHORT = ["--max-rows", "2", "--max-new-tokens", "12", "--batch-tokens", "64", "--anchors", "8"]


@pytest.fixture(scope="module", autouse=True)
def model():
    """Fetched here, since the rig has no network."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = yaml.safe_load((ROOT / "examples/smollm2.yaml").read_text())["target"]
    AutoTokenizer.from_pretrained(name)
    AutoModelForCausalLM.from_pretrained(name)


def use_the_trainer(lab):
    for folder in SHIPPED["files"]:
        shutil.copytree(ROOT / folder, lab.project / folder)
    cache = "/root/.cache/huggingface" if lab.in_container else str(MODEL_CACHE)
    lab.configure(
        files=SHIPPED["files"],
        command=SHIPPED["command"],
        python=sys.executable,
        env={"HF_HUB_OFFLINE": "1", "HF_HOME": cache, "OMP_NUM_THREADS": "1"},
    )


def losses(lab):
    rows = lab.file("runs/tl/out/smollm2/metrics.jsonl").read_text().splitlines()
    return {row["step"]: row["loss"] for row in map(json.loads, rows)}


@on_three_hosts
def test_the_four_commands_train_a_drafter(lab):
    use_the_trainer(lab)
    lab.set_gpus(gpus=[{"index": 0, "name": "NVIDIA H100"}])

    assert "trainer/model.py" in lab.run("deploy", "--json").json["changed"]
    lab.run("launch", "--tag", "tl", "--", *SHORT, "--steps", "8")
    assert "H100" in lab.run("gpus").out
    watched = lab.run("watch", "--grep", "Error")

    assert watched.out == ""
    assert "tl: succeeded" in watched.err
    assert losses(lab)[8] < losses(lab)[1] - 1
    assert lab.file("runs/tl/out/smollm2/drafter/model.safetensors").exists()


@in_container
def test_a_relaunch_resumes_the_training_and_spares_a_bystander(lab):
    use_the_trainer(lab)
    bystander = lab.sh("python3 -c 'import time; time.sleep(600)' >/dev/null 2>&1 & echo $!")
    lab.launch(*SHORT, "--steps", "9999", flags=["--wait"])
    lab.run("watch", "--until", "step=2/")

    relaunched = lab.launch(*SHORT, "--steps", "9999", flags=["--wait", "--json"])

    first_step = int(re.search(r"step=(\d+)/", lab.log())[1])
    assert first_step > 2
    assert "killing" not in relaunched.err
    assert lab.alive(bystander.strip())
    lab.run("stop")
    assert list(losses(lab)) == list(range(1, len(losses(lab)) + 1))


def test_a_wheel_with_no_torch_drives_the_training_from_another_folder(lab, installed_wheel):
    lab.cli = [installed_wheel / "dflashctl"]
    use_the_trainer(lab)

    lab.configure(python=None)
    refused = lab.launch(flags=["--wait"], code=1).err
    assert re.search(rf"{installed_wheel}/python\S* -m pip install .*torch", refused)

    lab.configure(python=sys.executable)
    lab.launch(*SHORT, "--steps", "2")
    assert "step=2/2" in lab.run("watch").out


def test_init_makes_the_trainer_its_own_smoke_test_which_reads_behind_links(lab, tmp_path):
    lab.run("init", "--local", "--trainer", "--force", "--python", sys.executable)
    recipe, hosts = lab.project / "examples/smollm2.yaml", lab.project / "hosts.yaml"
    recipe.write_text(recipe.read_text().replace("examples/prompts.jsonl", "data/rows.jsonl"))
    env = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(MODEL_CACHE), "OMP_NUM_THREADS": "1"}
    (data := tmp_path / "corpus").mkdir()
    hosts.write_text(hosts.read_text() + yaml.safe_dump({"env": env, "links": {"data": str(data)}}))
    (data / "rows.jsonl").write_text('{"prompt": "Why?"}\n')

    assert "the smoke test passed" in lab.launch("--help").err
    assert [path.name for path in data.iterdir()] == ["rows.jsonl"]

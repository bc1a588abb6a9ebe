"""From data to the best run of an unchanged HF Trainer script, with no ssh typed."""

import itertools
import json
import shutil
import sys

from tests.frameworks.jobs import OFFLINE, SCRIPTS
from tests.rig.kinds import in_container

RATES = ["1e-5", "1e-3", "3e-2", "1e-2", "1e-4", "3e-3"]
FLAGS = "--output_dir out --max_steps 20 --eval_strategy steps --eval_steps 5 --use_cpu"


def lowest_eval_loss(folder):
    history = json.loads((folder / "out/trainer_state.json").read_text())["log_history"]
    return min(row["eval_loss"] for row in history if "eval_loss" in row)


@in_container
def test_push_sweep_wait_pick_pull_and_remove(lab):
    shutil.copy(SCRIPTS / "finetune.py", lab.project)
    rows = (json.dumps([(start + n) % 32 for n in range(8)]) for start in range(32))
    lab.write("corpus/train.jsonl", "\n".join(rows))
    lab.set_gpus(gpus=[{"index": number, "memory.used": 0} for number in range(2)])
    lab.configure(
        command=f'echo "on GPU $CUDA_VISIBLE_DEVICES."; python finetune.py {FLAGS}',
        python=sys.executable,
        env=OFFLINE,
        exclude=["hosts.yaml", "corpus"],
        links={"data": "/workspace/data"},
    )

    lab.run("push", "corpus")
    flags = ["--tag", "lr", "--param", f"lr={','.join(RATES)}", "--deploy", "--need-gpus", "1"]
    lab.run("sweep", *flags, "--", "--learning_rate", "{lr}")
    lab.run("wait", "lr-*")

    ranking = ["runs", "--tag", "lr-*", "--sort", "eval_loss"]
    runs = lab.run(*ranking, "--json").json["runs"]
    losses = {f"lr-{rate}": lowest_eval_loss(lab.file(f"runs/lr-{rate}")) for rate in RATES}
    assert [(run["tag"], run["best"]) for run in runs] == sorted(losses.items(), key=lambda x: x[1])
    best = runs[0]["tag"]
    headings, _, first, *_ = map(str.split, lab.run(*ranking).out.splitlines())
    assert (headings[1:3], first[1:3]) == (["tag", "lr"], [best, best.removeprefix("lr-")])

    def overlap(a, b):
        first, second = sorted((a, b), key=lambda run: run["started"])
        return second["started"] < first["started"] + first["seconds"]

    assert all(f"on GPU {run['gpu_ids'][0]}." in lab.log(run["tag"]) for run in runs)
    together = [pair for pair in itertools.combinations(runs, 2) if overlap(*pair)]
    assert {str(sorted(run["gpu_ids"] for run in pair)) for pair in together} == {"[[0], [1]]"}

    lab.run("pull", "--tag", best, "out", "--to", "best")
    weights = lab.file(f"runs/{best}/out/model.safetensors").read_bytes()
    assert (lab.project / "best/out/model.safetensors").read_bytes() == weights

    lab.run("rm", "lr-*", "--keep", best, "--force")
    assert [folder.name for folder in lab.file("runs").iterdir()] == [best]
    assert lab.file("data/corpus/train.jsonl").exists()
    after = lab.run(*ranking, "--json").json["runs"]
    assert [(run["state"], run["best"]) for run in after] == [
        ("succeeded", r["best"]) for r in runs
    ]

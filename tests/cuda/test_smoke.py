"""`train --smoke` on GPUs, and a second launch that keeps the first one's compile cache."""

import json
import shutil
import subprocess
import sys
import uuid

import transformers

from tests.mock_cuda import qwen3, runner
from tests.trainer import tiny


def launch(folder, **settings):
    recipe = tiny.ROOT / "examples/qwen3-8b-8gpu.yaml"
    command = [sys.executable, "-m", "tests.cuda.smoke_run", "train", "--smoke"]
    command += tiny.flags({"config": recipe, **settings})
    env = runner.environment(gpus=2)
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    assert counts["cli"] == str(folder / "trainer/cli.py")
    return done.stderr, counts


def test_it_runs_on_too_few_gpus_and_a_relaunch_elsewhere_compiles_no_kernel(tmp_path):
    target, data = tmp_path / "target", tiny.write_rows(tmp_path / "rows.jsonl", tiny.PAIRS)
    transformers.Qwen3Config(**qwen3.QWEN3_8B).save_pretrained(target)
    tiny.tokenizer().save_pretrained(target)

    log, _ = launch(tiny.ROOT, target=target, data=data)
    assert "target-2 on cuda:0, drafter-0 on cuda:1" in log
    assert "each 3072 tokens with 512 blocks of 16" in log
    assert "using 5 tuned parts" in log

    # A path that no earlier test can have put in the cache.
    release = tmp_path / uuid.uuid4().hex
    shutil.copytree(tiny.ROOT / "trainer", release / "trainer")
    _, counts = launch(release, target=target, data=data, seed=1, lr=1e-4)
    assert counts["fxgraph_cache_hit"] >= 4
    assert not {"fxgraph_cache_miss", "fxgraph_cache_bypass", "autograd_cache_miss"} & set(counts)

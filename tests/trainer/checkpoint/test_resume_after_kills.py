"""A run that is killed again and again ends as an unbroken one does."""

import json
import subprocess
import sys

from safetensors.torch import load_file

from tests.trainer import tiny

# Forks spare each life the seconds that the imports take. Each is killed at a random moment soon
# after a call of one of the functions that write, so that no kill is spent on the start-up.
KILLER = """
import itertools, json, os, random, signal, sys, threading
import torch._dynamo, transformers.models.llama.modeling_llama, trainer.commands.train
from trainer import cli
from trainer.checkpoint import export, storage
from trainer.training import loop
from trainer.target import responses
from trainer.data import token_cache

def doom(owner, name, call, delay):
    original, calls = getattr(owner, name), itertools.count(1)
    def doomed(*args, **kwargs):
        if next(calls) == call:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return original(*args, **kwargs)
    setattr(owner, name, doomed)

draws, endings = random.Random(0), []
lives = [(responses, "response_workers", 1, 0.01), (token_cache, "_write", 1, 0.005)]
for _ in range(4):
    lives += [(storage, "_fill", 2, 0.003), (storage, "sync", draws.randint(6, 10), 0.001)]
    lives += [(loop.Loop, "_step", 3, 0.05)]
for life in [*lives, (export, "save_file", 1, 0), None]:
    delay = life and draws.uniform(0, life[3])
    if (child := os.fork()) == 0:
        if life:
            doom(*life[:3], delay)
        os._exit(cli.main(sys.argv[1:]))
    endings.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
print(json.dumps(endings))
"""


def test_sigkill_at_random_moments_changes_no_weight(job, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rows = [*tiny.PAIRS, *({"prompt": text} for text in tiny.PROMPTS)]
    job.settings |= {"data": tiny.write_rows(tmp_path / "d.jsonl", rows), "max_new_tokens": 8}
    job.settings |= {"steps": 90, "checkpoint_every": 2, "held_out_rows": 1, "held_out_every": 7}
    job.settings |= {"target_devices": "cpu,cpu", "drafter_devices": "cpu,cpu"}
    command = [sys.executable, "-c", KILLER, *job.arguments()]
    done = subprocess.run(command, cwd=tiny.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    endings = json.loads(done.stdout.splitlines()[-1])
    assert (set(endings), endings[-1]) == ({-9, 0}, 0), done.stderr
    assert endings.count(-9) >= 10
    assert done.stderr.count("resuming after step") >= 8
    assert "damaged" not in done.stderr

    unbroken = tmp_path / "unbroken"
    assert job.run(output=unbroken) == 0
    assert job.weights() == job.weights(unbroken)
    assert job.column("loss") == job.column("loss", unbroken)
    ours, theirs = (load_file(d / "drafter/model.safetensors") for d in (job.output, unbroken))
    assert all(ours[name].equal(weight) for name, weight in theirs.items())

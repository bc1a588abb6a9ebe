"""The commands that users type: `trainer train`, and dflashctl on this machine."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.gpu_check.check import ROOT, CheckFailed, Setup, Skipped
from benchmarks.gpu_check.training import target_config
from dflashctl.agent.common.messages import Place
from dflashctl.agent.system.nvidia import read_gpus
from trainer import cli
from trainer.target.random_model import random_model
from trainer.utils.seeds import generator

_RECIPE_KEYS = "batch_tokens", "anchors", "block_size", "drafter_layers", "batches_per_step"
_TAG = "gpu-check"


def _write_recipe(setup: Setup, folder: Path) -> Path:
    """Write a random target whose words are numbers, rows of those, and a recipe for them."""
    size, draws = setup.small, generator(0, "rows")
    core = Tokenizer(models.WordLevel({str(n): n for n in range(size.words - 1)}, "0"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="0")  # type: ignore[no-untyped-call]
    tokenizer.save_pretrained(folder / "target")
    random_model(target_config(size), torch.bfloat16).save_pretrained(folder / "target")
    lengths = torch.randint(8, (size.settings.batch_tokens or 0) // 2, (100,), generator=draws)
    rows = (torch.randint(1, size.words - 1, (n,), generator=draws) for n in lengths.tolist())
    texts = (json.dumps({"text": " ".join(map(str, row.tolist()))}) for row in rows)
    (folder / "rows.jsonl").write_text("\n".join(texts))
    recipe = {key: getattr(size.settings, key) for key in _RECIPE_KEYS}
    recipe |= {"target": str(folder / "target"), "data": str(folder / "rows.jsonl")}
    recipe |= {"target_devices": setup.devices[0], "held_out_rows": 2, "steps": setup.steps}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def a_resumed_run_gives_the_same_bits(setup: Setup) -> Iterator[str]:
    folder, half = setup.folder / "resume", setup.steps // 2
    recipe = _write_recipe(setup, folder)

    def train(output: Path) -> bytes:
        arguments = "--config", recipe, "--output", output, "--checkpoint-every", half
        if code := cli.main(["train", *map(str, arguments)]):
            raise CheckFailed(f"train exited with {code}")
        return (output / "drafter/model.safetensors").read_bytes()

    unbroken = train(folder / "unbroken")
    yield f"train took {setup.steps} steps, validated, saved and exported"
    later = shutil.ignore_patterns("drafter", f"step-{setup.steps:08}")
    if train(shutil.copytree(folder / "unbroken", folder / "resumed", ignore=later)) != unbroken:
        raise CheckFailed(f"resumed from step {half}, it exported other weights")
    yield f"resumed from step {half}, it exported the same bytes"


def _require(program: str) -> None:
    if not shutil.which(program):
        raise Skipped(f"{program} is not on the PATH")


def nvidia_smi_agrees_with_torch(setup: Setup) -> Iterator[str]:
    """dflashctl's reader of nvidia-smi needs no package, so this runs where `job` cannot."""
    _require("nvidia-smi")
    held = torch.ones(1, device=setup.devices[0])
    gpus = read_gpus(cast(Place, {"in_container": False}))
    for gpu in gpus:
        yield ", ".join(f"{key} {value}" for key, value in gpu.items() if value not in (None, []))
    own = torch.cuda.get_device_properties(held.device)
    found = [gpu for gpu in gpus if str(own.uuid) in (gpu["uuid"] or "")]
    if "MIG" in own.name:
        raise Skipped("nvidia-smi lists whole GPUs, and torch has a MIG slice")
    if not found or found[0]["fault"]:
        raise CheckFailed(f"dflashctl finds no working GPU with torch's UUID, {own.uuid}")
    if not (found[0]["memory_used_mib"] and found[0]["memory_total_mib"]):
        raise CheckFailed("dflashctl reads no memory in use, though this check holds some")


def dflashctl_runs_a_job(setup: Setup) -> Iterator[str]:
    """It has its own project, workspace and tmux server, and clears no cache."""
    _require("tmux")
    _require("nvidia-smi")
    folder = setup.folder / "job"
    project, recipe = folder / "project", _write_recipe(setup, folder)
    shutil.copytree(ROOT / "trainer", project / "trainer", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(recipe, project)
    command = "python -m trainer train --config recipe.yaml --output out"
    hosts = {"hosts": {"local": {}}, "command": command, "python": sys.executable}
    (project / "hosts.yaml").write_text(json.dumps(hosts))
    env = {k: v for k, v in os.environ.items() if k != "TMUX" and not k.startswith("DFLASHCTL_")}
    env |= {"TMUX_TMPDIR": str(folder), "XDG_CACHE_HOME": str(folder / "cache")}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), env.get("PYTHONPATH")]))

    # One on the PATH may have packages that this Python lacks. It too runs the code in ROOT.
    program = ["dflashctl"] if shutil.which("dflashctl") else [sys.executable, "-m", "dflashctl"]

    def run(*arguments: str) -> subprocess.CompletedProcess[str]:
        command = [*program, *arguments]
        done = subprocess.run(command, cwd=project, env=env, capture_output=True, text=True)
        print(f"$ dflashctl {' '.join(arguments)}\n{done.stdout}{done.stderr}")
        return done

    def dflashctl(*arguments: str) -> str:
        done = run(*arguments)
        if missing := re.search(r"^ModuleNotFoundError: (.*)\n\Z", done.stderr, re.MULTILINE):
            raise Skipped(f"dflashctl cannot run: {missing[1]}; install it with: pip install .")
        if done.returncode:
            raise CheckFailed(f"dflashctl {arguments[0]} exited with {done.returncode}")
        return (done.stdout + done.stderr).strip()

    dflashctl("deploy")
    yield "deploy: the trainer passed the checks, and was sent"
    try:
        dflashctl("launch", "--tag", _TAG, "--keep-cache", "--wait")
        yield "launch: the job made progress"
        shown = dflashctl("gpus")
        if "no NVIDIA GPU" in shown:
            raise CheckFailed("dflashctl gpus found no GPU")
        yield shown
        watched = dflashctl("watch")
        verdict = re.search(rf"{_TAG}: succeeded.*", watched)
        if not verdict or f"step={setup.steps}/" not in watched:
            raise CheckFailed("dflashctl watch did not show the last step and a success")
        yield f"watch: {verdict[0]}"
    finally:
        run("stop", "--all", "--now")

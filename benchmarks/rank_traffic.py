"""The bytes that ranks send in a step, and where the network would limit a large run.

    python -m benchmarks.rank_traffic

It runs the real `train` under torchrun, on Gloo, in a network namespace of its own, and reads the
counter of that namespace's loopback as each step ends. Linux only, with `unshare` and `ip`.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

_INSIDE = "--inside"
_STEPS = 9
_WORDS = [f"w{n}" for n in range(64)]
_RANKS = (2, 4, 8)

# Qwen3-8B and the paper's batch.
_WIDTH, _MLP, _QUERIES, _KEYS, _VOCABULARY = 4096, 12288, 4096, 1024, 151936
_LAYERS, _TAPS, _TARGET_LAYERS_RUN = 5, 5, 34
_TOKENS, _ANCHORS, _BLOCK = 3072, 512, 16
_FLOPS = 400e12


def ring_bytes(weights: int, ranks: int) -> float:
    """What one rank sends in a ring all-reduce of fp32 gradients."""
    return 2 * 4 * weights * (ranks - 1) / ranks


def write_inputs(folder: Path) -> None:
    library: Any = transformers
    special = ["<pad>", "<end>", "<mask>"]
    core = Tokenizer(models.WordLevel({w: i for i, w in enumerate([*special, *_WORDS])}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(special)
    words = library.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<end>"
    )
    words.save_pretrained(folder / "target")
    shape = {"hidden_size": 256, "intermediate_size": 768, "num_attention_heads": 4}
    config = library.LlamaConfig(
        vocab_size=len(words), num_hidden_layers=8, bos_token_id=None, eos_token_id=1, **shape
    )
    library.LlamaForCausalLM(config).save_pretrained(folder / "target")
    rows = (json.dumps({"text": " ".join(_WORDS[n:])}) for n in range(32))
    (folder / "rows.jsonl").write_text("\n".join(rows))


def sent() -> int:
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.split(":")[1].split()[8]) for line in lines if "lo:" in line)


def measure(folder: Path, ranks: int, *, sharded: bool) -> tuple[int, float]:
    """The drafter's count of weights, and the median bytes that one rank sent in a step."""
    output = folder / f"{ranks}-{sharded}"
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", "-m", "trainer", "train", f"--output={output}"]
    command += [f"--target={folder / 'target'}", f"--data={folder / 'rows.jsonl'}"]
    command += [f"--steps={_STEPS}", f"--batches-per-step={ranks}", f"--shard-optimizer={sharded}"]
    command += ["--batch-tokens=256", "--target-devices=cpu", "--mask-token-id=2"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdout
        readings = [sent() for line in process.stdout if line.startswith(b"step=")]
    if process.returncode:
        sys.exit((folder / "log").read_text())
    weights = sum(w.numel() for w in load_file(output / "drafter/model.safetensors").values())
    return weights, median(torch.tensor(readings).diff().tolist()) / ranks


def calculate(overhead: float) -> None:
    """For Qwen3-8B with one rank on each GPU. Attention's scores, a few percent, are left out."""
    keys = 2 * _WIDTH * _KEYS
    layer = 2 * _WIDTH * _QUERIES + keys + 3 * _WIDTH * _MLP
    fc = _TAPS * _WIDTH * _WIDTH
    weights = _LAYERS * layer + fc
    target = 2 * _TOKENS * _TARGET_LAYERS_RUN * layer
    drafter = 6 * _LAYERS * (_ANCHORS * _BLOCK * layer + _TOKENS * keys) + 4 * _TOKENS * fc
    head = 4 * _ANCHORS * (_BLOCK - 1) * _WIDTH * _VOCABULARY
    flop = target + drafter + head
    batch_s = flop / _FLOPS
    print(f"\nCalculated: {weights:,} weights; a batch is {flop / 1e12:.0f} TFLOP, {batch_s:.2f} s")
    print("GPUs  GB a step  seconds at 10, 25, 100, 400 Gbit/s", end="  ")
    print("Gbit/s that equal the compute of 1, 4, 16 batches a GPU, and of 512 in all")
    for gpus in (8, 64, 512):
        gigabits = 8 * overhead * ring_bytes(weights, gpus) / 1e9
        even = " ".join(f"{gigabits / (n * batch_s):6.1f}" for n in (1, 4, 16, 512 / gpus))
        times = " ".join(f"{gigabits / speed:6.2f}" for speed in (10, 25, 100, 400))
        print(f"{gpus:4} {gigabits / 8:10.2f}  {times:34}  {even}")


def main() -> None:
    if sys.argv[1:] != [_INSIDE]:
        again = [sys.executable, "-m", "benchmarks.rank_traffic", _INSIDE]
        sys.exit(subprocess.run(["unshare", "--map-root-user", "--net", *again]).returncode)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    whole = []
    with tempfile.TemporaryDirectory() as scratch:
        write_inputs(folder := Path(scratch))
        print("ranks  optimizer    weights  bytes a rank and step  ring formula  ratio")
        for ranks in _RANKS:
            for sharded in (False, True):
                weights, measured = measure(folder, ranks, sharded=sharded)
                formula, name = ring_bytes(weights, ranks), "sharded" if sharded else "whole"
                print(
                    f"{ranks:5}  {name:9} {weights:10,} {measured:22,.0f} {formula:13,.0f} "
                    f"{measured / formula:6.3f}",
                    flush=True,
                )
                if not sharded:
                    whole.append(measured / formula)
    calculate(max(whole))


if __name__ == "__main__":
    main()

"""The trainer's peak memory on some data, beside that on ten times as much.

    python -m benchmarks.data_memory

Each run is a whole `train`: checking, tokenizing and a few steps. The target is tiny, so that the
data is all that could grow. It downloads SmolLM2's tokenizer. Linux only.
"""

import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

_ROWS = (5_000, 50_000)
_FORMATS = ("jsonl", "json", "parquet", "json.hub", "parquet.hub")


def _rows(words: list[str], count: int) -> Iterator[dict[str, str]]:
    draws = random.Random(0)
    for _ in range(count):
        prompt, response = (" ".join(draws.choices(words, k=k)) for k in (50, 250))
        yield {"prompt": prompt, "response": response}


def write_inputs(folder: Path) -> None:
    import pyarrow.parquet
    import transformers

    library: Any = transformers
    tokenizer = library.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(folder / "target")
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = library.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=4, **shape)
    library.LlamaForCausalLM(config).save_pretrained(folder / "target")
    words = sorted(
        word[1:] for word in tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isalpha()
    )
    for count in _ROWS:
        rows = list(_rows(words, count))
        (folder / f"{count}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        (folder / f"{count}.json").write_text(json.dumps(rows))
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"{count}.parquet")
        # Folders that are laid out like data sets of the Hub.
        for form in ("json", "parquet"):
            (hub := folder / f"{count}.{form}.hub" / "data").mkdir(parents=True)
            (hub.parent / "README.md").touch()
            os.link(folder / f"{count}.{form}", hub / f"train.{form}")


def train(folder: Path, data: Path) -> tuple[int, float]:
    """Peak resident MiB, and seconds."""
    command = [sys.executable, "-m", "trainer", "train", "--steps=5", "--held-out-rows=0"]
    command += [f"--target={folder / 'target'}", f"--data={data}", f"--output={data}.run"]
    log, began = folder / "log", time.perf_counter()
    opening = os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600
    actions = [opening, (os.POSIX_SPAWN_DUP2, 1, 2)]
    env = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")}
    child = os.posix_spawn(sys.executable, command, env, file_actions=actions)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(log.read_text())
    return usage.ru_maxrss // 1024, time.perf_counter() - began


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        # In another process, because a child's peak memory starts from its parent's.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_inputs, folder).result()
        print(f"{'':11} {'rows':>7} {'file MiB':>9} {'peak MiB':>9} {'seconds':>8}")
        for form in _FORMATS:
            for count in _ROWS:
                data = folder / f"{count}.{form}"
                peak, seconds = train(folder, data)
                size = sum(path.stat().st_size for path in [data, *data.rglob("*")]) // 2**20
                print(f"{form:11} {count:7} {size:9} {peak:9} {seconds:8.0f}", flush=True)


if __name__ == "__main__":
    main()

"""llama.cpp's speed on this CPU with a drafter, beside its speed without one in the same run.

    python -m benchmarks.llama_cpp_speed --target MODEL --drafter DIR --data FILE [--drafts 3 7]

`scripts/test` installs the converter, and a server that is built for any CPU. Give `--server` one
that is built for yours, which is much faster at verifying drafts.

Decoding is greedy, one prompt at a time. The servers take turns prompt by prompt, so that a change
in the machine's speed affects all equally. Times are llama.cpp's own. The speedup includes reading
the prompt, which a drafter makes slower.
"""

import argparse
import importlib
import json
import logging
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from trainer.checkpoint.hf_format import load_config
from trainer.checkpoint.pretrained import locate
from trainer.data.dataset import read_data
from trainer.target.loading import Target

# Imported by name, since the tests have no type annotations.
llama_cpp = importlib.import_module("tests.trainer.helpers.llama_cpp")

_Answers = list[dict[str, Any]]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--target", required=True, help="a model's folder or Hugging Face name")
    add("--drafter", required=True, type=Path, help="an export, or a run's folder")
    add("--data", required=True, type=Path, help="prompts, as `eval` reads them")
    add("--max-rows", type=int, default=20)
    add("--max-new-tokens", type=int, default=128)
    add("--thinking", type=json.loads, choices=[True, False], metavar="true|false")
    add("--drafts", type=int, nargs="+", help="drafts to verify at once; default: the whole block")
    add("--outtype", default="f16", choices=["f32", "f16", "bf16", "q8_0"], help="of both models")
    add("--threads", type=int, default=os.cpu_count())
    add("--server", help="a llama-server program; default: the tests' server")
    return parser.parse_args()


@contextmanager
def _serve(
    program: str, model: Path, drafter: Path | None, drafts: int, context: int, threads: int
) -> Iterator[Any]:
    command = [program, "--model", model, "--host", "127.0.0.1", "--port", 0, "--offline"]
    command += ["--parallel", 1, "--ctx-size", context, "--threads", threads]
    if drafter:
        command += ["--model-draft", drafter, "--spec-type", "draft-dflash"]
        command += ["--spec-draft-n-max", drafts]
    log = model.with_name(f"server-{drafts}.log")
    with (
        log.open("wb") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process,
    ):
        try:
            while not (ready := re.search(rb"listening on (http://\S+)", log.read_bytes())):
                if process.poll() is not None:
                    raise SystemExit(f"error: {program} ended:\n{log.read_text(errors='replace')}")
                time.sleep(0.1)
            yield llama_cpp.Server(ready[1].decode())
        finally:
            process.kill()


def _measure(options: argparse.Namespace) -> dict[int, _Answers]:
    """The number of drafts -> the server's answers. 0 is the server without a drafter."""
    source, drafter = options.target, locate(options.drafter)
    if not Path(source).is_dir():
        needed = ["*.json", "*.txt", "*.model", "*.safetensors"]
        source = snapshot_download(source, allow_patterns=needed)
    target = Target(options.target, torch.float32, options.thinking)
    prompts = [target.prompt_ids(row) for row in read_data(options.data, options.max_rows)]
    block_size = load_config(drafter).block_size
    answers: dict[int, _Answers] = {n: [] for n in [0, *(options.drafts or [block_size - 1])]}
    if not 0 <= min(answers) <= max(answers) < block_size:
        raise SystemExit(f"error: --drafts takes 1 to {block_size - 1} for this drafter")
    context = max(map(len, prompts)) + options.max_new_tokens + block_size
    request = {"n_predict": options.max_new_tokens, "temperature": 0, "cache_prompt": False}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = llama_cpp.convert(source, scratch / "target.gguf", None, options.outtype)
        draft = llama_cpp.convert(drafter, scratch / "drafter.gguf", source, options.outtype)
        sizes = {"context": context, "threads": options.threads}
        serve = partial(_serve, options.server) if options.server else llama_cpp.serve
        servers = {
            n: stack.enter_context(serve(model, draft if n else None, n, **sizes)) for n in answers
        }
        # The first prompt also runs once untimed.
        for prompt in [prompts[0], *prompts]:
            for n, server in servers.items():
                answers[n].append(server.post("/completion", prompt=prompt, **request))
    return {n: of_server[1:] for n, of_server in answers.items()}


def _total(answers: _Answers, *keys: str) -> float:
    return float(sum(answer["timings"].get(key, 0) for answer in answers for key in keys))


def _rate(answers: _Answers) -> float:
    return 1000 * _total(answers, "predicted_n") / _total(answers, "prompt_ms", "predicted_ms")


def main() -> None:
    options = _arguments()
    logging.basicConfig(level=logging.ERROR)  # Or the converter lists every tensor.
    measured = _measure(options)
    plain = measured[0]
    print(f"{len(plain)} prompts, {options.outtype}, threads: {options.threads}")
    print("drafts  tokens/s  speedup  tokens a pass  ms a pass  ms a prompt  same text")
    for drafts, answers in measured.items():
        # The first token comes with the prompt. Each later pass gains one and its accepted drafts.
        tokens = _total(answers, "predicted_n") - len(answers)
        passes = max(tokens - _total(answers, "draft_n_accepted"), 1)
        same = sum(a["content"] == b["content"] for a, b in zip(answers, plain, strict=True))
        print(
            f"{drafts or 'none':>6}  {_rate(answers):8.1f}  {_rate(answers) / _rate(plain):7.2f}  "
            f"{tokens / passes:13.2f}  "
            f"{_total(answers, 'predicted_ms') / passes:9.2f}  "
            f"{_total(answers, 'prompt_ms') / len(answers):11.1f}  {same:9}"
        )


if __name__ == "__main__":
    main()

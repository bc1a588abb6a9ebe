"""The model card of an export: what the drafter is for, and the commands that serve it."""

import json
import os
import re
import shlex
from pathlib import Path

import yaml

from trainer.checkpoint import servers
from trainer.checkpoint.metadata import Record
from trainer.checkpoint.pretrained import is_on_hub
from trainer.utils.log import count


def model_card(record: Record, folder: Path) -> str:
    target = record.target["name"]
    header: dict[str, object] = {"tags": ["dflash", "speculative-decoding"]}
    # The Hub refuses a card whose base model is not a Hub model name.
    if is_on_hub(target):
        header["base_model"] = target
    method = "DFlash2" if record.architecture["method"] == "dflash2" else "DFlash"
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# A {method} drafter",
        "This model speeds up one target by speculative decoding, and is of no use without it:",
        _code(target, "text"),
        "\n".join(_facts(record)),
    ]
    if start := record.settings.get("init_from"):
        parts += ["Its training began from this drafter:", _code(start, "text")]
    return "\n\n".join([*parts, "## Serving", *_serving(record, folder)]) + "\n"


def _facts(record: Record) -> list[str]:
    shape = record.drafter
    facts = [
        f"It has {count(shape['num_hidden_layers'], 'layer')}, reads the target's layers "
        f"{shape['target_layer_ids']}, and drafts {count(shape['block_size'] - 1, 'token')} "
        "at a time."
    ]
    if window := shape.get("sliding_window"):
        facts.append(f"Its layers {shape['sliding_layers']} see the last {window} positions.")
    facts.append(
        f"It was trained for {count(record.step, 'step')} on {count(record.data['rows'], 'row')}."
    )
    if record.held_out:
        facts.append(
            f"At step {record.held_out['step']} its acceptance length on held-out rows was "
            f"{record.held_out['acceptance_length']:.2f}."
        )
    if (thinking := record.settings.get("thinking")) is not None:
        facts.append(f"Its data was rendered with `enable_thinking` set to {json.dumps(thinking)}.")
    return facts


def _serving(record: Record, folder: Path) -> list[str]:
    # A shell does not expand a quoted ~.
    target, drafter = os.path.expanduser(record.target["name"]), str(folder)
    vllm, sglang = serving_commands(
        target, drafter, record.drafter["block_size"], record.settings.get("thinking")
    )
    *conversions, llama = _llama_cpp_commands(record, target, drafter)
    if context := record.target.get("context"):
        vllm += ["--max-model-len", str(context)]
        sglang += ["--context-length", str(context)]
        llama += ["--ctx-size", str(context)]
    recipes = {
        servers.VLLM: ("With vLLM:", [vllm]),
        servers.SGLANG: ("With SGLang:", [sglang]),
        servers.LLAMA_CPP: (
            "With llama.cpp, whose source is in the folder `llama.cpp`:",
            [*conversions, llama],
        ),
    }
    parts = ["\n".join(f"- {line}" for line in servers.summary(record))]
    usable = [recipe for name, recipe in recipes.items() if name not in servers.obstacles(record)]
    if usable:
        parts.append("Change the drafter's path if this folder has moved.")
    for lead, commands in usable:
        parts += [lead, _code("\n".join(map(shlex.join, commands)), "sh")]
    return parts


def serving_commands(
    target: str, drafter: str, block_size: int, thinking: bool | None = None
) -> tuple[list[str], list[str]]:
    """The vLLM and SGLang commands. vLLM counts only the drafts, and SGLang the whole block.

    Every server tells DFlash2 from DFlash by the drafter's config, so their commands are the same.
    """
    config = {"method": "dflash", "model": drafter, "num_speculative_tokens": block_size - 1}
    vllm = ["vllm", "serve", target, "--speculative-config", json.dumps(config)]
    sglang = ["python", "-m", "sglang.launch_server", "--model-path", target]
    sglang += ["--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", drafter]
    sglang += ["--speculative-num-draft-tokens", str(block_size)]
    if thinking is None:
        return vllm, sglang
    template = ["--default-chat-template-kwargs", json.dumps({"enable_thinking": thinking})]
    return vllm + template, sglang + template


def _llama_cpp_commands(record: Record, target: str, drafter: str) -> list[list[str]]:
    commands = []
    if is_on_hub(target):
        # The converter reads the target's tokenizer from a folder only.
        name, target = target, target.replace("/", "--")
        commands.append(["hf", "download", name, "--local-dir", target])
    convert = ["python", "llama.cpp/convert_hf_to_gguf.py", "--outtype", "bf16"]
    # Without it the converter demands a hybrid's own draft layers, which fine-tuning often drops.
    no_mtp = ["--no-mtp"] if servers.family(record).startswith(("qwen3_next", "qwen3_5")) else []
    commands.append([*convert, target, *no_mtp, "--outfile", "target.gguf"])
    commands.append([*convert, drafter, "--target-model-dir", target, "--outfile", "drafter.gguf"])
    serve = ["llama-server", "--model", "target.gguf", "--model-draft", "drafter.gguf"]
    drafts = record.drafter["block_size"] - 1
    serve += ["--spec-type", "draft-dflash", "--spec-draft-n-max", str(drafts)]
    if (thinking := record.settings.get("thinking")) is not None:
        serve += ["--reasoning", "on" if thinking else "off"]
    return [*commands, serve]


def _code(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"

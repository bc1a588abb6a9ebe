"""The model card of an export: what the drafter is for, and the commands that serve it."""

import json
import re
import shlex
from pathlib import Path

import yaml

from trainer.checkpoint.metadata import Record
from trainer.utils.log import count


def model_card(record: Record, folder: Path) -> str:
    target, shape = record.target["name"], record.drafter
    header: dict[str, object] = {"tags": ["dflash", "speculative-decoding"]}
    # The Hub refuses a card whose base model is not a Hub model name.
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", target) and not Path(target).exists():
        header["base_model"] = target
    facts = [
        f"It has {count(shape['num_hidden_layers'], 'layer')}, reads the target's layers "
        f"{shape['target_layer_ids']}, and drafts {count(shape['block_size'] - 1, 'token')} "
        "at a time.",
        f"It was trained for {count(record.step, 'step')} on {count(record.data['rows'], 'row')}.",
    ]
    if record.held_out:
        facts.append(
            f"At step {record.held_out['step']} its acceptance length on held-out rows was "
            f"{record.held_out['acceptance_length']:.2f}."
        )
    if (thinking := record.settings.get("thinking")) is not None:
        facts.append(f"Its data was rendered with `enable_thinking` set to {json.dumps(thinking)}.")
    vllm, sglang = serving_commands(target, str(folder), shape["block_size"])
    return "\n\n".join(
        [
            f"---\n{yaml.safe_dump(header)}---",
            "# A DFlash drafter",
            "This model speeds up one target by speculative decoding, and is of no use without it:",
            _code(target, "text"),
            "\n".join(facts),
            "## Serving",
            "Change the drafter's path if this folder has moved. With vLLM:",
            _code(shlex.join(vllm), "sh"),
            "With SGLang:",
            _code(shlex.join(sglang), "sh") + "\n",
        ]
    )


def serving_commands(target: str, drafter: str, block_size: int) -> tuple[list[str], list[str]]:
    """The vLLM and SGLang commands. vLLM counts only the drafts, and SGLang the whole block."""
    config = {"method": "dflash", "model": drafter, "num_speculative_tokens": block_size - 1}
    vllm = ["vllm", "serve", target, "--speculative-config", json.dumps(config)]
    sglang = ["python", "-m", "sglang.launch_server", "--model-path", target]
    sglang += ["--speculative-algorithm", "DFLASH", "--speculative-draft-model-path", drafter]
    return vllm, [*sglang, "--speculative-num-draft-tokens", str(block_size)]


def _code(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"

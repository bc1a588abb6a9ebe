"""Tiny random targets with a byte-level tokenizer, and ways to run the trainer on them."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trainer.cli import main

ROOT = Path(__file__).parents[2]
SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>", "<|reserved|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PAIRS = [
    {"prompt": f"Count from {n}.", "response": " ".join(map(str, range(n, 2 * n + 4)))}
    for n in range(9)
]
SMALL_RUN = {
    "steps": 6,
    "block_size": 4,
    "drafter_layers": 2,
    "batch_tokens": 128,
    "anchors": 12,
    "batches_per_step": 3,
    "lr": 3e-3,
    "target_devices": "cpu",
}


def tokenizer(template=CHATML, special=SPECIAL):
    symbols = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<|pad|>", eos_token="<|im_end|>", chat_template=template
    )


def make_target(folder, family="llama", seed=0, special=SPECIAL, **changes):
    words = tokenizer(special=special)
    shape = {
        "vocab_size": len(words),
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 6,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 256,
        "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
        "initializer_range": 0.2,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "bos_token_id": None,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(family, **(shape | changes))
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


class Job:
    """`python -m trainer train` on one output folder."""

    def __init__(self, target, data, output):
        self.output = output
        self.settings = {"target": target, "data": data, "output": output, **SMALL_RUN}

    def arguments(self, **changes):
        return ["train", *flags(self.settings | changes)]

    def run(self, **changes):
        return main(self.arguments(**changes))

    def column(self, name, output=None):
        return [record[name] for record in read_jsonl((output or self.output) / "metrics.jsonl")]

    def files(self):
        return {path: path.read_bytes() for path in self.output.rglob("*") if path.is_file()}

"""Tiny random targets with a byte-level tokenizer, and ways to run the trainer on them."""

import dataclasses
import json
import shutil
import string
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trainer.cli import main
from trainer.config.settings import Settings
from trainer.data.packing import Shape, pack
from trainer.data.tokenization import Document
from trainer.model import Drafter
from trainer.target.drafter_config import drafter_config
from trainer.target.loading import Target

CPU = torch.device("cpu")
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
PROMPTS = ["Why?", "Count to ten.", "Name a fish"]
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
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 16}
_RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"] * 3,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 3}
_ROPE = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
_YARN = {"rope_parameters": _ROPE | {"rope_type": "yarn", "factor": 4.0}}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [6.0] * 4}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
SCALED_ROPE = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": _SCALED | {"rope_type": "yarn", "beta_fast": 32.0},
    "yarn-as-in-gpt-oss": _SCALED | {"rope_type": "yarn", "truncate": False},
}
_GEMMA = _WINDOWS | {
    "query_pre_attn_scalar": 6,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "qwen3_next": _RECURRENT | _EXPERTS | _SHARED_EXPERT,
    "qwen3_5_text": _RECURRENT,
    "qwen3_5_moe_text": _RECURRENT | _EXPERTS | _SHARED_EXPERT,
    "qwen3_5": _RECURRENT,
    "qwen2": _YARN,
    "mistral": {"sliding_window": 4},
    "phi3": {
        "sliding_window": 6,
        "head_dim": 8,
        "original_max_position_embeddings": 64,
        "rope_parameters": _ROPE | _LONGROPE,
    },
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "gpt_oss": _WINDOWS | _YARN | {"num_local_experts": 4, "intermediate_size": 32},
}
HYBRIDS = [family for family, shape in FAMILIES.items() if _RECURRENT.items() <= shape.items()]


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
    if family.startswith(("qwen2", "qwen3_5")):
        # Their tokenizer class adds a token of its own.
        shape["vocab_size"] += 4
    shape |= FAMILIES.get(family, {}) | changes
    torch.manual_seed(seed)
    if family in ("qwen3_5", "gemma3"):
        # As it is published: the text model beside a vision tower.
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        if family == "gemma3":
            vision |= {"num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.AutoConfig.for_model(
            family,
            text_config=shape,
            vision_config=vision,
            tie_word_embeddings=shape["tie_word_embeddings"],
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        config = transformers.AutoConfig.for_model(family, **shape)
        model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            # A slow decay, so that a recurrent state which leaks is felt.
            weight.data.fill_(-3.0)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def answer_in_ascii(folder):
    """Have an untied target write only letters, whose text tokenizes back to the same ids."""
    path = folder / "model.safetensors"
    weights = load_file(path)
    head, letters = weights["lm_head.weight"], tokenizer().encode(string.ascii_letters)
    head[[row for row in range(len(head)) if row not in letters]] = 0
    save_file(weights, path, metadata={"format": "pt"})


def with_rope(drafter, folder, scaling):
    """A copy of an export, as if it had been published with this RoPE scaling."""
    path = shutil.copytree(drafter, folder) / "config.json"
    config = json.loads(path.read_text())
    config["rope_parameters"] |= scaling
    path.write_text(json.dumps(config))
    return folder


def target_and_drafter(folder, dtype=torch.float32, **settings):
    target = Target(str(folder), dtype)
    chosen = dataclasses.replace(Settings(block_size=8, drafter_layers=2), **settings)
    draws = torch.Generator().manual_seed(0)
    drafter = Drafter(drafter_config(target, chosen), draws)
    for weight in drafter.parameters():
        # Large and unequal, so that a swapped norm or a wrong position shows.
        weight.data += 0.2 * torch.randn(weight.shape, generator=draws)
    return target, drafter


def documents(*marks):
    """Random tokens, supervised where a mark has an x."""
    draws = torch.Generator().manual_seed(1)
    return [
        Document(
            torch.randint(4, 9, (len(mark),), generator=draws, dtype=torch.int32),
            torch.tensor([c == "x" for c in mark]),
        )
        for mark in marks or ["...xxxxx..xxx", "xxxxxx", "..xxxxxxxxxxx"]
    ]


def batch_of(packed, tokens=40, anchors=40):
    """Every position that can be an anchor is one."""
    return pack(packed, Shape(tokens, anchors, 8), torch.Generator(), cursor=len(packed))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def command(verb, *switches, **settings):
    return main([verb, *switches, *flags(settings)])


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

    def weights(self, output=None):
        """The bytes of the newest checkpoint's weights and optimizer state."""
        newest = max((output or self.output).glob("checkpoints/step-*"))
        return [path.read_bytes() for path in sorted(newest.glob("*.safetensors"))]

    def files(self):
        return {path: path.read_bytes() for path in self.output.rglob("*") if path.is_file()}

"""The HF Trainer as people write it: its own flags, a data file, and an evaluation as it goes."""

import json
from pathlib import Path

from transformers import (
    HfArgumentParser,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
    set_seed,
)

[arguments] = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
set_seed(arguments.seed)
lines = Path("data/corpus/train.jsonl").read_text().splitlines()
rows = [{"input_ids": ids, "labels": ids} for ids in map(json.loads, lines)]
config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
trainer = Trainer(
    LlamaForCausalLM(config), arguments, train_dataset=rows[4:], eval_dataset=rows[:4]
)
trainer.train()
trainer.save_model()
trainer.save_state()

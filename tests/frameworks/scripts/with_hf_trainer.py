"""The HF Trainer on a tiny Llama, with gradient accumulation, TensorBoard and an evaluation."""

import scenario
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class Trouble(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        scenario.before_step(state.global_step)


config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (16, 8))]
unstable = {"learning_rate": 1e30, "max_grad_norm": 0} if scenario.MODE == "diverge" else {}
arguments = TrainingArguments(
    "out",
    max_steps=scenario.STEPS,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    logging_steps=2,
    report_to="tensorboard",
    use_cpu=True,
    **unstable,
)
model = LlamaForCausalLM(config)
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Trouble()])
trainer.train()
trainer.evaluate()
scenario.save_digest(model)

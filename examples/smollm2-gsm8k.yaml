# A drafter for SmolLM2 on school mathematics, trained on two CPU cores in under half an hour.
# docs/trainer/results.md has the commands that write its data and measure it.
# It learns faster with: --optimizer muon --loss-weights dpace

target: HuggingFaceTB/SmolLM2-135M-Instruct
data: out/gsm8k-responses.jsonl
output: out/smollm2-gsm8k
max_new_tokens: 160

drafter_layers: 2
target_layer_ids: [1, 10, 19]
block_size: 4

# About one row per batch: with so little data, many small steps beat few large ones.
batch_tokens: 320
anchors: 112
batches_per_step: 2
steps: 750
lr: 1e-3

held_out_rows: 24
held_out_every: 250
checkpoint_every: 250

target_devices: [cpu]
drafter_devices: [cpu, cpu]

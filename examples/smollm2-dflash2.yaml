# A DFlash2 drafter for SmolLM2 on school mathematics, with Muon and D-PACE. It takes two CPU cores
# about 40 minutes, and gets more drafts accepted than smollm2-gsm8k.yaml.
# docs/trainer/results.md has the commands that write its data and measure it.

target: HuggingFaceTB/SmolLM2-135M-Instruct
data: out/gsm8k-served.jsonl
output: out/smollm2-dflash2
max_new_tokens: 160

method: dflash2
drafter_layers: 2
target_layer_ids: [1, 14, 27]
block_size: 4

optimizer: muon
loss_weights: dpace
batch_tokens: 640
anchors: 224
batches_per_step: 2
steps: 360
lr: 2e-3

held_out_rows: 32
held_out_every: 90
checkpoint_every: 90

target_devices: [cpu]
drafter_devices: [cpu, cpu]

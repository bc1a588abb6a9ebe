# A small drafter for SmolLM2, trained on a CPU in a few minutes:
#
#   python -m trainer train --config examples/smollm2.yaml
#
# It shows that the pipeline works. A drafter worth serving needs far more data and steps.

target: HuggingFaceTB/SmolLM2-135M-Instruct
output: out/smollm2

# Prompts only: the target answers them once, into out/smollm2/responses.jsonl.
data: examples/prompts.jsonl
max_new_tokens: 64
prepare_batch_size: 48

drafter_layers: 2
target_layer_ids: [1, 10, 19]
block_size: 4

batch_tokens: 224
anchors: 56
batches_per_step: 2
steps: 120
lr: 6e-4
checkpoint_every: 50

target_devices: [cpu, cpu]
drafter_devices: [cpu, cpu]

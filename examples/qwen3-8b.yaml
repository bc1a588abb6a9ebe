# The paper's drafter for Qwen3-8B, on one GPU of 80 GB. It has not run: see docs/trainer.md.
#
#   python -m trainer prepare --config examples/qwen3-8b.yaml \
#     --data prompts.jsonl --output data/responses.jsonl
#   python -m trainer bench --config examples/qwen3-8b.yaml
#   python -m trainer train --config examples/qwen3-8b.yaml
#
# Counted on a mock GPU, its tensors peak at 40 GiB: see docs/trainer/counts.md.
# On a smaller GPU, lower `anchors` first.
#
# A checkpoint takes 12.6 GB. On a disk under 300 MB/s, raise `stop_timeout` in hosts.yaml.

target: Qwen/Qwen3-8B
data: data/responses.jsonl
output: out/qwen3-8b
thinking: false
max_new_tokens: 2048

drafter_layers: 5
block_size: 16
mask_token_id: 151669

batch_tokens: 3072
anchors: 512
batches_per_step: 8
epochs: 6
lr: 6e-4
# These learnt faster on a small target: see docs/trainer/results.md.
# optimizer: muon
# loss_weights: dpace

target_devices: [cuda:0]
drafter_devices: [cuda:0]

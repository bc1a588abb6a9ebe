# The drafter of qwen3-8b.yaml, with one rank on each of 8, 16, 32 or 64 GPUs of 80 GB.
# It has not run: see docs/trainer/ranks.md.
#
#   torchrun --nproc-per-node 8 --shutdown-timeout 120 -m trainer train \
#     --config examples/qwen3-8b-ranks.yaml
#
# Every node writes the whole checkpoint, 12.6 GB, for which torchrun's usual 30 seconds may be
# too short. Set `stop_timeout` in hosts.yaml above the 120.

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
# The total over all ranks. docs/scale.md says how many the network needs.
batches_per_step: 64
epochs: 6
lr: 6e-4

# Each rank numbers its own GPUs from 0.
target_devices: [cuda:0]
drafter_devices: [cuda:0]
shard_optimizer: true

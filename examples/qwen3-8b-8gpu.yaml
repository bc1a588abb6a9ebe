# The drafter of qwen3-8b.yaml, on eight GPUs of 80 GB. It has not run: see docs/trainer.md.
#
# By the counts in docs/trainer/counts.md, a batch costs a drafter 1.8 times what it costs a target,
# hence three GPUs and five. `python -m trainer bench --config examples/qwen3-8b-8gpu.yaml` shows
# the bottleneck.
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
# Six for each drafter, which spreads the cost of exchanging gradients and weights.
batches_per_step: 30
epochs: 6
lr: 6e-4

target_devices: [cuda:0, cuda:1, cuda:2]
drafter_devices: [cuda:3, cuda:4, cuda:5, cuda:6, cuda:7]

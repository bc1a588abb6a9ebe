"""The command lines of the scripts in scripts/, after `python`."""

from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
# `--standalone` would look up this machine's name.
_TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
_ON_LOOPBACK = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
COMMANDS = {
    "silent": "silent.py",
    "torchrun": f"{_TORCHRUN} {_ON_LOOPBACK} ranks.py",
    "accelerate": "with_accelerate.py",
    "hf-trainer": "with_hf_trainer.py",
    "lightning": "with_lightning.py",
    "keras": "with_keras.py",
}
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}

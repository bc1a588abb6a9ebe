"""What these scripts share. None of them knows of dflashctl.

The first argument is healthy, hang, crash or diverge. A healthy run makes 12 steps, and the others
go wrong after 5.
"""

import hashlib
import sys
import time
from pathlib import Path

import torch

MODE = sys.argv[1]
STEPS, GOOD_STEPS = 12, 5

torch.manual_seed(0)
torch.set_num_threads(1)


def data(rows):
    return torch.utils.data.TensorDataset(torch.randn(rows, 4), torch.randn(rows, 1))


def before_step(steps_done):
    """Return the factor for this step's loss."""
    if steps_done >= GOOD_STEPS:
        if MODE == "hang":
            time.sleep(3600)
        if MODE == "crash":
            raise ValueError("the batch is bad\nits second row is empty")
        if MODE == "diverge":
            return float("nan")
    return 1.0


def save_digest(model):
    """Write a digest of the weights and of the random generator's state."""
    digest = hashlib.sha256(torch.get_rng_state().numpy())
    for weight in model.parameters():
        digest.update(weight.detach().numpy().tobytes())
    Path("digest").write_text(digest.hexdigest())

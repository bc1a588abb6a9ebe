"""Random streams that depend only on a seed and a name."""

import torch

from trainer.utils.files import digest


def generator(seed: int, purpose: str, index: int = 0) -> torch.Generator:
    """Make a private generator, so that a run has no random state to save or share.

    The global generator is unsafe here: a compile in any thread rewinds it.
    """
    return torch.Generator().manual_seed(int(digest([seed, purpose, index]), 16))

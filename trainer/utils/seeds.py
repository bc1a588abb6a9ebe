"""Random streams that depend on nothing but their name."""

import torch

from trainer.utils.files import digest


def generator(seed: int, purpose: str, index: int = 0) -> torch.Generator:
    """A private generator, so that a run has no random state to save or to share.

    The global one would not do: a compile in any thread rewinds it.
    """
    return torch.Generator().manual_seed(int(digest([seed, purpose, index]), 16))

"""Choosing the target's tokens: the likeliest ones, or samples at a temperature.

Each position of a response has its own random number, which depends only on the seed and the
row. So a response is the same in any batch, after a restart, and with or without a drafter.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainer.config.settings import Settings
from trainer.utils.seeds import generator


@dataclass(frozen=True)
class Sampler:
    temperature: float = 0.0
    seed: int = 0
    row: int = 0
    """The row's place in the data, so that repeated prompts get different responses."""

    @staticmethod
    def of(settings: Settings, row: int) -> "Sampler":
        return Sampler(settings.temperature, settings.seed, row)

    def choose(self, logits: Tensor, position: int) -> Tensor:
        """Logits [T, V] for the response's tokens from `position` on -> those tokens, [T]."""
        if not self.temperature:
            return logits.argmax(-1)
        streams = (
            generator(self.seed, f"response {self.row}", position + offset)
            for offset in range(len(logits))
        )
        draws = torch.stack([torch.rand(1, generator=s, dtype=torch.float64) for s in streams])
        # In fp32, a running sum over the vocabulary would lose the rare tokens.
        scaled = (logits.double() - logits.amax(-1, keepdim=True)) / self.temperature
        sums = scaled.exp().cumsum(-1)
        return torch.searchsorted(sums, (1 - draws.to(sums.device)) * sums[:, -1:])[:, 0]

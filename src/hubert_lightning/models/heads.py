"""Heads that turn the encoder's output into logits over units."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.kernels.precision import at_least_fp32, no_autocast


class CosineHead(nn.Module):
    """Cosine similarity to a learned vector per unit, over a temperature."""

    def __init__(self, width: int, embedding_width: int, num_units: int, temperature: float) -> None:
        super().__init__()
        self.projection = nn.Linear(width, embedding_width)
        self.embeddings = nn.Parameter(torch.rand(num_units, embedding_width))
        self.temperature = temperature

    def forward(self, x: Tensor) -> Tensor:
        projected = at_least_fp32(self.projection(x))
        # The embeddings start close together, and bf16 would round their differences away.
        with no_autocast(x.device):
            embeddings = functional.normalize(self.embeddings, dim=1) / self.temperature
            return functional.normalize(projected, dim=1) @ embeddings.T

"""An encoder with a linear CTC head."""

import torch
from torch import Tensor, nn

from hubert_lightning.kernels.gradients import with_zero_gradients
from hubert_lightning.kernels.precision import at_least_fp32, no_autocast
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.vocabulary import Vocabulary


class Recognizer(nn.Module):
    def __init__(self, encoder: Encoder, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.encoder, self.vocabulary = encoder, vocabulary
        self.head = nn.Linear(encoder.config.width, len(vocabulary.symbols))
        nn.init.xavier_uniform_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, pack: Pack, hidden_channels: Tensor | None = None, frozen: bool = False) -> Tensor:
        """(frames, symbols) log probabilities. With `frozen`, only the head learns."""
        x = at_least_fp32(encode_for_head(self.encoder, pack, hidden_channels, frozen))
        with no_autocast(x.device):  # in bf16, close logits would tie
            return self.head(x).log_softmax(1)


def encode_for_head(encoder: Encoder, pack: Pack, hidden_channels: Tensor | None, frozen: bool) -> Tensor:
    """(frames, width). A `frozen` encoder gets gradients of zero, and keeps nothing for the backward pass."""
    with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
        x, _ = encoder(pack, hidden_channels=hidden_channels)
    return with_zero_gradients(x, encoder.parameters()) if frozen else x

"""A Conformer layer (Gulati et al. 2020): attention and a convolution, between two half feed-forward steps.

    hubert run examples/conformer.yaml --train AUDIO --valid AUDIO --out runs/conformer

It differs from the paper twice. Position comes from the encoder's positional convolution. LayerNorm takes the place of
BatchNorm, so that an utterance's features do not depend on what it is packed with.
"""

from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning import EncoderConfig, Frames, Layer, SelfAttention, UserError, UtteranceConvolution


def feed_forward(config: EncoderConfig) -> nn.Module:
    """Row by row, so it need not know where utterances end."""
    return nn.Sequential(
        nn.LayerNorm(config.width),
        nn.Linear(config.width, config.ffn_width),
        nn.SiLU(),
        nn.Dropout(config.ffn_dropout),
        nn.Linear(config.ffn_width, config.width),
    )


class ConvolutionModule(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.norm, self.expand = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.depthwise = UtteranceConvolution(width, kernel, groups=width)
        self.inner_norm, self.out = nn.LayerNorm(width), nn.Linear(width, width)

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        gated = functional.glu(self.expand(self.norm(x)))
        return self.out(functional.silu(self.inner_norm(self.depthwise(gated, frames))))


class Conformer(Layer):
    def __init__(self, config: EncoderConfig, kernel: int = 31) -> None:
        """Arguments after `config` are the layer's options, under `model.encoder.mixing.init_args`.

        Args:
            kernel: Frames that the convolution sees.
        """
        super().__init__(config)
        if kernel < 1 or kernel % 2 == 0:
            raise UserError(f"The Conformer's kernel must be odd, not {kernel}.")
        self.first_half, self.second_half = feed_forward(config), feed_forward(config)
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = SelfAttention(config.width, config.heads, config.attention_dropout)
        self.convolution = ConvolutionModule(config.width, kernel)
        self.norm, self.dropout = nn.LayerNorm(config.width), nn.Dropout(config.dropout)

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        """(frames, width) to the same. The utterances lie end to end, and `frames` says where."""
        x = x + self.dropout(self.first_half(x)) / 2
        x = x + self.dropout(self.attention(self.attention_norm(x), frames))
        x = x + self.dropout(self.convolution(x, frames))
        x = x + self.dropout(self.second_half(x)) / 2
        return self.norm(x)

"""The shape of an encoder."""

from dataclasses import dataclass
from typing import Literal

from hubert_lightning.errors import UserError

DROP_RATES = ("input_dropout", "dropout", "attention_dropout", "ffn_dropout", "layer_drop")


@dataclass(frozen=True)
class EncoderConfig:
    """The defaults are HuBERT base."""

    frontend: Literal["waveform", "filterbank"] = "waveform"
    """Convolutions on the waveform, or two 10 ms log-mel frames joined and standardised per utterance."""
    frontend_width: int = 512
    """Channels of the convolutions, or twice the number of mel bins."""
    frontend_grad_scale: float = 0.1
    """Multiplies the gradient that enters the front end. 0 freezes it."""
    conv_norm: Literal["group", "layer"] = "group"
    """GroupNorm after the first convolution, or LayerNorm after each."""
    conv_bias: bool = False
    """Whether the convolutions have biases."""
    standardize_audio: bool = False
    """Give each whole utterance zero mean and unit variance before the convolutions."""
    standardize_eps: float = 1e-7
    """Added to that variance. fairseq adds 1e-5, which transformers cannot express."""
    projection_norm: bool = True
    """LayerNorm between the front end and its projection."""
    width: int = 768
    """Width of the transformer."""
    layers: int = 12
    """Transformer layers."""
    heads: int = 12
    """Attention heads."""
    ffn_width: int = 3072
    """Width inside each feed-forward block."""
    norm_first: bool = False
    """LayerNorm before each block rather than after it."""
    position_kernel: int = 128
    """Frames that the positional convolution sees."""
    position_groups: int = 16
    """Groups of the positional convolution."""
    input_dropout: float = 0.1
    """Dropout after the projection."""
    dropout: float = 0.1
    """Dropout before the first layer and on each residual branch."""
    attention_dropout: float = 0.1
    """Dropout on attention weights."""
    ffn_dropout: float = 0.0
    """Dropout inside each feed-forward block."""
    layer_drop: float = 0.05
    """Probability of skipping a layer for a whole pack."""

    def __post_init__(self) -> None:
        for name in ("frontend_width", "width", "layers", "heads", "ffn_width", "position_kernel", "position_groups"):
            if getattr(self, name) < 1:
                raise UserError(f"encoder.{name} must be at least 1, not {getattr(self, name)}.")
        for name in ("heads", "position_groups"):
            if self.width % getattr(self, name):
                raise UserError(f"encoder.width ({self.width}) must be a multiple of {name} ({getattr(self, name)}).")
        for name in DROP_RATES:
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"encoder.{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        if self.frontend == "filterbank" and self.frontend_width % 2:
            raise UserError("encoder.frontend_width must be even for a filterbank: it holds two frames.")

    def require_layer(self, layer: int) -> None:
        if not 1 <= layer <= self.layers:
            raise UserError(f"The model has no layer {layer}: choose from 1 to {self.layers}.")

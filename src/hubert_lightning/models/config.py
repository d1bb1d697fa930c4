"""The shape of an encoder."""

from dataclasses import dataclass, fields
from typing import Literal

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SHORT_RATE, VIDEO_RATE
from hubert_lightning.models.clip import InputSpec

Streams = Literal["both", "audio", "lips"]

DROP_RATES = ("input_dropout", "dropout", "attention_dropout", "ffn_dropout", "layer_drop")
TRAINING_SETTINGS = (*DROP_RATES, "frequency_warp", "frontend_grad_scale")  # they fit any weights
MAX_WARP = 0.25


@dataclass(frozen=True)
class EncoderConfig:
    """The defaults are HuBERT base."""

    frontend: Literal["waveform", "filterbank", "video", "audio-visual"] = "waveform"
    """Convolutions on the waveform, log-mel frames standardised per utterance, a ResNet on lips, or AV-HuBERT's."""
    frontend_width: int = 512
    """Values in each of its frames: channels, mel bins times joined_frames, or both streams' widths together."""
    joined_frames: Literal[2, 4] = 2
    """10 ms filterbank frames that make one frame of the transformer."""
    resnet_width: int = 64
    """Channels in the first of the ResNet's four stages."""
    resnet_blocks: int = 2
    """Blocks in each stage."""
    video_shrink: Literal[1, 2, 4] = 1
    """Each side of the picture is divided by this before the ResNet."""
    subtract_still: bool = False
    """Subtract each clip's mean picture, so that a small model sees the movement rather than the face."""
    streams: Streams = "both"
    """What the audio-visual front end attends to. The other stream is zeros."""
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
    mixing: Literal["attention", "convolution"] = "attention"
    """How a layer combines frames. A convolution over three frames learns sooner from a few hours of audio."""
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
    frequency_warp: float = 0.0
    """In training, the filterbank stretches each utterance's spectrum by up to this share, as another speaker would."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.type is int):
            if getattr(self, name) < 1:
                raise UserError(f"encoder.{name} must be at least 1, not {getattr(self, name)}.")
        for name in ["heads"] * (self.mixing == "attention") + ["position_groups"]:
            if self.width % getattr(self, name):
                raise UserError(f"encoder.width ({self.width}) must be a multiple of {name} ({getattr(self, name)}).")
        for name in DROP_RATES:
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"encoder.{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        if not 0 <= self.frequency_warp <= MAX_WARP or (self.frequency_warp and self.frontend != "filterbank"):
            raise UserError(f"encoder.frequency_warp is for the filterbank front end, from 0 to {MAX_WARP}.")
        parts = {"filterbank": self.joined_frames, "audio-visual": 2}.get(self.frontend, 1)
        if self.frontend_width % parts:
            raise UserError(f"encoder.frontend_width must be a multiple of {parts} for the {self.frontend} front end.")
        if self.joined_frames != 2 and self.frontend != "filterbank":
            raise UserError(f"encoder.joined_frames is for the filterbank front end, not {self.frontend}.")
        if not (self.input_spec.hears or self.input_spec.sees):
            raise UserError(f"The {self.frontend} front end cannot use {self.streams} alone. Leave streams out.")

    @property
    def has_resnet(self) -> bool:
        return self.frontend in ("video", "audio-visual")

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(
            frame_rate=VIDEO_RATE if self.has_resnet else SHORT_RATE // self.joined_frames,
            hears=self.frontend != "video" and self.streams != "lips",
            sees=self.has_resnet and self.streams != "audio",
        )

    def narrowed_to(self, streams: Streams | None) -> Streams:
        """The value of `streams` that uses only the given ones, if the model has been trained to use them."""
        if streams and self.streams not in ("both", streams):
            raise UserError(f"The model was fine-tuned on {self.streams} alone, so it cannot use {streams}.")
        return streams or self.streams

    def require_layer(self, layer: int) -> None:
        if not 1 <= layer <= self.layers:
            raise UserError(f"The model has no layer {layer}: choose from 1 to {self.layers}.")

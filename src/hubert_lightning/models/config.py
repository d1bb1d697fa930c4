"""The shape of an encoder."""

from dataclasses import dataclass, fields
from typing import Literal

from hubert_lightning.errors import UserError
from hubert_lightning.frames import FRAME_RATE, VIDEO_RATE
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.frontends.base import Frontend
from hubert_lightning.models.layers.base import Layer
from hubert_lightning.settings.classes import Choice, checked_options, find_class, name_of, plain, with_options

Streams = Literal["both", "audio", "lips"]

DROP_RATES = ("input_dropout", "dropout", "attention_dropout", "ffn_dropout", "layer_drop")
TRAINING_SETTINGS = (*DROP_RATES, "frequency_warp", "frontend_grad_scale")  # they fit any weights
MAX_WARP = 0.25

FRONTENDS = {
    "waveform": "hubert_lightning.models.frontends.waveform.WaveformFrontend",
    "filterbank": "hubert_lightning.models.frontends.filterbank.FilterbankFrontend",
    "mfcc": "hubert_lightning.models.frontends.mfcc.MfccFrontend",
    "video": "hubert_lightning.models.frontends.lips.LipFrontend",
    "audio-visual": "hubert_lightning.models.frontends.audio_visual.AudioVisualFrontend",
}
LAYERS = {
    "attention": "hubert_lightning.models.layers.transformer.TransformerLayer",
    "convolution": "hubert_lightning.models.layers.convolution.ConvolutionLayer",
    "wavlm": "hubert_lightning.models.layers.wavlm.WavLMLayer",
}


@dataclass(frozen=True)
class EncoderConfig:
    """All that it takes to build an encoder, as a checkpoint stores it. The defaults are HuBERT base."""

    frontend: Choice = "waveform"
    """waveform (convolutions), filterbank, mfcc, video (a ResNet on lips), audio-visual, or a class path."""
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
    mixing: Choice = "attention"
    """The kind of layer: attention, convolution (it learns sooner from a few hours), wavlm, or a class path."""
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
    position_layers: int = 1
    """Positional convolutions. One is HuBERT's. Several are stacked with norms between them, as in DinoSR."""

    def __post_init__(self) -> None:
        for name in ("frontend", "mixing"):  # from Python, either may be a class or a partial one
            object.__setattr__(self, name, plain(getattr(self, name)))
        # The options' defaults are stored too, so that changing one in the class cannot change a trained model.
        for name, kind in (("frontend", self.frontend_class), ("mixing", self.layer_class)):
            choice = getattr(self, name)
            object.__setattr__(self, name, with_options(name_of(choice), checked_options(kind, choice, ("config",))))
        for name in (field.name for field in fields(self) if field.type is int):
            if getattr(self, name) < 1:
                raise UserError(f"encoder.{name} must be at least 1, not {getattr(self, name)}.")
        for name in ("heads", "position_groups") if self.layer_class.has_attention else ("position_groups",):
            if self.width % getattr(self, name):
                raise UserError(f"encoder.width ({self.width}) must be a multiple of {name} ({getattr(self, name)}).")
        for name in DROP_RATES:
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"encoder.{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        self._check_frontend()

    def _check_frontend(self) -> None:
        name, reads, input_spec = name_of(self.frontend), self.frontend_class.settings, self.input_spec
        if not 0 <= self.frequency_warp <= MAX_WARP or (self.frequency_warp and "frequency_warp" not in reads):
            raise UserError(f"encoder.frequency_warp is for the filterbank and mfcc front ends, from 0 to {MAX_WARP}.")
        if self.joined_frames != 2 and "joined_frames" not in reads:
            raise UserError(f"encoder.joined_frames is for the filterbank front end, not {name}.")
        if not (input_spec.hears or input_spec.sees):
            raise UserError(f"The {name} front end cannot use {self.streams} alone. Leave streams out.")
        if input_spec.frame_rate not in ((VIDEO_RATE,) if input_spec.sees else (FRAME_RATE, VIDEO_RATE)):
            raise UserError(
                f"{name} must make {FRAME_RATE} or {VIDEO_RATE} frames a second, and {VIDEO_RATE} of video."
            )

    @property
    def frontend_class(self) -> type[Frontend]:
        return find_class(self.frontend, Frontend, FRONTENDS, "front end")

    @property
    def layer_class(self) -> type[Layer]:
        return find_class(self.mixing, Layer, LAYERS, "layer")

    @property
    def has_resnet(self) -> bool:
        """Whether the front end has a part for lips, whichever streams are in use."""
        return self.frontend_class.input_spec(self).sees

    @property
    def input_spec(self) -> InputSpec:
        own = self.frontend_class.input_spec(self)
        return own._replace(hears=own.hears and self.streams != "lips", sees=own.sees and self.streams != "audio")

    def narrowed_to(self, streams: Streams | None) -> Streams:
        """The value of `streams` that uses only the given ones, if the model has been trained to use them."""
        if streams and self.streams not in ("both", streams):
            raise UserError(f"The model was fine-tuned on {self.streams} alone, so it cannot use {streams}.")
        return streams or self.streams

    def require_layer(self, layer: int) -> None:
        if not 1 <= layer <= self.layers:
            raise UserError(f"The model has no layer {layer}: choose from 1 to {self.layers}.")

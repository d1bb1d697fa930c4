"""The HuBERT encoder: front end, mask, position term and transformer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from hubert_lightning.errors import UserError
from hubert_lightning.kernels import Linear, dropout_by_pack, residual_norm
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import Precision, autocast
from hubert_lightning.kernels.runner import LayerRunner
from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.audio_visual import AudioVisualFrontend
from hubert_lightning.models.frontends.filterbank import FilterbankFrontend
from hubert_lightning.models.frontends.lips import LipFrontend
from hubert_lightning.models.frontends.waveform import WaveformFrontend
from hubert_lightning.models.layers.convolution import ConvolutionLayer
from hubert_lightning.models.layers.position import PositionTerm
from hubert_lightning.models.layers.transformer import TransformerLayer
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.windows import map_frames

FRONTENDS: dict[str, Callable[[EncoderConfig], nn.Module]] = {
    "waveform": WaveformFrontend,
    "filterbank": FilterbankFrontend,
    "video": lambda config: LipFrontend(config, config.frontend_width),
    "audio-visual": AudioVisualFrontend,
}

LAYERS = {"attention": TransformerLayer, "convolution": ConvolutionLayer}


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.runner = LayerRunner()
        """A task replaces it for training, to compile, replay or recompute the layers."""
        self.frontend = FRONTENDS[config.frontend](config)
        self.frontend.requires_grad_(config.frontend_grad_scale > 0)
        self.projection_norm = nn.LayerNorm(config.frontend_width) if config.projection_norm else nn.Identity()
        self.projection = Linear(config.frontend_width, config.width)
        self.mask_vector = nn.Parameter(torch.rand(config.width))
        self.position = PositionTerm(config.width, config.position_kernel, config.position_groups)
        self.norm = nn.LayerNorm(config.width)
        self.layers = nn.ModuleList(LAYERS[config.mixing](config) for _ in range(config.layers))

    @classmethod
    def from_weights(cls, config: EncoderConfig, weights: dict[str, Tensor]) -> "Encoder":
        """An encoder in evaluation mode that takes over the given tensors, with no time spent on initialising."""
        with torch.device("meta"):
            encoder = cls(config)
        encoder.load_state_dict(weights, assign=True)
        return encoder.eval()

    def with_settings(self, **settings: Any) -> "Encoder":
        """The same weights, in evaluation mode, with other dropout rates, gradient scale or streams."""
        return Encoder.from_weights(replace(self.config, **settings), self.state_dict())

    def up_to(self, layer: int) -> "Encoder":
        """The part that computes a layer. It shares this encoder's weights."""
        self.config.require_layer(layer)
        later = tuple(f"layers.{number}." for number in range(layer, self.config.layers))
        weights = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith(later)}
        return Encoder.from_weights(replace(self.config, layers=layer), weights)

    @property
    def input_spec(self) -> InputSpec:
        return self.config.input_spec._replace(tables=tuple(self.frontend.tables))  # type: ignore[arg-type]

    def forward(
        self, pack: Pack, wanted: Frames | None = None, hidden_channels: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output at all frames or the `wanted` ones, and the front end's output at the computed frames.

        `hidden_channels` is (utterances, width), True where the transformer's input is set to zero.
        """
        (x,), features = self.outputs_at(pack, [self.config.layers], wanted, hidden_channels)
        return x, features

    def outputs_at(
        self, pack: Pack, layers: Sequence[int], wanted: Frames | None = None, hidden_channels: Tensor | None = None
    ) -> tuple[list[Tensor], Tensor]:
        """As `forward`, with an output after each of the given layers."""
        features = self.frontend(pack)
        if features.requires_grad and self.config.frontend_grad_scale != 1:
            features.register_hook(lambda grad: grad * self.config.frontend_grad_scale)
        kept = {}
        for number, x in enumerate(self._layer_outputs(self._embed(features, pack, hidden_channels), pack, wanted), 1):
            if number in layers:
                x = x.index_select(0, wanted.index) if wanted and number < self.config.layers else x
                kept[number] = self.norm(x) if self.config.norm_first else x
        return [kept[number] for number in layers], features

    def layer_outputs(self, pack: Pack, layers: Sequence[int]) -> Tensor:
        """(frames, len(layers), width): the complete output of each given layer, counted from 1."""
        outputs = islice(self._layer_outputs(self._embed(self.frontend(pack), pack), pack), max(layers))
        kept = {number: x for number, x in enumerate(outputs, 1) if number in layers}
        return torch.stack([kept[number] for number in layers], 1)

    def features(
        self,
        waveforms: Sequence[Tensor] | None,
        layer: int | Sequence[int] | None = None,
        precision: Precision = "fp32",
        videos: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """A (frames, width) tensor for each 16 kHz waveform, or (layers, frames, width) for a list of layers.

        Layers count from 1, and the default is the last. `precision="auto"` is faster where the device has bf16.
        A model that reads lips takes `videos` of (frames, 96, 96) uint8 mouths at 25 frames a second. For the
        audio-visual one, either `waveforms` or `videos` may be None.
        """
        layers = layer if isinstance(layer, Sequence) else [self.config.layers if layer is None else layer]
        outputs = self.features_of(self._clips(waveforms, videos), layers, precision)
        return [x if isinstance(layer, Sequence) else x[0] for x in outputs]

    def features_of(self, clips: Iterable[Clip], layers: Sequence[int], precision: Precision) -> Iterator[Tensor]:
        """(layers, frames, width) for each clip, holding one pack at a time."""
        for number in layers:
            self.config.require_layer(number)
        device, dtype = self.mask_vector.device, self.mask_vector.dtype

        def encode(pack: Pack) -> Tensor:
            with torch.no_grad(), autocast(device, precision):
                return self.layer_outputs(pack, layers).to(dtype)

        clips = (replace(clip, audio=clip.audio.to(dtype)) for clip in clips)
        return (x.transpose(0, 1) for x in map_frames(encode, clips, device, self.input_spec))

    def _clips(self, waveforms: Sequence[Tensor] | None, videos: Sequence[Tensor] | None) -> list[Clip]:
        hears, sees = self.input_spec.hears, self.input_spec.sees
        if not ((hears and waveforms is not None) or (sees and videos is not None)):
            raise UserError(f"This model needs {' or '.join(['waveforms'] * hears + ['videos'] * sees)}.")
        if videos is not None and (not sees or (waveforms is not None and len(waveforms) != len(videos))):
            raise UserError("Give a video for each waveform." if sees else "This model takes no videos.")
        pairs = zip_longest(() if waveforms is None else waveforms, () if videos is None else videos)
        return [Clip.checked(audio, video, str(number)) for number, (audio, video) in enumerate(pairs)]

    def _embed(self, features: Tensor, pack: Pack, hidden_channels: Tensor | None = None) -> Tensor:
        visible = self.projection(self.projection_norm(features))
        visible = dropout_by_pack(visible, self.config.input_dropout, self.training, pack.shares(pack.computed))
        x = self.mask_vector.to(visible.dtype).repeat(len(pack.frames.index), 1)
        x = x.index_copy_(0, pack.computed.index, visible)
        return x if hidden_channels is None else x.masked_fill(hidden_channels[pack.frames.owner], 0)

    def _layer_outputs(self, x: Tensor, pack: Pack, wanted: Frames | None = None) -> Iterator[Tensor]:
        config = self.config
        x = x + self.position(x, pack.frames)
        if not config.norm_first:
            x = residual_norm(x, self.norm)
        x = dropout_by_pack(x, config.dropout, self.training, pack.shares(pack.frames))
        layer_drop = config.layer_drop if pack.drops_layers else 0
        kept = pack.draw_by_pack(config.layers) >= layer_drop if self.training else None
        return self.runner.outputs(list(self.layers), x, pack.frames, wanted, kept)

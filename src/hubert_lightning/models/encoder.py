"""The HuBERT encoder: front end, mask, position term and transformer."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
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
from hubert_lightning.models.blank import without_weights
from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.padded import HiddenStates, pack_padded, pad_frames
from hubert_lightning.models.position import PositionTerm, StackedPositionTerm
from hubert_lightning.models.windows import map_frames
from hubert_lightning.settings.classes import options_of


class Encoder(nn.Module):
    """The one encoder, for training, labelling and inference. It works on packs: utterances end to end, unpadded.

    `features` and `hidden_states` take ordinary waveforms. A task that needs more than `forward` gives can take its
    steps one by one: `front_end_features`, `project`, `mask` and `run_layers`.
    """

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.runner = LayerRunner()
        """A task replaces it for training, to compile, replay or recompute the layers."""
        self.frontend = config.frontend_class(config, **options_of(config.frontend))
        if config.frontend_grad_scale <= 0:
            self.frontend.requires_grad_(False)
        self.projection_norm = nn.LayerNorm(config.frontend_width) if config.projection_norm else nn.Identity()
        self.projection = Linear(config.frontend_width, config.width)
        self.mask_vector = nn.Parameter(torch.rand(config.width))
        shape = config.width, config.position_kernel, config.position_groups
        stacked = config.position_layers > 1
        self.position = StackedPositionTerm(*shape, config.position_layers) if stacked else PositionTerm(*shape)
        self.norm = nn.LayerNorm(config.width)
        self.layers = nn.ModuleList(config.layer_class.stack(config, **options_of(config.mixing)))

    @classmethod
    def from_weights(cls, config: EncoderConfig, weights: dict[str, Tensor]) -> "Encoder":
        """An encoder in evaluation mode that takes over the given tensors, with no time spent on initialising."""
        with without_weights():
            encoder = cls(config)
        encoder.load_state_dict(weights, assign=True)
        if any(tensor.is_meta for tensor in _tensors(encoder)):  # a user's part has some that are not stored
            with torch.random.fork_rng([]):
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
        return self.config.input_spec._replace(tables=tuple(self.frontend.tables))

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
        features = self.front_end_features(pack)
        x = self.mask(self.project(features), pack)
        if hidden_channels is not None:
            x = x.masked_fill(hidden_channels[pack.frames.owner], 0)
        return self.run_layers(x, pack, layers, wanted), features

    def front_end_features(self, pack: Pack) -> Tensor:
        """(computed frames, frontend_width): the visible ones, or all if the task `sees_masked_frames`."""
        features = self.frontend(pack)
        if len(features) != len(pack.computed.index):
            if len(features) != len(pack.frames.index):
                raise UserError(
                    f"{type(self.frontend).__name__} gave {len(features)} rows for {len(pack.frames.index)} frames. "
                    "Return a row for each of pack.frames."
                )
            features = features.index_select(0, pack.computed.index)
        if features.requires_grad and self.config.frontend_grad_scale != 1:
            features.register_hook(lambda grad: grad * self.config.frontend_grad_scale)
        return features

    def project(self, features: Tensor) -> Tensor:
        """(rows, frontend_width) to (rows, width)."""
        return self.projection(self.projection_norm(features))

    def mask(self, projected: Tensor, pack: Pack) -> Tensor:
        """(computed frames, width) to (frames, width), with dropout, and with the mask vector at the masked frames."""
        projected = dropout_by_pack(projected, self.config.input_dropout, self.training, pack.shares(pack.computed))
        mask_vector = self.mask_vector.to(projected.dtype)
        if pack.computes_masked and not pack.masks_inputs:
            return projected.index_copy(0, pack.masked.index, mask_vector.expand(len(pack.masked.index), -1))
        return mask_vector.repeat(len(pack.frames.index), 1).index_copy_(0, pack.computed.index, projected)

    def run_layers(self, x: Tensor, pack: Pack, layers: Sequence[int], wanted: Frames | None = None) -> list[Tensor]:
        """From (frames, width), the given layers' outputs as heads read them, at all frames or the `wanted` ones."""
        last = self.config.layers
        narrows = wanted if self.config.layer_class.takes_spare_rows else None  # the last layer computes no others
        kept = {}
        for number, output in enumerate(self._layer_outputs(x, pack, narrows), 1):
            if number in layers:
                if wanted and not (narrows and number == last):
                    output = output.index_select(0, wanted.index)
                kept[number] = self.norm(output) if self.config.norm_first else output
        return [kept[number] for number in layers]

    def feed_forward_outputs(self, x: Tensor, pack: Pack, layers: Sequence[int]) -> list[Tensor]:
        """From (frames, width), what the given layers' feed-forward blocks add to the residual sum. None is dropped."""
        branches = self.runner.feed_forward_outputs(
            list(self.layers)[: max(layers)], self._placed(x, pack), pack.frames
        )
        return [branches[number - 1] for number in layers]

    def layers_only(self) -> "Encoder":
        """A copy with no front end that never learns, as a teacher is. It can run its layers, and nothing else."""
        copy = deepcopy(self).requires_grad_(False).eval()
        del copy.frontend, copy.projection_norm, copy.projection, copy.mask_vector
        return copy

    def layer_outputs(self, pack: Pack, layers: Sequence[int]) -> Tensor:
        """(frames, len(layers), width): the complete output of each given layer, counted from 1."""
        x = self.mask(self.project(self.front_end_features(pack)), pack)
        outputs = islice(self._layer_outputs(x, pack), max(layers))
        kept = {number: x for number, x in enumerate(outputs, 1) if number in layers}
        return torch.stack([kept[number] for number in layers], 1)

    def all_states(self, pack: Pack) -> tuple[Tensor, list[Tensor]]:
        """What a head reads, and the first layer's input followed by each layer's output. Each is (frames, width)."""
        x = self._placed(self.mask(self.project(self.front_end_features(pack)), pack), pack)
        states = [x, *self._from_placed(x, pack, None)]
        return self.norm(states[-1]) if self.config.norm_first else states[-1], states

    def hidden_states(self, waveforms: Tensor, lengths: Tensor | Sequence[int] | None = None) -> HiddenStates:
        """For use inside another model: gradients flow, and dropout follows `train()` and `eval()`.

        `waveforms` is (utterances, samples) at 16 kHz, on any device, and `lengths` counts each one's real samples.
        """
        if not waveforms.is_floating_point():  # whole numbers would be heard thousands of times too loud
            raise UserError(f"The waveforms have type {waveforms.dtype}. Give floats from -1 to 1.")
        pack = pack_padded(waveforms.to(self.mask_vector), lengths, self.input_spec)
        last, states = self.all_states(pack)
        last, *states = pad_frames(torch.stack([last, *states]), pack.frames)
        return HiddenStates(last, states, pack.frames.bounds.diff().long())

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
            needed = "waveforms or videos" if hears and sees else "waveforms" if hears else "videos"
            raise UserError(f"This model needs {needed}.")
        if videos is not None and (not sees or (waveforms is not None and len(waveforms) != len(videos))):
            raise UserError("Give a video for each waveform." if sees else "This model takes no videos.")
        pairs = zip_longest(() if waveforms is None else waveforms, () if videos is None else videos)
        return [Clip.checked(audio, video, str(number)) for number, (audio, video) in enumerate(pairs)]

    def _layer_outputs(self, x: Tensor, pack: Pack, wanted: Frames | None = None) -> Iterator[Tensor]:
        return self._from_placed(self._placed(x, pack), pack, wanted)

    def _placed(self, x: Tensor, pack: Pack) -> Tensor:
        """The first layer's input: with the position term."""
        x = x + self.position(x, pack.frames)
        if not self.config.norm_first:
            x = residual_norm(x, self.norm)
        return dropout_by_pack(x, self.config.dropout, self.training, pack.shares(pack.frames))

    def _from_placed(self, x: Tensor, pack: Pack, wanted: Frames | None) -> Iterator[Tensor]:
        layer_drop = self.config.layer_drop if pack.drops_layers else 0
        kept = pack.draw_by_pack(self.config.layers) >= layer_drop if self.training else None
        return self.runner.outputs(list(self.layers), x, pack.frames, wanted, kept)


def _tensors(network: nn.Module) -> Iterator[Tensor]:
    yield from network.buffers()
    for module in network.modules():
        yield from (value for value in vars(module).values() if isinstance(value, Tensor))

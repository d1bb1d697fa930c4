"""The HuBERT encoder: front end, mask, position term and transformer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, overload

import torch
from torch import Tensor, nn

from hubert_lightning.errors import UserError
from hubert_lightning.frames import WINDOW
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.dropout import dropout
from hubert_lightning.models.filterbank import FilterbankFrontend
from hubert_lightning.models.pack import Frames, Pack, with_spare_rows
from hubert_lightning.models.position import PositionTerm
from hubert_lightning.models.precision import Precision, autocast
from hubert_lightning.models.transformer import TransformerLayer
from hubert_lightning.models.waveform import WaveformFrontend
from hubert_lightning.models.windows import map_frames


class Encoder(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.frontend = WaveformFrontend(config) if config.frontend == "waveform" else FilterbankFrontend(config)
        self.frontend.requires_grad_(config.frontend_grad_scale > 0)
        self.projection_norm = nn.LayerNorm(config.frontend_width) if config.projection_norm else nn.Identity()
        self.projection = nn.Linear(config.frontend_width, config.width)
        self.mask_vector = nn.Parameter(torch.rand(config.width))
        self.position = PositionTerm(config.width, config.position_kernel, config.position_groups)
        self.norm = nn.LayerNorm(config.width)
        self.layers = nn.ModuleList(TransformerLayer(config) for _ in range(config.layers))

    @classmethod
    def from_weights(cls, config: EncoderConfig, weights: dict[str, Tensor]) -> "Encoder":
        """An encoder in evaluation mode that takes over the given tensors, with no time spent on initialising."""
        with torch.device("meta"):
            encoder = cls(config)
        encoder.load_state_dict(weights, assign=True)
        return encoder.eval()

    def with_rates(self, **rates: float) -> "Encoder":
        """The same weights, in training mode, with other dropout rates or another gradient scale."""
        return Encoder.from_weights(replace(self.config, **rates), self.state_dict()).train()  # type: ignore[arg-type]

    def up_to(self, layer: int) -> "Encoder":
        """The part that computes a layer. It shares this encoder's weights."""
        self.config.require_layer(layer)
        later = tuple(f"layers.{number}." for number in range(layer, self.config.layers))
        weights = {name: tensor for name, tensor in self.state_dict().items() if not name.startswith(later)}
        return Encoder.from_weights(replace(self.config, layers=layer), weights)

    def compile_layers(self, **options: Any) -> None:
        """One graph serves every layer and every pack size."""
        torch._dynamo.config.optimize_ddp = False  # a graph per layer overlaps with the all-reduce as it is
        for layer in self.layers:
            layer.compile(dynamic=True, **options)

    def forward(
        self, pack: Pack, wanted: Frames | None = None, hidden_channels: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output at all frames or the `wanted` ones, and the front end's output at the visible frames.

        `hidden_channels` is (utterances, width), True where the transformer's input is set to zero.
        """
        features = self.frontend(pack)
        if features.requires_grad and self.config.frontend_grad_scale != 1:
            features.register_hook(lambda grad: grad * self.config.frontend_grad_scale)
        *_, x = self._layer_outputs(self._embed(features, pack, hidden_channels), pack, wanted)
        return (self.norm(x) if self.config.norm_first else x), features

    def layer_outputs(self, pack: Pack, layers: Sequence[int]) -> Tensor:
        """(frames, len(layers), width): the complete output of each given layer, counted from 1."""
        outputs = islice(self._layer_outputs(self._embed(self.frontend(pack), pack), pack), max(layers))
        kept = {number: x for number, x in enumerate(outputs, 1) if number in layers}
        return torch.stack([kept[number] for number in layers], 1)

    @overload
    def features(
        self, waveforms: Sequence[Tensor], layer: int | None = ..., precision: Precision = ...
    ) -> list[Tensor]: ...

    @overload
    def features(
        self, waveforms: Sequence[Tensor], layer: Sequence[int], precision: Precision = ...
    ) -> list[Tensor]: ...

    @torch.no_grad()
    def features(
        self, waveforms: Sequence[Tensor], layer: int | Sequence[int] | None = None, precision: Precision = "fp32"
    ) -> list[Tensor]:
        """A (frames, width) tensor for each 16 kHz waveform, or (layers, frames, width) for a list of layers.

        Layers count from 1, and the default is the last. `precision="auto"` is faster where the device has bf16.
        """
        layers = layer if isinstance(layer, Sequence) else [self.config.layers if layer is None else layer]
        for number in layers:
            self.config.require_layer(number)
        for number, waveform in enumerate(waveforms):
            if waveform.ndim != 1 or not waveform.is_floating_point() or len(waveform) < WINDOW:
                raise UserError(
                    f"Waveform {number} has shape {tuple(waveform.shape)} and type {waveform.dtype}. "
                    f"Give a list of 1-D float tensors of at least {WINDOW} samples at 16 kHz."
                )
        device, dtype = self.mask_vector.device, self.mask_vector.dtype
        with autocast(device, precision):
            audio = (waveform.to("cpu", dtype) for waveform in waveforms)
            outputs = [x.to(dtype) for x in map_frames(lambda pack: self.layer_outputs(pack, layers), audio, device)]
        return [x.transpose(0, 1) if isinstance(layer, Sequence) else x[:, 0] for x in outputs]

    def _embed(self, features: Tensor, pack: Pack, hidden_channels: Tensor | None = None) -> Tensor:
        visible = dropout(self.projection(self.projection_norm(features)), self.config.input_dropout, self.training)
        x = self.mask_vector.to(visible.dtype).repeat(len(pack.frames.index), 1)
        x = x.index_copy_(0, pack.visible.index, visible)
        return x if hidden_channels is None else x.masked_fill(hidden_channels[pack.frames.owner], 0)

    def _layer_outputs(self, x: Tensor, pack: Pack, wanted: Frames | None = None) -> Iterator[Tensor]:
        config = self.config
        x = x + self.position(x, pack.frames)
        x = with_spare_rows(dropout(x if config.norm_first else self.norm(x), config.dropout, self.training))
        skipped = (torch.rand(config.layers, device="cpu") < config.layer_drop).tolist() if self.training else None
        for number, layer in enumerate(self.layers):
            subset = wanted if number == config.layers - 1 else None
            x = _skip(layer, x, subset) if skipped and skipped[number] else layer(x, pack.frames, subset)
            yield x[: len((subset or pack.frames).index)]


def _skip(layer: nn.Module, x: Tensor, wanted: Frames | None) -> Tensor:
    return with_zero_gradients(x if wanted is None else x.index_select(0, wanted.index), layer)


def with_zero_gradients(x: Tensor, unused: nn.Module) -> Tensor:
    """`x`, tied to a module that took no part in it, so that DDP need not search for unused parameters."""
    return x + 0 * sum(parameter.view(-1)[0] for parameter in unused.parameters())

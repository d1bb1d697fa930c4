"""The bottleneck autoencoder of Mitra, Vergyri and Franco (2016), on spliced gammatone frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from hubert_lightning.errors import UserError
from hubert_lightning.kernels import with_spare_rows
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.boltzmann import contrastive_divergence
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.frontends.filterbank import standardize
from hubert_lightning.models.frontends.gammatone import CHANNELS, gammatone
from hubert_lightning.models.splicing import splice

ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class AutoencoderConfig:
    """The defaults are the paper's: 440, 1024, 1024, 80, 1024, 1024, 120."""

    input_context: int = 5
    """The 10 ms frames on each side that join a frame as the input."""
    output_context: int = 1
    """The same for the output."""
    width: int = 1024
    """Units in each wide layer."""
    layers: int = 2
    """Wide layers on each side of the bottleneck."""
    bottleneck: int = 80
    """Units in the bottleneck."""

    def __post_init__(self) -> None:
        if min(self.width, self.layers, self.bottleneck) < 1:
            raise UserError("The autoencoder's width, layers and bottleneck must be at least 1.")
        if not 0 <= self.output_context <= self.input_context:
            raise UserError("The autoencoder's output_context must be from 0 to its input_context.")

    @property
    def widths(self) -> list[int]:
        """From the input to the bottleneck."""
        return [CHANNELS * (2 * self.input_context + 1), *[self.width] * self.layers, self.bottleneck]

    @property
    def outputs(self) -> slice:
        """The part of the input that is reconstructed."""
        margin = CHANNELS * (self.input_context - self.output_context)
        return slice(margin, self.widths[0] - margin)

    @property
    def decoder_widths(self) -> list[int]:
        """From the bottleneck to the output."""
        return [*self.widths[:0:-1], self.outputs.stop - self.outputs.start]

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec()

    def training_flops(self, machine: int | None = None) -> int:
        """For one frame: in back-propagation, or in the Boltzmann machine of the given layer."""
        weights = [inputs * outputs for inputs, outputs in pairwise([*self.widths, *self.decoder_widths[1:]])]
        return 2 * (3 * sum(weights) - weights[0] if machine is None else sum(weights[:machine]) + 5 * weights[machine])


def input_frames(waveforms: Sequence[Tensor]) -> tuple[Tensor, Frames]:
    """Gammatone frames with the unit variance that a Gaussian Boltzmann machine assumes. Call it with autocast off."""
    energies = gammatone(waveforms)
    frames = Frames.of_lengths([len(each) for each in energies]).to(waveforms[0].device)
    return standardize(torch.cat(energies), frames), frames


class Bottleneck(nn.Module):
    """The half of the autoencoder that makes features."""

    input_spec = InputSpec()

    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(config.widths))

    @classmethod
    def from_weights(cls, config: AutoencoderConfig, weights: dict[str, Tensor]) -> Self:
        with torch.device("meta"):
            network = cls(config)
        network.load_state_dict(weights, assign=True)
        return network.eval()

    def forward(self, inputs: Tensor, depth: int | None = None) -> Tensor:
        """(frames, spliced width) to the activations after `depth` layers, by default the bottleneck's."""
        for layer in list(self.layers)[:depth]:
            inputs = layer(inputs).sigmoid()
        return inputs

    def encode(self, inputs: Tensor, neighbours: Tensor) -> Tensor:
        """`input_frames`, and the (outputs, 2 x input_context + 1) rows to join, to (outputs, bottleneck)."""
        parts = []
        for rows in neighbours.split(ROWS_AT_ONCE):
            parts.append(self(with_spare_rows(splice(inputs, rows)))[: len(rows)])
        return torch.cat(parts)

    @torch.no_grad()
    def features(self, waveforms: Sequence[Tensor]) -> list[Tensor]:
        """A (frames, bottleneck) tensor for each 16 kHz waveform, with a frame every 20 ms, as units have."""
        inputs, frames = input_frames([each.to(next(self.parameters())) for each in waveforms])
        values = self.encode(inputs, frames.neighbours(self.config.input_context))
        return [each[::2] for each in values.split(frames.lengths)]


class Autoencoder(nn.Module):
    def __init__(self, config: AutoencoderConfig) -> None:
        super().__init__()
        self.config, self.encoder = config, Bottleneck(config)
        self.decoder = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(config.decoder_widths))
        # Of the Boltzmann machine that each encoder layer is during pre-training.
        self.visible_biases = nn.ParameterList(torch.zeros(width) for width in config.widths[:-1])

    def forward(self, inputs: Tensor) -> Tensor:
        """(frames, spliced width) to each frame's mean squared error."""
        hidden = self.encoder(inputs)
        *sigmoid_layers, output = self.decoder
        for layer in sigmoid_layers:
            hidden = layer(hidden).sigmoid()
        return (output(hidden) - inputs[:, self.config.outputs]).square().mean(1)

    def pretrain(self, inputs: Tensor, number: int) -> tuple[Tensor, Tensor]:
        """The objective of the Boltzmann machine of an encoder layer, and each frame's mean squared error in it."""
        with torch.no_grad():
            visible = self.encoder(inputs, number).to(inputs.dtype)
        layer = self.encoder.layers[number]
        assert isinstance(layer, nn.Linear)
        objective, reconstruction = contrastive_divergence(visible, layer, self.visible_biases[number], number == 0)
        return objective, (reconstruction - visible).square().mean(1)

    @torch.no_grad()
    def unroll(self) -> None:
        """Make the decoder run the Boltzmann machines downwards, as Hinton and Salakhutdinov (2006) do."""
        for number, (up, down) in enumerate(zip(self.encoder.layers, reversed(self.decoder), strict=True)):
            assert isinstance(up, nn.Linear) and isinstance(down, nn.Linear)
            kept = slice(None) if number else self.config.outputs
            down.weight.copy_(up.weight.T[kept])
            down.bias.copy_(self.visible_biases[number][kept])

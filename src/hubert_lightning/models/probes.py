"""SUPERB's probes: small heads on a learned weighted sum of a frozen encoder's layers."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from hubert_lightning.errors import UserError
from hubert_lightning.kernels import switch
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import at_least_fp32, no_autocast
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.padded import pad_frames
from hubert_lightning.models.spec_augment import SpecAugment


@dataclass(frozen=True)
class ProbeShape:
    """The fields are settings of the probing tasks, which describe them."""

    projection_width: int
    normalize_layers: bool
    by_utterance: bool = False
    """Whether it gives one output for an utterance's mean, and not one for each frame."""
    lstm_layers: int = 0
    lstm_width: int = 1024
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if min(self.projection_width, self.lstm_width) < 1 or self.lstm_layers < 0 or not 0 <= self.dropout < 1:
            raise UserError(
                "A probe's projection_width and lstm_width must be at least 1, its lstm_layers at least 0, "
                "and its dropout at least 0 and below 1."
            )

    @property
    def input_widths(self) -> list[int]:
        """Of each LSTM, and then of the output layer."""
        return [self.projection_width] + [2 * self.lstm_width] * self.lstm_layers

    def weights(self, encoder_width: int) -> int:
        """About how many it has, without the output layer."""
        lstms = sum(8 * self.lstm_width * (width + self.lstm_width) for width in self.input_widths[:-1])
        return encoder_width * self.projection_width + lstms

    def training_flops(self, encoder_width: int) -> int:
        """For each frame."""
        return 0 if self.by_utterance else 6 * self.weights(encoder_width)


class Probe(nn.Module):
    """One learning rate's weights: of the layers, a projection, any bidirectional LSTMs, and a linear output."""

    def __init__(self, encoder: Encoder, shape: ProbeShape, outputs: int) -> None:
        super().__init__()
        *lstm_widths, last_width = shape.input_widths
        self.layer_logits = nn.Parameter(torch.zeros(encoder.config.layers + 1))
        self.projection = nn.Linear(encoder.config.width, shape.projection_width)
        self.lstms = nn.ModuleList(nn.LSTM(width, shape.lstm_width, bidirectional=True) for width in lstm_widths)
        self.output = nn.Linear(last_width, outputs)

    @property
    def layer_weights(self) -> Tensor:
        return self.layer_logits.softmax(0)

    def forward(self, x: Tensor, frames: Frames, dropout: Tensor | None) -> Tensor:
        """From the (rows, width) weighted sum to logits. `dropout` has a mask for each LSTM's output."""
        if not self.lstms and self.output.out_features < self.projection.out_features:  # as one map, they cost less
            return functional.linear(x, self.output.weight @ self.projection.weight, self.output(self.projection.bias))
        x = self.projection(x)
        for number, lstm in enumerate(self.lstms):
            x = _recur(lstm, x, frames)
            if dropout is not None:
                x = x * dropout[number]
        return self.output(x)


class ProbedEncoder(nn.Module):
    """A frozen encoder, a probe for each learning rate, and a copy of each probe as it was at its best.

    The probes start alike and get the same random draws, so each learns as it would alone.
    """

    skips: Tensor

    def __init__(self, encoder: Encoder, shape: ProbeShape, outputs: int, rates: int) -> None:
        super().__init__()
        self.encoder, self.shape = encoder.requires_grad_(False).eval(), shape
        first = Probe(encoder, shape, outputs)
        self.probes = nn.ModuleList(deepcopy(first) for _ in range(rates))
        self.best = deepcopy(self.probes).requires_grad_(False)
        self.register_buffer("skips", torch.zeros(rates, dtype=torch.long))  # each probe's skipped updates

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        return self

    def forward(self, pack: Pack, best: bool = False, augment: SpecAugment | None = None) -> Tensor:
        """(rates, frames or utterances, outputs) log probabilities, from the probes or from their `best` copies."""
        return self.read(self.states(pack), pack, best, augment)

    @torch.no_grad()
    def states(self, pack: Pack) -> Tensor:
        """(layers + 1, frames, width): each layer's input, and the encoder's output."""
        last, states = self.encoder.all_states(pack)
        return at_least_fp32(torch.stack([*states[:-1], last]))

    def read(self, states: Tensor, pack: Pack, best: bool = False, augment: SpecAugment | None = None) -> Tensor:
        probes: list[Probe] = list(self.best if best else self.probes)  # type: ignore[arg-type]
        shape, frames = self.shape, pack.frames
        with no_autocast(states.device):  # in bf16 the layers' weights would move in steps, and close logits tie
            if shape.normalize_layers:
                states = functional.layer_norm(states, states.shape[-1:])
            if shape.by_utterance:  # all that follows is linear, so the mean can come first
                means = [frames.totals(state) / frames.bounds.diff()[:, None] for state in states]
                states = torch.stack(means).to(states.dtype)
            mixed = torch.tensordot(torch.stack([probe.layer_weights for probe in probes]), states, 1)
            dropout = None
            if self.training and augment:
                mixed = augment(mixed, pack)
            if self.training and shape.lstm_layers and shape.dropout:
                ones = mixed.new_ones(shape.lstm_layers, len(frames.index), 2 * shape.lstm_width)
                dropout = functional.dropout(ones, shape.dropout)
            logits = [probe(x, frames, dropout) for probe, x in zip(probes, mixed.unbind(), strict=True)]
            return torch.stack(logits).log_softmax(-1)


def _recur(lstm: nn.Module, x: Tensor, frames: Frames) -> Tensor:
    """(frames, width) through an LSTM, which starts afresh in each utterance."""
    if not switch.is_gpu(x.device):  # there the backward pass of a packed sequence takes quadratic time
        return torch.cat([lstm(utterance)[0] for utterance in x.split(frames.lengths)])
    packed = rnn.pack_padded_sequence(pad_frames(x, frames), frames.lengths, batch_first=True, enforce_sorted=False)
    padded, _ = rnn.pad_packed_sequence(lstm(packed)[0], batch_first=True)
    return padded[frames.owner, frames.places()]

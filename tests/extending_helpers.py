"""A researcher's own classes, one for each seam."""

from dataclasses import dataclass

import torch
from support import TINY
from torch import nn

from hubert_lightning import EncoderConfig, Features, Frontend, MaskedPrediction, Quantizer, UnitData


class Spectra(Features):
    def __init__(self, bins: int = 12) -> None:
        self.bins = bins

    @property
    def frame_width(self):
        return self.bins

    def frames(self, pack):
        return torch.fft.rfft(pack.windows()).abs().log1p()[:, : 8 * self.bins].unflatten(1, (self.bins, 8)).mean(2)


@dataclass
class EvenlySpaced(Quantizer):
    clusters: int
    offset: int = 0

    def fit(self, frames, device):
        return frames[self.offset :: len(frames) // self.clusters][: self.clusters]


class Windows(Frontend):
    def __init__(self, config, gain: float = 1.0) -> None:
        super().__init__(config)
        self.linear = nn.Linear(400, config.frontend_width)
        self.register_buffer("window", gain * torch.hann_window(400), persistent=False)

    def forward(self, pack):
        return self.linear(pack.windows() * self.window).abs()


class FixedData(UnitData):
    def __init__(self, **kwargs):
        super().__init__(batch_seconds=4, pack_seconds=4, min_seconds=0, **kwargs)


class Fixed(MaskedPrediction):
    data_class = FixedData

    def __init__(self, rate=0.001):
        super().__init__(encoder=EncoderConfig(**TINY), learning_rate=rate)

"""A researcher's own classes, one for each seam."""

from dataclasses import dataclass
from pathlib import Path

import torch
from support import TINY, fit_arguments, hubert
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


# Settings of `hubert fit` for the methods beyond HuBERT. Those of examples/ need it among the imports.
ONLINE = {"codebooks": 2, "codewords": 8, "restart_codewords": True}
OTHER_METHODS = {
    "SpidR": {"task": "online", "model": ONLINE | {"encoder": {"position_layers": 2, "position_kernel": 19}}},
    "DinoSR": {"task": "online", "model": ONLINE | {"heads": "last"}},
    "WavLM and MFCC": {
        "task": "online",
        "model": ONLINE | {"heads": "last", "encoder": {"mixing": "wavlm", "frontend": "mfcc", "frontend_width": 26}},
    },
    "BEST-RQ and Conformer": {
        "task": "best_rq.BestRq",
        "model": {"codes": 16, "encoder": {"frontend": "filterbank", "mixing": "conformer.Conformer"}},
    },
}
EXAMPLES = [f"--import={Path(__file__).parents[1] / 'examples' / name}" for name in ("best_rq.py", "conformer.py")]


def fit_method(name, tones, folder, trainer):
    data = {split: tones[split] for split in ("train", "valid")}
    settings = {"trainer": {"precision": "bf16-mixed", **trainer}, "data": {"workers": 0}}
    return hubert(*fit_arguments(data, folder, OTHER_METHODS[name], settings), *EXAMPLES)

"""Kaldi's MFCC with first and second differences, as in HuBERT's first round."""

import math

import torch
from torch import Tensor

from hubert_lightning.models.filterbank import log_mel
from hubert_lightning.models.splicing import neighbours

MEL_BINS, COEFFICIENTS, LIFTER = 23, 13, 22


def _differences(frames: Tensor) -> Tensor:
    near = neighbours(frames, 2)
    return (near[..., 3] - near[..., 1] + 2 * (near[..., 4] - near[..., 0])) / 10


def _liftered_dct() -> Tensor:
    order = torch.arange(COEFFICIENTS, dtype=torch.float64)
    dct = torch.cos(math.pi / MEL_BINS * (torch.arange(MEL_BINS)[:, None] + 0.5) * order) * math.sqrt(2 / MEL_BINS)
    dct[:, 0] /= math.sqrt(2)
    return dct * (1 + LIFTER / 2 * torch.sin(math.pi * order / LIFTER))


_DCT = _liftered_dct()


def mfcc(waveform: Tensor) -> Tensor:
    """(samples,) to (frames, 39) every 10 ms."""
    cepstra = log_mel(waveform, MEL_BINS) @ _DCT.to(waveform)
    first = _differences(cepstra)
    return torch.cat([cepstra, first, _differences(first)], 1)

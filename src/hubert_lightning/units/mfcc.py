"""Kaldi's MFCC with first and second differences, as in HuBERT's first round."""

import math
from functools import cache

import torch
from torch import Tensor

from hubert_lightning.models.frontends.filterbank import log_mel
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.splicing import splice
from hubert_lightning.system.transfer import send

MEL_BINS, COEFFICIENTS, LIFTER = 23, 13, 22


def _differences(x: Tensor, neighbours: Tensor) -> Tensor:
    near = splice(x, neighbours).view(len(x), 5, -1)
    return (near[:, 3] - near[:, 1] + 2 * (near[:, 4] - near[:, 0])) / 10


@cache
@torch.inference_mode(False)
def _liftered_dct(device: torch.device, dtype: torch.dtype) -> Tensor:
    order = torch.arange(COEFFICIENTS, dtype=torch.float64)
    dct = torch.cos(math.pi / MEL_BINS * (torch.arange(MEL_BINS)[:, None] + 0.5) * order) * math.sqrt(2 / MEL_BINS)
    dct[:, 0] /= math.sqrt(2)
    dct *= 1 + LIFTER / 2 * torch.sin(math.pi * order / LIFTER)
    return send(dct.to(dtype), device)


def mfcc(pack: Pack) -> Tensor:
    """(frames, 39) for a pack with a frame every 10 ms."""
    starts, _ = pack.short_frames(1)
    cepstra = log_mel(pack, starts, MEL_BINS)[:, 0] @ _liftered_dct(pack.audio.device, pack.audio.dtype)
    neighbours = pack.frames.neighbours(2)
    first = _differences(cepstra, neighbours)
    return torch.cat([cepstra, first, _differences(first, neighbours)], 1)

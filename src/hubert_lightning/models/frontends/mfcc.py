"""Kaldi's MFCC with first and second differences, as in HuBERT's first round, and a front end made of cepstra."""

import math
from functools import cache

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.frames import WINDOW
from hubert_lightning.kernels.precision import no_autocast
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.base import Frontend
from hubert_lightning.models.frontends.filterbank import draw_warps, log_mel, standardize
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


class MfccFrontend(Frontend):
    """A frame's cepstra, and their change from the frame before to the one after, standardised over each utterance.

    Its channels are nearly uncorrelated. So an untrained teacher's clusters follow the phones, where a filterbank's
    follow the loudness. The change reaches one frame into a mask, so masks should be five frames or longer.
    """

    settings = ("frequency_warp",)

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        if config.frontend_width != 2 * COEFFICIENTS:
            raise UserError(f"encoder.frontend_width must be {2 * COEFFICIENTS} for the mfcc front end.")

    def forward(self, pack: Pack) -> Tensor:
        """(frames, 26)."""
        starts, samples_left = pack.short_frames(2)
        warps = draw_warps(pack, self.config.frequency_warp if self.training else 0)
        with no_autocast(pack.audio.device):
            mels = log_mel(pack, starts, MEL_BINS, warps)  # (frames, 2, bins)
            mels = mels.where((samples_left >= WINDOW)[..., None], mels[:, :1])  # the last may run past the end
            cepstra = mels.mean(1) @ _liftered_dct(mels.device, mels.dtype)
            before, _, after = cepstra[pack.frames.neighbours(1)].unbind(1)
            return standardize(torch.cat([cepstra, after - before], 1), pack.frames)

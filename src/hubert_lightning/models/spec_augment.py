"""SpecAugment on an encoder's features: a warp in time, and masks over time and over channels."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.kernels.frames import places_in_runs
from hubert_lightning.models.pack import Pack
from hubert_lightning.system.transfer import send

CUBIC = -0.75  # the parameter of torch's bicubic interpolation


@dataclass(frozen=True)
class SpecAugment:
    warp_frames: int = 0
    """A point of each utterance is moved by up to so many frames, and the two sides are stretched to fit."""
    time_masks: int = 0
    """Stretches of each utterance that are set to zero."""
    time_mask_frames: int = 40
    """Each is shorter than this."""
    channel_masks: int = 0
    """Runs of channels that are set to zero."""
    channel_mask_width: int = 50
    """Each is narrower than this."""

    def __post_init__(self) -> None:
        if min(self.warp_frames, self.time_masks, self.channel_masks) < 0:
            raise UserError("model.augment's warp_frames, time_masks and channel_masks cannot be negative.")
        if min(self.time_mask_frames, self.channel_mask_width) < 2:
            raise UserError("model.augment's time_mask_frames and channel_mask_width must be at least 2.")

    def __call__(self, x: Tensor, pack: Pack) -> Tensor:
        """(..., frames, width) to the same. The draws are made on the host, and once for all the leading dimensions."""
        lengths = np.array(pack.frames.lengths)
        owner, places = places_in_runs(lengths)
        if self.warp_frames:
            middle = self.warp_frames + _draw(pack, lengths - 2 * self.warp_frames)
            moved = middle + 1 - self.warp_frames + _draw(pack, 2 * self.warp_frames)
            is_short = lengths <= 2 * self.warp_frames
            x = warp(x, lengths, np.where(is_short, lengths, middle), np.where(is_short, lengths, moved))
        if self.time_masks:
            hidden = np.zeros(len(owner), bool)
            for _ in range(self.time_masks):
                first, after = _span(pack, lengths, self.time_mask_frames)
                hidden |= (first[owner] <= places) & (places < after[owner])
            x = x.masked_fill(send(torch.from_numpy(hidden), x.device)[:, None], 0)
        if self.channel_masks:
            channels = np.arange(x.shape[-1])
            hidden = np.zeros((len(lengths), len(channels)), bool)
            for _ in range(self.channel_masks):
                first, after = _span(pack, len(channels), self.channel_mask_width)
                hidden |= (first[:, None] <= channels) & (channels < after[:, None])
            x = x.masked_fill(send(torch.from_numpy(hidden), x.device)[pack.frames.owner], 0)
        return x


def warp(x: Tensor, lengths: np.ndarray, middle: np.ndarray, moved: np.ndarray) -> Tensor:
    """Stretch each utterance's first `middle` frames to `moved` frames, and the others to the rest of its length."""
    old = np.column_stack([middle, lengths - middle]).ravel()  # the sides, which are resampled apart
    new = np.column_stack([moved, lengths - moved]).ravel()
    side, places = places_in_runs(new)
    sources = (places + 0.5) * old[side] / new[side] - 0.5
    taps = np.floor(sources).astype(int) + np.arange(-1, 3)[:, None]  # (4, frames)
    apart = np.abs(sources - taps)
    near = ((CUBIC + 2) * apart - (CUBIC + 3)) * apart**2 + 1
    far = CUBIC * (((apart - 5) * apart + 8) * apart - 4)
    weights = send(torch.from_numpy(np.where(apart <= 1, near, far)).to(x.dtype), x.device)
    rows = send(torch.from_numpy((old.cumsum() - old)[side] + taps.clip(0, old[side] - 1)), x.device)
    warped = torch.zeros_like(x)
    for tap, weight in zip(rows, weights, strict=True):
        warped = warped.addcmul(x.index_select(-2, tap), weight[:, None])
    return warped


def _span(pack: Pack, size: np.ndarray | int, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Each utterance's start and end of a run that is shorter than `limit`."""
    length = _draw(pack, limit)
    first = _draw(pack, np.maximum(1, size - length))
    return first, first + length


def _draw(pack: Pack, limit: np.ndarray | int) -> np.ndarray:
    """(utterances,) whole numbers from 0 to below `limit`."""
    return (pack.draw_by_utterance().double().numpy() * limit).astype(int)

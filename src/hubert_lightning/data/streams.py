"""What is done at random to a training clip's two streams."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.frames import MOUTH_SIZE
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.pack import SEEN_SIZE


def drop_a_stream(clip: Clip, both_probability: float, audio_probability: float, rng: np.random.Generator) -> Clip:
    if rng.random() < both_probability:
        return clip
    return replace(clip, video=None) if rng.random() < audio_probability else replace(clip, muted=True)


def crop_and_flip(clip: Clip, rng: np.random.Generator) -> Clip:
    """The same for all of a clip's frames."""
    if clip.video is None:
        return clip
    top, left = rng.integers(MOUTH_SIZE - SEEN_SIZE + 1, size=2)
    video = clip.video[:, top : top + SEEN_SIZE, left : left + SEEN_SIZE]
    return replace(clip, video=video.flip(2) if rng.random() < 0.5 else video)


def substitute(video: Tensor, mask: np.ndarray, rng: np.random.Generator) -> Tensor:
    """Replace each masked run by as many successive frames from elsewhere in the clip."""
    sources = np.arange(len(mask))
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    for start, end in edges.reshape(-1, 2):
        elsewhere = np.r_[: max(0, 2 * start - end), end : len(mask)]
        sources[start:end] = (rng.choice(elsewhere) if len(elsewhere) else 0) + np.arange(end - start)
    return video[torch.from_numpy(sources).clamp_max(len(mask) - 1)]

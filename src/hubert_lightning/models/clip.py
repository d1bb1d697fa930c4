"""What a model is given of one utterance: its audio, its lips, or both."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.frames import FRAME_RATE, MOUTH_SIZE, SAMPLE_RATE, VIDEO_RATE, WINDOW, count_frames, count_samples

MAX_MISMATCH_FRAMES = 5


class InputSpec(NamedTuple):
    """What a model or a kind of features reads, and how many frames a second it makes of that."""

    frame_rate: int = FRAME_RATE
    hears: bool = True
    sees: bool = False
    tables: tuple[type, ...] = ()
    """The kinds of `Table` to make for each pack."""
    computes_masked: bool = False
    """Whether the front end is to compute the masked frames too, as a teacher needs."""


@dataclass(frozen=True)
class Clip:
    audio: Tensor
    """(samples,) at 16 kHz. It sets the length, even when muted. On its way into a pack it may still be int16."""
    video: Tensor | None = None
    """(frames, height, width) uint8 mouths, one for each 40 ms frame of the audio."""
    muted: bool = False

    @classmethod
    def of(cls, audio: np.ndarray, video: np.ndarray | None) -> Self:
        return cls(torch.from_numpy(audio), None if video is None else torch.from_numpy(video))

    @classmethod
    def checked(cls, audio: Tensor | None, video: Tensor | None, name: str) -> Self:
        """From a user's tensors. The video is cut, or its last frame repeated, to end with the audio."""
        if video is not None and (video.shape[1:] != (MOUTH_SIZE,) * 2 or video.dtype != torch.uint8 or not len(video)):
            raise UserError(
                f"Video {name} has shape {tuple(video.shape)} and type {video.dtype}. "
                f"Give a list of (frames, {MOUTH_SIZE}, {MOUTH_SIZE}) uint8 tensors at {VIDEO_RATE} frames a second."
            )
        if audio is None and video is not None:
            return cls.silent(video.cpu())
        if audio is None or audio.ndim != 1 or not audio.is_floating_point() or len(audio) < WINDOW:
            found = "is missing" if audio is None else f"has shape {tuple(audio.shape)} and type {audio.dtype}"
            raise UserError(
                f"Waveform {name} {found}. Give a list of 1-D float tensors of at least {WINDOW} samples at 16 kHz."
            )
        if video is None:
            return cls(audio.cpu())
        if abs(len(video) - (frames := count_frames(len(audio), VIDEO_RATE))) > MAX_MISMATCH_FRAMES:
            raise UserError(
                f"Video {name} has {len(video)} frames and its audio lasts {frames}. Give the same stretch."
            )
        return cls(audio.cpu(), video.cpu()[torch.arange(frames).clamp_max(len(video) - 1)])

    @classmethod
    def silent(cls, video: Tensor) -> Self:
        return cls(torch.zeros(len(video) * SAMPLE_RATE // VIDEO_RATE), video, muted=True)

    def frames(self, first: int, count: int | None, rate: int) -> "Clip":
        """`count` frames from `first` on, or all the rest. With video, the rate is the video's."""
        audio = self.audio[first * SAMPLE_RATE // rate :][: count and count_samples(count, rate)]
        return Clip(audio, None if self.video is None else self.video[first:][:count], self.muted)

    def followed_by(self, block: "Clip") -> "Clip":
        video = None if self.video is None or block.video is None else torch.cat([self.video, block.video])
        return Clip(torch.cat([self.audio, block.audio]), video, self.muted)


def as_clip(utterance: Clip | Tensor) -> Clip:
    return Clip(utterance) if isinstance(utterance, Tensor) else utterance

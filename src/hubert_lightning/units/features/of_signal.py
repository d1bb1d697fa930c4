"""Features that are computed from the audio or the video alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.frames import VIDEO_RATE
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.frontends.gammatone import CHANNELS, gammatone
from hubert_lightning.models.frontends.mfcc import COEFFICIENTS, mfcc
from hubert_lightning.models.pack import Pack
from hubert_lightning.units import hog
from hubert_lightning.units.features.base import Features

MFCC_PARTS = {"mfcc-static": 0, "mfcc-delta": 1, "mfcc-delta-delta": 2}  # the paper's product quantisation
MFCC_NAMES = ("mfcc", *MFCC_PARTS)


@dataclass
class Mfcc(Features):
    name: str = "mfcc"
    has_short_frames = True

    @property
    def frame_width(self) -> int:
        return 3 * COEFFICIENTS

    @property
    def identity(self) -> dict[str, Any]:
        return {"kind": self.name}

    def frames(self, pack: Pack) -> Tensor:
        x = mfcc(pack)
        if self.name in MFCC_PARTS:
            part = x.chunk(3, 1)[MFCC_PARTS[self.name]]
            x = part[pack.frames.neighbours(1)].mT.flatten(1)  # each coefficient's three values lie side by side
        return x


@dataclass
class Gammatone(Features):
    has_short_frames = True

    @property
    def frame_width(self) -> int:
        return CHANNELS

    @property
    def identity(self) -> dict[str, Any]:
        return {"kind": "gammatone"}

    def frames(self, pack: Pack) -> Tensor:
        return torch.cat(gammatone(pack.waveforms))


@dataclass
class Hog(Features):
    @property
    def frame_width(self) -> int:
        return hog.WIDTH

    @property
    def identity(self) -> dict[str, Any]:
        return {"kind": "hog"}

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(VIDEO_RATE, hears=False, sees=True)

    def frames(self, pack: Pack) -> Tensor:
        if pack.mouths is None or len(pack.mouths.pixels) != len(pack.frames.index):
            raise UserError("HoG features need video for every frame.")
        return hog.hog(pack.mouths.pixels)

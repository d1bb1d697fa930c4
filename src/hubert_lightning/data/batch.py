"""What a training step receives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.models.pack import Levels, Pack
from hubert_lightning.system.transfer import Tensors


@dataclass
class Examples:
    """One of the schedule's packs, read, cropped and masked. `Batch` tells of the fields that it shares."""

    clips: list[Clip]
    mask: np.ndarray
    targets: np.ndarray
    ids: list[str]
    seed: int
    audio_mask: np.ndarray | None = None
    uncropped: list[Tensor] | None = None
    """The waveforms whose levels to standardise by, if not the clips' own."""
    texts: list[str | None] = field(default_factory=list)
    target_lengths: list[int] = field(default_factory=list)
    hidden_channels: np.ndarray | None = None


@dataclass
class Batch(Tensors):
    """The packs of one pass, joined."""

    pack: Pack
    targets: Tensor
    """(label sets, frames) unit ids, or the symbols of all the transcripts in a row."""
    ids: list[str]
    seeds: list[int]
    """Each pack's, for its layer drop. The first also decides the pass's dropout."""
    texts: list[str | None] = field(default_factory=list)
    target_lengths: list[int] = field(default_factory=list)
    hidden_channels: Tensor | None = None
    """(utterances, width) True where the transformer's input is set to zero."""
    is_filler: bool = False
    """True for a repeat that only keeps the ranks in step. It must not be counted."""

    @classmethod
    def of(cls, packs: Sequence[Examples], input_spec: InputSpec) -> Self:
        audio_masks = [each.audio_mask for each in packs if each.audio_mask is not None]
        hidden_channels = [each.hidden_channels for each in packs if each.hidden_channels is not None]
        pack = Pack.of(
            [clip for each in packs for clip in each.clips],
            np.concatenate([each.mask for each in packs]),
            input_spec.frame_rate,
            np.concatenate(audio_masks) if audio_masks else None,
            tables=[kind for kind in input_spec.tables if kind is not Levels],
            parts=[len(each.clips) for each in packs],
            computes_masked=input_spec.computes_masked,
        )
        if Levels in input_spec.tables:
            uncropped = [waveform for each in packs for waveform in each.uncropped or ()]
            pack.tables[Levels] = Levels.of_waveforms(uncropped or pack.waveforms)
        return cls(
            pack=pack,
            targets=torch.from_numpy(np.concatenate([each.targets for each in packs], -1)),
            ids=[name for each in packs for name in each.ids],
            seeds=[each.seed for each in packs],
            texts=[text for each in packs for text in each.texts],
            target_lengths=[length for each in packs for length in each.target_lengths],
            hidden_channels=torch.from_numpy(np.concatenate(hidden_channels)) if hidden_channels else None,
        )


@dataclass
class Recordings:
    """Whole utterances to predict for."""

    ids: list[str]
    clips: list[Clip]

    def to(self, *_: object, **__: object) -> Self:
        """They stay on the host, where they are packed."""
        return self

"""The encoder's input: utterances laid end to end, with every index that a step needs worked out on the host."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.frames import FRAME_RATE, SAMPLE_RATE, SHORT_RATE, WINDOW, count_frames
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.clip import Clip, as_clip
from hubert_lightning.system.transfer import Tensors, Waveforms

TAIL = 2600  # zeros after the audio: front ends read it in equal pieces, and the last may run this far past its end
SEEN_SIZE = 88  # the part of a stored mouth that models see
STEM_FRAMES = 5


def centre_crop(video: Tensor) -> Tensor:
    margin = (video.shape[1] - SEEN_SIZE) // 2
    return video[:, margin : margin + SEEN_SIZE, margin : margin + SEEN_SIZE]


class Table(Tensors, ABC):
    """Bookkeeping that a front end wants of each pack. It names its kinds in `tables`, and the loader makes them."""

    reads_audio: ClassVar[bool] = True
    """False if it depends on the lengths and the masks alone."""

    @classmethod
    @abstractmethod
    def of(cls, pack: "Pack") -> Self:
        """From a pack on the host."""


Kind = TypeVar("Kind", bound=Table)


@dataclass
class Levels(Table):
    """For standardising the audio."""

    moments: Tensor
    """(utterances, 2) float64 mean and variance of each utterance before it was cropped."""

    @classmethod
    def of(cls, pack: "Pack") -> Self:
        return cls.of_waveforms(pack.waveforms)

    @classmethod
    def of_waveforms(cls, waveforms: Iterable[Tensor]) -> Self:
        moments = []
        for waveform in waveforms:
            samples = waveform.double()
            mean = samples.mean()
            moments.append(torch.stack([mean, (samples @ samples / len(samples) - mean.square()).clamp_min(0)]))
        return cls(torch.stack(moments))


@dataclass
class VideoPack(Tensors):
    """The video of those utterances that have it."""

    pixels: Tensor
    """(pictures, SEEN_SIZE, SEEN_SIZE) uint8."""
    pictures: Frames
    rows: Tensor
    """(wanted,) places among the pack's computed frames."""
    neighbours: Tensor
    """(wanted, STEM_FRAMES) the pictures around each. One past the last stands for any outside the utterance."""

    @classmethod
    def of(cls, videos: Sequence[Tensor | None], computed: np.ndarray, owner: np.ndarray) -> Self:
        seen = np.array([video is not None for video in videos])[owner]
        wanted, owners = np.flatnonzero(computed[seen]), np.pad(owner[seen], STEM_FRAMES // 2, constant_values=-1)
        near = wanted[:, None] + np.arange(STEM_FRAMES)  # places in `owners`
        inside = owners[near] == owners[near[:, STEM_FRAMES // 2, None]]
        return cls(
            pixels=torch.cat([centre_crop(video) for video in videos if video is not None]),
            pictures=Frames.of_lengths([len(video) for video in videos if video is not None]),
            rows=torch.from_numpy(np.flatnonzero(seen[computed])),
            neighbours=torch.from_numpy(np.where(inside, near - STEM_FRAMES // 2, seen.sum())),
        )


@dataclass
class Pack(Tensors):
    """Utterances end to end, with no padding. `frames`, `masked` and `visible` say which rows are whose.

    In training it may join several of the schedule's packs, which a device then takes in one pass.
    """

    samples: Tensor | Waveforms
    """Read it as `audio`."""
    num_samples: list[int]
    sample_bounds: Tensor
    """(utterances + 1,) where each utterance starts in the audio."""
    frame_rate: int
    frames: Frames
    masked: Frames
    visible: Frames
    masks_inputs: bool
    """Whether the masks have been applied to the streams, so that the front end computes every frame."""
    computes_masked: bool
    """Whether it computes every frame for either reason: that, or a task's wish to see what lies under the masks."""
    hidden_audio: Tensor
    """(frames,) True where the audio-visual front end is to mask its audio."""
    muted: Tensor
    """(utterances,) True where it is to leave the audio out."""
    mouths: VideoPack | None
    parts: list[int]
    """The number of utterances from each of the packs that it joins."""
    tables: dict[type[Table], Any] = field(default_factory=dict)
    generators: list[torch.Generator | None] = field(default_factory=list)
    """What each of those packs draws its warps and layer drop from. None, or no entry, is torch's own generator."""
    drops_layers: bool = True
    """False in a trial of memory, which must run every layer."""

    @classmethod
    def of(
        cls,
        utterances: Sequence[Clip | Tensor],
        mask: np.ndarray | None = None,
        rate: int = FRAME_RATE,
        audio_mask: np.ndarray | None = None,
        tables: Iterable[type[Table]] = (),
        parts: Sequence[int] | None = None,
        computes_masked: bool = False,
    ) -> Self:
        """`mask` is True for each hidden frame, over all the utterances in order.

        With `audio_mask`, it is the inputs that are masked: the video has been already, and `mask` is the union.
        """
        clips = list(map(as_clip, utterances))
        waveforms, videos = [clip.audio for clip in clips], [clip.video for clip in clips]
        num_samples = np.array([waveform.shape[0] for waveform in waveforms])
        frames = Frames.of_lengths(count_frames(num_samples, rate))
        owner = frames.owner.numpy()
        mask = np.zeros(len(owner), dtype=bool) if mask is None else mask
        computes_masked = computes_masked or audio_mask is not None
        computed = np.ones_like(mask) if computes_masked else ~mask
        pack = cls(
            samples=Waveforms([*waveforms, waveforms[0].new_zeros(TAIL)]),
            num_samples=num_samples.tolist(),
            sample_bounds=torch.from_numpy(np.concatenate([[0], num_samples.cumsum()])),
            frame_rate=rate,
            frames=frames,
            masked=Frames.where(mask, owner),
            visible=Frames.where(~mask, owner),
            masks_inputs=audio_mask is not None,
            computes_masked=computes_masked,
            hidden_audio=torch.from_numpy(np.zeros_like(mask) if audio_mask is None else audio_mask),
            muted=torch.tensor([clip.muted for clip in clips]),
            mouths=VideoPack.of(videos, computed, owner) if any(video is not None for video in videos) else None,
            parts=list(parts or [len(clips)]),
        )
        pack.tables = {kind: kind.of(pack) for kind in tables}
        return pack

    @property
    def audio(self) -> Tensor:
        """(samples + TAIL,) the utterances with nothing between them."""
        if isinstance(self.samples, Waveforms):
            self.samples = self.samples.joined()
        return self.samples

    @property
    def computed(self) -> Frames:
        """The frames that the front end gives."""
        return self.frames if self.computes_masked else self.visible

    @property
    def waveforms(self) -> tuple[Tensor, ...]:
        return self.audio[:-TAIL].split(self.num_samples)

    def table(self, kind: type[Kind]) -> Kind:
        """One that the loader has not made is made now, which waits for a GPU."""
        if kind not in self.tables:
            self.tables[kind] = kind.of(self.to("cpu")).to(self.audio.device)
        return self.tables[kind]

    def short_frames(self, joined: int) -> tuple[Tensor, Tensor]:
        """(frames, joined) twice: the first sample of each 10 ms frame in a frame, and the utterance's samples left."""
        hop, owner = SAMPLE_RATE // SHORT_RATE, self.frames.owner
        firsts = self.sample_bounds[owner].add(self.frames.places(), alpha=hop * joined)
        starts = firsts[:, None] + torch.arange(0, hop * joined, hop, device=owner.device)
        return starts, self.sample_bounds[1:][owner, None] - starts

    def windows(self) -> Tensor:
        """(frames, 400) the 25 ms of audio with which each frame begins."""
        return self.audio.unfold(0, WINDOW, 1)[self.short_frames(SHORT_RATE // self.frame_rate)[0][:, 0]]

    def shares(self, frames: Frames) -> list[tuple[int, torch.Generator | None]]:
        """For each of the packs that it joins: how many of these frames are its own, and its generator."""
        ends = np.cumsum(self.parts).tolist()
        counts = [sum(frames.lengths[end - size : end]) for size, end in zip(self.parts, ends, strict=True)]
        return list(zip(counts, self._generators(), strict=True))

    def draw_by_utterance(self) -> Tensor:
        """(utterances,) uniform numbers on the host, which do not depend on which packs share the pass."""
        draws = zip(self.parts, self._generators(), strict=True)
        return torch.cat([torch.rand(size, generator=generator, device="cpu") for size, generator in draws])

    def draw_by_pack(self, count: int) -> Tensor:
        """(count, utterances) likewise, where a pack's utterances get the same numbers."""
        draws = [torch.rand(count, generator=generator, device="cpu") for generator in self._generators()]
        return torch.stack(draws, 1)[:, np.repeat(np.arange(len(self.parts)), self.parts)]

    def _generators(self) -> list[torch.Generator | None]:
        return self.generators or [None] * len(self.parts)

"""The encoder's input: utterances laid end to end, with every index that a step needs worked out on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.frames import FRAME_RATE, HOP, count_frames
from hubert_lightning.models.clip import Clip, as_clip

# The first five convolutions map 160 samples to one vector every 80. So a run of n frames takes 4n + 1 blocks.
BLOCK = 80
BLOCKS_PER_FRAME = HOP // BLOCK
BLOCK_OVERHANG = 5  # the first convolution's last window in a block reaches this far into the next
# oneDNN generates code for each new shape, which can take as long as a small model's step.
CPU_LENGTH_STEP = 32
SEEN_SIZE = 88  # the part of a stored mouth that models see
STEM_FRAMES = 5


def centre_crop(video: Tensor) -> Tensor:
    margin = (video.shape[1] - SEEN_SIZE) // 2
    return video[:, margin : margin + SEEN_SIZE, margin : margin + SEEN_SIZE]


def rounded_length(length: int) -> int:
    return -(-length // CPU_LENGTH_STEP) * CPU_LENGTH_STEP


def with_spare_rows(x: Tensor) -> Tensor:
    """On a CPU, add rows of zeros that bring the length to one of a few. They attend to nothing and are dropped."""
    return torch.cat([x, x.new_zeros(rounded_length(len(x)) - len(x), *x.shape[1:])]) if x.device.type == "cpu" else x


class Tensors:
    """A dataclass that Lightning and the loader can move as a whole."""

    def to(self, device: torch.device | str) -> Self:
        return _map_tensors(self, lambda tensor: tensor.to(device, non_blocking=torch.device(device).type == "cuda"))

    def pin_memory(self) -> Self:
        return _map_tensors(self, Tensor.pin_memory)


def _map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _map_tensors(getattr(value, f.name), function) for f in fields(value)})
    return value


@dataclass
class Frames(Tensors):
    """Some of a pack's frames, in order."""

    index: Tensor
    """(frames,) positions in the pack."""
    owner: Tensor
    """(frames,) the utterance of each."""
    bounds: Tensor
    """(utterances + 1,) int32: where each utterance's share starts."""
    lengths: list[int]
    longest: int

    @classmethod
    def where(cls, chosen: np.ndarray, owner: np.ndarray) -> Self:
        lengths = np.bincount(owner[chosen], minlength=owner[-1] + 1)
        bounds = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        index, owner = np.flatnonzero(chosen), owner[chosen]
        return cls(
            torch.from_numpy(index),
            torch.from_numpy(owner),
            torch.from_numpy(bounds),
            lengths.tolist(),
            int(lengths.max()),
        )


@dataclass
class Mouths(Tensors):
    """The video of those utterances that have it."""

    pixels: Tensor
    """(frames, SEEN_SIZE, SEEN_SIZE) uint8."""
    lengths: list[int]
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
            lengths=[len(video) for video in videos if video is not None],
            rows=torch.from_numpy(np.flatnonzero(seen[computed])),
            neighbours=torch.from_numpy(np.where(inside, near - STEM_FRAMES // 2, seen.sum())),
        )


@dataclass
class Pack(Tensors):
    audio: Tensor
    """(samples,) the utterances with nothing between them, then a few zeros."""
    num_samples: list[int]
    moments: Tensor
    """(utterances, 2) float64 mean and variance of each utterance before it was cropped."""
    frames: Frames
    masked: Frames
    visible: Frames
    masks_inputs: bool
    """Whether the masks have been applied to the streams, so that the front end computes every frame."""
    hidden_audio: Tensor
    """(frames,) True where the audio-visual front end is to mask its audio."""
    muted: Tensor
    """(utterances,) True where it is to leave the audio out."""
    mouths: Mouths | None
    block_starts: Tensor
    """(blocks,) the first sample of each block that a visible frame depends on."""
    blocks_per_utterance: list[int]
    frame_blocks: Tensor
    """(4 x visible frames,) the blocks at which each visible frame's four vectors start."""

    @classmethod
    def of(
        cls,
        utterances: Sequence[Clip | Tensor],
        mask: np.ndarray | None = None,
        uncropped: Sequence[Tensor] | None = None,
        rate: int = FRAME_RATE,
        audio_mask: np.ndarray | None = None,
    ) -> Self:
        """`mask` is True for each hidden frame, over all the utterances in order.

        With `audio_mask`, it is the inputs that are masked: the video has been already, and `mask` is the union.
        """
        clips = list(map(as_clip, utterances))
        waveforms, videos = [clip.audio for clip in clips], [clip.video for clip in clips]
        num_samples = np.array([len(waveform) for waveform in waveforms])
        num_frames = count_frames(num_samples, rate)
        owner = np.repeat(np.arange(len(waveforms)), num_frames)
        mask = np.zeros(len(owner), dtype=bool) if mask is None else mask
        first_sample, first_frame = num_samples.cumsum() - num_samples, num_frames.cumsum() - num_frames
        frame_starts = first_sample[owner] + HOP * (np.arange(len(owner)) - first_frame[owner])

        ends_run = np.append(mask[1:] | (owner[1:] != owner[:-1]), True)
        blocks_per_frame = BLOCKS_PER_FRAME + ends_run[~mask]
        first_block = blocks_per_frame.cumsum() - blocks_per_frame
        block_starts = np.repeat(frame_starts[~mask] - BLOCK * first_block, blocks_per_frame)
        block_starts += BLOCK * np.arange(len(block_starts))
        blocks_per_utterance = np.bincount(owner[~mask], blocks_per_frame, minlength=len(waveforms))

        computed = ~mask if audio_mask is None else np.ones_like(mask)
        return cls(
            audio=torch.cat([*waveforms, waveforms[0].new_zeros(BLOCK_OVERHANG)]),
            num_samples=num_samples.tolist(),
            moments=torch.stack([_moments(waveform) for waveform in uncropped or waveforms]),
            frames=Frames.where(np.ones_like(mask), owner),
            masked=Frames.where(mask, owner),
            visible=Frames.where(~mask, owner),
            masks_inputs=audio_mask is not None,
            hidden_audio=torch.from_numpy(np.zeros_like(mask) if audio_mask is None else audio_mask),
            muted=torch.tensor([clip.muted for clip in clips]),
            mouths=Mouths.of(videos, computed, owner) if any(video is not None for video in videos) else None,
            block_starts=torch.from_numpy(block_starts),
            blocks_per_utterance=blocks_per_utterance.astype(int).tolist(),
            frame_blocks=torch.from_numpy((first_block[:, None] + np.arange(BLOCKS_PER_FRAME)).ravel()),
        )

    @property
    def computed(self) -> Frames:
        """The frames that the front end gives. The rest get the mask vector."""
        return self.frames if self.masks_inputs else self.visible

    @property
    def waveforms(self) -> tuple[Tensor, ...]:
        return self.audio[:-BLOCK_OVERHANG].split(self.num_samples)


def _moments(waveform: Tensor) -> Tensor:
    samples = waveform.double()
    mean = samples.mean()
    return torch.stack([mean, (samples @ samples / len(samples) - mean.square()).clamp_min(0)])

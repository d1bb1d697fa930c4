"""The encoder's input: utterances laid end to end, with every index that a step needs worked out on the host."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.frames import HOP, count_frames

# The first five convolutions map 160 samples to one vector every 80. So a run of n frames takes 4n + 1 blocks.
BLOCK = 80
BLOCKS_PER_FRAME = HOP // BLOCK
BLOCK_OVERHANG = 5  # the first convolution's last window in a block reaches this far into the next
# oneDNN generates code for each new shape, which can take as long as a small model's step.
CPU_LENGTH_STEP = 32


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
class Pack(Tensors):
    audio: Tensor
    """(samples,) the utterances with nothing between them, then a few zeros."""
    num_samples: list[int]
    moments: Tensor
    """(utterances, 2) float64 mean and variance of each utterance before it was cropped."""
    frames: Frames
    masked: Frames
    visible: Frames
    block_starts: Tensor
    """(blocks,) the first sample of each block that a visible frame depends on."""
    blocks_per_utterance: list[int]
    frame_blocks: Tensor
    """(4 x visible frames,) the blocks at which each visible frame's four vectors start."""

    @classmethod
    def of(
        cls, waveforms: Sequence[Tensor], mask: np.ndarray | None = None, uncropped: Sequence[Tensor] | None = None
    ) -> Self:
        """`mask` is True for each hidden frame, over all the utterances in order."""
        num_samples = np.array([len(waveform) for waveform in waveforms])
        num_frames = count_frames(num_samples)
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

        return cls(
            audio=torch.cat([*waveforms, waveforms[0].new_zeros(BLOCK_OVERHANG)]),
            num_samples=num_samples.tolist(),
            moments=torch.stack([_moments(waveform) for waveform in uncropped or waveforms]),
            frames=Frames.where(np.ones_like(mask), owner),
            masked=Frames.where(mask, owner),
            visible=Frames.where(~mask, owner),
            block_starts=torch.from_numpy(block_starts),
            blocks_per_utterance=blocks_per_utterance.astype(int).tolist(),
            frame_blocks=torch.from_numpy((first_block[:, None] + np.arange(BLOCKS_PER_FRAME)).ravel()),
        )

    @property
    def waveforms(self) -> tuple[Tensor, ...]:
        return self.audio[:-BLOCK_OVERHANG].split(self.num_samples)


def _moments(waveform: Tensor) -> Tensor:
    samples = waveform.double()
    mean = samples.mean()
    return torch.stack([mean, (samples @ samples / len(samples) - mean.square()).clamp_min(0)])

"""The tables with which the waveform front end takes a whole pack at once."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.frames import HOP
from hubert_lightning.kernels.frames import one_of_few_sizes, places_in_runs
from hubert_lightning.models.pack import Pack, Table

FIRST_KERNEL, FIRST_STRIDE = 10, 5
# The first five convolutions map 160 samples to one vector every 80. So a run of n frames takes 4n + 1 blocks.
BLOCK = 80
BLOCKS_PER_FRAME = HOP // BLOCK
BLOCKS_PER_CHUNK = 16
WINDOWS_PER_STRETCH = 512


@dataclass
class Blocks(Table):
    """The audio that the visible frames depend on.

    Each utterance has its own first layer, so its blocks are padded to whole chunks, and a chunk is one product.
    """

    starts: Tensor
    """(chunks, BLOCKS_PER_CHUNK) the first sample of each block. Padding reads the pack's first, and is never used."""
    chunk_owner: Tensor
    """(chunks,) the utterance of each."""
    frame_blocks: Tensor
    """(4 x visible frames,) the blocks at which each visible frame's four vectors start."""
    count: int
    """Without the padding."""

    reads_audio = False

    @classmethod
    def of(cls, pack: Pack) -> Self:
        index, owner = pack.computed.index.numpy(), pack.computed.owner.numpy()
        offsets = pack.sample_bounds.numpy() - HOP * pack.frames.bounds.numpy().astype(np.int64)
        frame_starts = HOP * index + offsets[owner]
        # The next utterance never follows on, since an utterance's last frame has 400 samples and a hop 320.
        sizes = BLOCKS_PER_FRAME + (np.diff(frame_starts, append=-1) != HOP)
        blocks = np.bincount(owner, sizes, minlength=len(pack.num_samples)).astype(np.int64)
        chunks = -(-blocks // BLOCKS_PER_CHUNK)
        padding = BLOCKS_PER_CHUNK * chunks - blocks
        first_blocks = sizes.cumsum() - sizes + (padding.cumsum() - padding)[owner]

        chunk_owner = np.zeros(one_of_few_sizes(max(1, int(chunks.sum()))), np.int64)
        chunk_owner[: chunks.sum()] = np.repeat(np.arange(len(chunks)), chunks)
        starts = np.zeros(BLOCKS_PER_CHUNK * len(chunk_owner), np.int64)
        frame_blocks = np.empty((len(index), BLOCKS_PER_FRAME), np.int64)
        ends_run = sizes > BLOCKS_PER_FRAME
        starts[first_blocks[ends_run] + BLOCKS_PER_FRAME] = frame_starts[ends_run] + HOP
        for place in range(BLOCKS_PER_FRAME):
            frame_blocks[:, place] = first_blocks + place
            starts[first_blocks + place] = frame_starts + BLOCK * place
        return cls(
            starts=torch.from_numpy(starts).view(-1, BLOCKS_PER_CHUNK),
            chunk_owner=torch.from_numpy(chunk_owner),
            frame_blocks=torch.from_numpy(frame_blocks.ravel()),
            count=int(blocks.sum()),
        )


@dataclass
class Stretches(Table):
    """All of each utterance's 10-sample windows, masked or not, in equal stretches, for GroupNorm's statistics."""

    starts: Tensor
    """(stretches,) the first sample of each."""
    windows_left: Tensor
    """(stretches,) the utterance's windows from there on."""
    owner: Tensor

    reads_audio = False

    @classmethod
    def of(cls, pack: Pack) -> Self:
        windows = (np.array(pack.num_samples) - FIRST_KERNEL) // FIRST_STRIDE + 1
        owner, place = places_in_runs(-(-windows // WINDOWS_PER_STRETCH))
        passed = WINDOWS_PER_STRETCH * place
        starts = pack.sample_bounds.numpy()[owner] + FIRST_STRIDE * passed
        return cls(torch.from_numpy(starts), torch.from_numpy(windows[owner] - passed), torch.from_numpy(owner))

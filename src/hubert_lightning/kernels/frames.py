"""Where each utterance lies among rows that are laid end to end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.system.transfer import Tensors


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
        index = np.flatnonzero(chosen)
        return cls._of(index, owner[index], np.bincount(owner[index], minlength=owner[-1] + 1))

    @classmethod
    def of_lengths(cls, lengths: Sequence[int] | np.ndarray, stride: int = 1) -> Self:
        """Every frame of utterances with these lengths, or every `stride`th from the start of each."""
        whole = np.asarray(lengths)
        taken = -(-whole // stride)
        owner, place = places_in_runs(taken)
        return cls._of((whole.cumsum() - whole)[owner] + stride * place, owner, taken)

    @classmethod
    def _of(cls, index: np.ndarray, owner: np.ndarray, lengths: np.ndarray) -> Self:
        bounds = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
        tensors = torch.from_numpy(index), torch.from_numpy(owner), torch.from_numpy(bounds)
        return cls(*tensors, lengths.tolist(), int(lengths.max()))

    # What follows is for all of a pack's frames, not for a subset.

    def places(self) -> Tensor:
        """(frames,) each one's number within its utterance."""
        return self.index - self.bounds[self.owner]

    def totals(self, x: Tensor) -> Tensor:
        """(frames, ...) to each utterance's sum, in float64 so that neither its length nor the order matters."""
        totals = x.new_zeros(len(self.lengths), *x.shape[1:], dtype=torch.float64)
        return totals.index_add_(0, self.owner, x.double())

    def means(self, x: Tensor) -> Tensor:
        """(frames, width) to the same, with each row replaced by its utterance's mean."""
        return (self.totals(x) / self.bounds.diff()[:, None]).to(x.dtype).index_select(0, self.owner)

    def neighbours(self, reach: int) -> Tensor:
        """(frames, 2 x reach + 1) the positions around each frame, with an utterance's edge frames repeated."""
        near = self.index[:, None] + torch.arange(-reach, reach + 1, device=self.index.device)
        return near.clamp(self.bounds[self.owner, None], self.bounds[self.owner + 1, None] - 1)

    def in_blocks(self, size: int, spare_blocks: int = 0) -> tuple[Tensor, int]:
        """Each frame's row if every utterance starts a block of `size` rows, and the number of blocks in all."""
        blocks = (self.bounds.diff() + size - 1) // size + spare_blocks
        first_rows = size * (blocks.cumsum(0) - blocks)
        total = sum(-(-length // size) + spare_blocks for length in self.lengths)
        return first_rows[self.owner] + self.places(), total


class Room(NamedTuple):
    """The most that a pass holds."""

    frames: int
    utterances: int
    longest: int


def places_in_runs(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end: each item's run, and its place within the run."""
    owner = np.repeat(np.arange(len(lengths)), lengths)
    return owner, np.arange(len(owner)) - np.repeat(lengths.cumsum() - lengths, lengths)


def one_of_few_sizes(size: int) -> int:
    """At most 3% more. cuDNN and oneDNN plan afresh for each new shape, which can take as long as a step."""
    step = 1 << max(0, size.bit_length() - 6)
    return size + -size % step

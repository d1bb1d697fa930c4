"""Joining frames with their neighbours in time."""

import torch
from torch import Tensor


def neighbours(frames: Tensor, reach: int) -> Tensor:
    """(frames, width) to (frames, width, 2 x reach + 1), with the edge frames repeated."""
    index = torch.arange(-reach, len(frames) + reach, device=frames.device).clamp(0, len(frames) - 1)
    return frames[index].unfold(0, 2 * reach + 1, 1)


def splice(frames: Tensor, reach: int, stride: int = 1) -> Tensor:
    """Every `stride`th frame with `reach` more on each side, earliest first: (frames, (2 x reach + 1) x width)."""
    return neighbours(frames, reach)[::stride].transpose(1, 2).flatten(1).contiguous()

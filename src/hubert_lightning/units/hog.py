"""Histograms of oriented gradients, as scikit-image defines them, for many frames at once."""

from functools import cache

import torch
from torch import Tensor

from hubert_lightning.kernels import switch
from hubert_lightning.models.pack import SEEN_SIZE, centre_crop
from hubert_lightning.system.transfer import send

ORIENTATIONS, CELL, BLOCK = 9, 8, 2
CELLS = SEEN_SIZE // CELL
WIDTH = (CELLS - BLOCK + 1) ** 2 * BLOCK**2 * ORIENTATIONS
DIFFERENCES = 2 * 255 + 1
CPU_FRAMES_AT_ONCE, GPU_FRAMES_AT_ONCE = 16, 2048


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Differences of bytes are few enough to look up each gradient's length and bin. Also each pixel's first bin."""
    down, across = torch.meshgrid([torch.arange(-255, 256, dtype=torch.float64)] * 2, indexing="ij")
    bins = (torch.atan2(down, across).rad2deg() % 180 // (180 / ORIENTATIONS)).int().flatten()
    cell = torch.arange(SEEN_SIZE) // CELL
    first_bins = (cell[:, None] * CELLS + cell).flatten() * ORIENTATIONS
    lengths = torch.hypot(down, across).float().flatten()
    return send(lengths, device), send(bins, device), send(first_bins, device)


def hog(video: Tensor) -> Tensor:
    """(frames, height, width) uint8 to (frames, WIDTH), from the centre that the models see."""
    chunks = centre_crop(video).split(GPU_FRAMES_AT_ONCE if switch.is_gpu(video.device) else CPU_FRAMES_AT_ONCE)
    cells = torch.cat([_cell_histograms(chunk) for chunk in chunks]).view(-1, CELLS, CELLS, ORIENTATIONS) / CELL**2
    blocks = cells.unfold(1, BLOCK, 1).unfold(2, BLOCK, 1).permute(0, 1, 2, 4, 5, 3).flatten(3)
    return _normalize(_normalize(blocks).clamp_max_(0.2)).flatten(1)


def _cell_histograms(frames: Tensor) -> Tensor:
    lengths, bins, first_bins = _tables(frames.device)
    pixels = frames.int()
    gradients = torch.full_like(pixels, DIFFERENCES**2 // 2)  # at the border, the difference across it is 0
    gradients[:, 1:-1].add_(pixels[:, 2:] - pixels[:, :-2], alpha=DIFFERENCES)
    gradients[:, :, 1:-1].add_(pixels[:, :, 2:] - pixels[:, :, :-2])
    weights, places = (table.index_select(0, gradients.flatten()).view(len(frames), -1) for table in (lengths, bins))
    return weights.new_zeros(len(frames), CELLS**2 * ORIENTATIONS).scatter_add_(1, places + first_bins, weights)


def _normalize(blocks: Tensor) -> Tensor:
    return blocks * (torch.linalg.vector_norm(blocks, dim=-1, keepdim=True).square() + 1e-10).rsqrt()

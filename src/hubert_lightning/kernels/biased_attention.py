"""Attention whose scores get a bias by distance. Utterances of like length are padded into a few batches."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.kernels import torch_internals
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.system.transfer import Tensors

SHORTEST, GROWTH = 64, 1.5  # a batch's utterances differ in length by less than this factor, or are all short


@dataclass
class _Layout(Tensors):
    rows: list[Tensor]
    """For each batch, (utterances, its longest) places in the pack. Padding repeats an utterance's last frame."""
    padding: list[Tensor]
    """Likewise, True past an utterance's end."""
    back: Tensor
    """(frames,) each frame's place among all the batches' rows."""


@torch_internals.never_compiled  # compiled, it would be specialised on each list of lengths
def attend_with_bias(
    q: Tensor, k: Tensor, v: Tensor, frames: Frames, biases: Tensor, gates: Tensor, dropout: float
) -> Tensor:
    """q, k, v and the result are (frames, heads, size).

    The score of query i for key j gains `gates[i] * biases[j - i + frames.longest - 1]`, each with a value per head.
    """
    layout, outputs = _layout(tuple(frames.lengths), q.device), []
    biases, gates = biases.T.to(q.dtype), gates.to(q.dtype)
    for rows, padding in zip(layout.rows, layout.padding, strict=True):
        length = rows.shape[1]
        near = biases[:, frames.longest - length : frames.longest + length - 1]
        by_distance = near.unfold(1, length, 1).flip(1)  # (heads, queries, keys)
        hidden = q.new_zeros(padding.shape).masked_fill_(padding, -math.inf)[:, None, None]
        bias = torch.addcmul(hidden, _batched(gates, rows)[..., None], by_distance)
        attended = functional.scaled_dot_product_attention(
            _batched(q, rows), _batched(k, rows), _batched(v, rows), bias, dropout
        )
        outputs.append(attended.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, layout.back)


def _batched(x: Tensor, rows: Tensor) -> Tensor:
    """(frames, heads, ...) to (utterances, heads, length, ...)."""
    return x.index_select(0, rows.flatten()).unflatten(0, rows.shape).transpose(1, 2)


@lru_cache(maxsize=8)  # every layer asks for the same
@torch.inference_mode(False)  # a cached tensor may be needed by training later
def _layout(utterances: tuple[int, ...], device: torch.device) -> _Layout:
    lengths = np.array(utterances)
    starts = lengths.cumsum() - lengths
    batch_of = np.ceil(np.log(np.maximum(lengths, SHORTEST) / SHORTEST) / math.log(GROWTH))
    rows, padding = [], []
    for batch in np.unique(batch_of):
        own = lengths[batch_of == batch, None]
        places = np.arange(own.max())
        rows.append(torch.from_numpy(starts[batch_of == batch, None] + np.minimum(places, own - 1)))
        padding.append(torch.from_numpy(places >= own))
    real = torch.cat([~each.flatten() for each in padding]).nonzero()[:, 0]
    back = torch.empty_like(real)
    back[torch.cat([each.flatten() for each in rows])[real]] = real
    return _Layout(rows, padding, back).to(device)

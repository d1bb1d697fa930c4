"""The operations that differ by device. Models call these, and never ask what they run on.

`reference.py` says in plain PyTorch what each one computes. `cuda.py` and `cpu/` compute the same faster.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hubert_lightning.kernels import cpu, cuda, reference, switch, torch_internals
from hubert_lightning.kernels.frames import Frames


def _on(x: Tensor) -> ModuleType:
    if switch.is_plain():
        return reference
    return cuda if switch.is_gpu(x.device) else cpu


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _on(x).linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class PReLU(nn.PReLU):
    def forward(self, input: Tensor) -> Tensor:
        """(frames, channels, height, width), best with channels last."""
        return _on(input).prelu(input, self.weight)


def attend(q: Tensor, k: Tensor, v: Tensor, queries: Frames, keys: Frames, dropout: float) -> Tensor:
    """Attention within each utterance. q and the result are (queries, heads, size), and k and v (keys, heads, size)."""
    return _on(q).attend(q, k, v, queries, keys, dropout)


def attend_causally(q: Tensor, k: Tensor, v: Tensor, rows: Frames, dropout: float) -> Tensor:
    """Each row attends to itself and its utterance's earlier rows. All are (rows, heads, size)."""
    return _on(q).attend_causally(q, k, v, rows, dropout)


def dropout(x: Tensor, probability: float, training: bool, onto: Tensor | None = None) -> Tensor:
    """The result is added to `onto`."""
    if training and probability > 0:
        return _on(x).dropout(x, probability, onto)
    return x if onto is None else onto + x


def dropout_by_pack(
    x: Tensor, probability: float, training: bool, shares: Sequence[tuple[int, torch.Generator | None]]
) -> Tensor:
    """Dropout ahead of the layers, given each pack's number of rows and its generator.

    On a CPU the masks come from the generators that go on to draw layer drop. So each pack draws its own, and its
    layer drop does not depend on which packs share its pass. A GPU's masks come from a generator of its own.
    """
    if switch.is_gpu(x.device) or len(shares) == 1 or not (training and probability > 0):
        return dropout(x, probability, training)
    parts = zip(x.split([rows for rows, _ in shares]), shares, strict=True)
    return torch.cat([_on(x).dropout(part, probability, None, generator) for part, (_, generator) in parts])


def convolve_three_taps(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(length, in) by (out, in, 3) at a stride of two, to ((length - 1) // 2, out)."""
    return _on(x).convolve_three_taps(x, weight, bias)


def convolve_utterances(x: Tensor, frames: Frames, weight: Tensor, tap_scale: Tensor, training: bool) -> Tensor:
    """(frames, width) to the same: each utterance, between zeros, by (width, channels per group, taps) x tap_scale."""
    return _on(x).convolve_utterances(x, frames, weight, tap_scale, training)


def norm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """LayerNorm and then GELU, on (rows, width)."""
    return _on(x).norm_gelu(x, weight, bias)


def residual_norm(x: Tensor, norm: nn.Module) -> Tensor:
    """A norm whose output is the residual stream."""
    return _on(x).residual_norm(x, norm)


def argmin(x: Tensor) -> Tensor:
    """(rows, columns) to the column of each row's least value."""
    return _on(x).argmin(x)


def move_towards(tensors: list[Any], ends: list[Any], share: float) -> None:
    """Each tensor goes this share of the way to its end, in place and in a few launches."""
    if tensors:
        torch_internals.lerp_all(tensors, ends, share)


def with_spare_rows(x: Tensor) -> Tensor:
    """Rows of zeros may be added, to bring the length to one of a few. They attend to nothing and are dropped."""
    return _on(x).with_spare_rows(x)


def rows_at(x: Tensor, wanted: Frames) -> Tensor:
    """The wanted rows of a layer's input, and any spare rows."""
    return x.index_select(0, with_spare_rows(wanted.index))

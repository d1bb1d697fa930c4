"""What each kernel computes, in plain PyTorch on any device. `__init__.py` gives the shapes."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.kernels import torch_internals
from hubert_lightning.kernels.frames import Frames


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


def prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return functional.prelu(x, slopes)


@torch_internals.never_compiled  # compiled, the loop would be specialised on each list of lengths
def attend(q: Tensor, k: Tensor, v: Tensor, queries: Frames, keys: Frames, dropout: float) -> Tensor:
    outputs = []
    for utterance in zip(q.split(queries.lengths), k.split(keys.lengths), v.split(keys.lengths), strict=True):
        q, k, v = (x.transpose(0, 1)[None] for x in utterance)  # (1, heads, frames, size)
        outputs.append(functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout)[0].transpose(0, 1))
    return torch.cat(outputs)


def attend_causally(q: Tensor, k: Tensor, v: Tensor, rows: Frames, dropout: float) -> Tensor:
    """Padding follows the real rows, so none of those sees it."""
    shape, places = (len(rows.lengths), rows.longest), rows.places().add(rows.owner, alpha=rows.longest)
    blank = q.new_zeros(shape[0] * shape[1], *q.shape[1:])
    q, k, v = (blank.index_copy(0, places, x).unflatten(0, shape).transpose(1, 2) for x in (q, k, v))
    attended = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
    return attended.transpose(1, 2).flatten(0, 1).index_select(0, places)


def dropout(x: Tensor, probability: float, onto: Tensor | None, generator: torch.Generator | None = None) -> Tensor:
    if generator is None:
        x = functional.dropout(x, probability)
    else:
        x = x * torch.empty_like(x).bernoulli_(1 - probability, generator=generator) / (1 - probability)
    return x if onto is None else onto + x


def convolve_three_taps(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.conv1d(x.T, weight, bias, stride=2).T.contiguous()


def convolve_utterances(x: Tensor, frames: Frames, weight: Tensor, tap_scale: Tensor, training: bool) -> Tensor:
    weight, groups, padding = weight * tap_scale, x.shape[1] // weight.shape[1], weight.shape[2] // 2
    outputs = []
    for utterance in x.split(frames.lengths):
        outputs.append(functional.conv1d(utterance.T, weight, padding=padding, groups=groups).T[: len(utterance)])
    return torch.cat(outputs)


def norm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.layer_norm(x, weight.shape, weight, bias))


def residual_norm(x: Tensor, norm: nn.Module) -> Tensor:
    return norm(x)


def argmin(x: Tensor) -> Tensor:
    return x.argmin(1)


def with_spare_rows(x: Tensor) -> Tensor:
    return x

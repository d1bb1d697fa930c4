"""Attention within each utterance of a pack."""

import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.models.dropout import drop
from hubert_lightning.models.pack import Frames


def attend(q: Tensor, k: Tensor, v: Tensor, queries: Frames, keys: Frames, dropout: float) -> Tensor:
    """q is (queries, heads, size), and k and v are (keys, heads, size). The result has the shape of q."""
    if q.device.type != "cpu" and q.dtype == torch.bfloat16 and q.shape[-1] % 8 == 0:
        # The public variable-length function wraps this operator but offers no dropout.
        return torch.ops.aten._flash_attention_forward(
            q, k, v, queries.bounds, keys.bounds, queries.longest, keys.longest, dropout, False, False
        )[0]
    return _attend_one_by_one(q, k, v, queries, keys, dropout)


@torch.compiler.disable  # compiled, the loop would be specialised on each list of lengths
def _attend_one_by_one(q: Tensor, k: Tensor, v: Tensor, queries: Frames, keys: Frames, dropout: float) -> Tensor:
    kernel = _attend_by_matmul if q.device.type == "cpu" else _attend_fused
    utterances = zip(q.split(queries.lengths), k.split(keys.lengths), v.split(keys.lengths), strict=True)
    return torch.cat([kernel(*(x.transpose(0, 1) for x in qkv), dropout).transpose(0, 1) for qkv in utterances])  # type: ignore[call-arg]


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], dropout_p=dropout)[0]


def _attend_by_matmul(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    """PyTorch's fused CPU kernel has no dropout, and is slower than this without it."""
    weights = torch.bmm(q.contiguous() * q.shape[-1] ** -0.5, k.contiguous().mT).softmax(-1)
    if dropout == 0:
        return torch.bmm(weights, v.contiguous())
    return torch.bmm(drop(weights, dropout), v.contiguous()) / (1 - dropout)

"""Attention within each utterance of a pack."""

import math
from typing import Any

import torch
from torch import Tensor

from hubert_lightning.kernels import torch_internals
from hubert_lightning.kernels.cpu.masks import Mask
from hubert_lightning.kernels.cpu.onednn import rounded_length, uses_onednn
from hubert_lightning.kernels.frames import Frames

MAX_SCORES = 1 << 22  # more at once would leave the cache, and malloc would map new pages each time


@torch_internals.never_compiled  # compiled, the loop would be specialised on each list of lengths
def attend(q: Tensor, k: Tensor, v: Tensor, queries: Frames, keys: Frames, dropout: float) -> Tensor:
    # Training keeps every head's scores anyway.
    heads = q.shape[1] if q.requires_grad or dropout else max(1, MAX_SCORES // rounded_length(keys.longest) ** 2)
    shares = zip(*(x.split(heads, 1) if heads < x.shape[1] else [x] for x in (q, k, v)), strict=True)
    parts = [_Attention.apply(*qkv, queries.lengths, keys.lengths, dropout) for qkv in shares]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _heads_first(x: Tensor) -> Tensor:
    """(frames, heads, size) to (heads, rounded frames, size), with zeros after the real frames."""
    padded = x.new_empty(x.shape[1], rounded_length(len(x)), x.shape[2])
    padded[:, : len(x)] = x.transpose(0, 1)
    padded[:, len(x) :] = 0
    return padded


def _split(x: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    return x[: sum(lengths)].split(lengths)


def _blank(like: Tensor, shape: torch.Size, lengths: list[int]) -> Tensor:
    """To be filled utterance by utterance. Only the spare rows are set."""
    blank = like.new_empty(shape)
    blank[sum(lengths) :] = 0
    return blank


def _store(target: Tensor, padded: Tensor) -> None:
    target.copy_(padded[:, : len(target)].transpose(0, 1))


def _product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    return a.new_empty(len(a), a.shape[1], b.shape[2]).baddbmm_(a, b, beta=0, alpha=scale)


def _softmax(scores: Tensor) -> Tensor:
    if scores.dtype == torch.bfloat16 and uses_onednn(scores.dtype):  # oneDNN's is faster by more than two copies
        return scores.to_mkldnn().softmax(2).to_dense()
    return torch.softmax(scores, 2, out=scores)


class _Attention(torch.autograd.Function):
    """PyTorch's fused CPU kernel has no dropout, and is slower than plain matrix products even without it."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, queries: list[int], keys: list[int], dropout: float
    ) -> Tensor:
        output, saved = _blank(q, q.shape, queries), []
        ctx.shapes, ctx.lengths, ctx.masks = (q.shape, k.shape), (queries, keys), []
        ctx.q_scale, ctx.kept_scale = q.shape[2] ** -0.5, 1 / (1 - dropout)
        for target, *qkv in zip(*map(_split, (output, q, k, v), (queries, queries, keys, keys)), strict=True):
            q, k, v = map(_heads_first, qkv)
            weights = _product(q, k.mT, ctx.q_scale)
            weights[..., len(qkv[1]) :] = -math.inf
            weights = _softmax(weights)
            mask = Mask.draw(weights.shape, dropout) if dropout else None
            _store(target, _product(mask.apply(weights)[0] if mask else weights, v, ctx.kept_scale))
            if any(ctx.needs_input_grad):
                saved += [q, k, v, weights]
                ctx.masks.append(mask)
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q_shape, k_shape), (queries, keys), saved = ctx.shapes, ctx.lengths, ctx.saved_tensors
        grads = _blank(grad, q_shape, queries), _blank(grad, k_shape, keys), _blank(grad, k_shape, keys)
        parts = zip(*map(_split, (grad, *grads), (queries, queries, keys, keys)), strict=True)
        for number, (output_grad, q_grad, k_grad, v_grad) in enumerate(parts):
            (q, k, v, weights), mask = saved[4 * number : 4 * number + 4], ctx.masks[number]
            output_grad = _heads_first(output_grad)
            kept, scores_grad = weights, _product(output_grad, v.mT, ctx.kept_scale * ctx.q_scale)
            if mask:
                kept, scores_grad = mask.apply(kept, scores_grad)
            _store(v_grad, _product(kept.mT, output_grad, ctx.kept_scale))
            torch_internals.softmax_gradient(scores_grad, weights, 2, weights.dtype, grad_input=scores_grad)
            _store(q_grad, torch.bmm(scores_grad, k))
            _store(k_grad, torch.bmm(scores_grad.mT, q))
        return *grads, None, None, None

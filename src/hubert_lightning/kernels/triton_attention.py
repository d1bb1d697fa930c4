"""Flash attention over packed utterances, whose dropout costs one multiply-add for each weight.

Weight (query, key) is kept if (odd[query] * column[key] + shift[query]) mod 2^32 reaches a threshold. The three
vectors are hashes of the row, the head and the seed, so the backward pass draws them again and no mask is stored.

A program takes one tile of rows of one head of one utterance. Scores are in base 2, which exp2 wants.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hubert_lightning.kernels.frames import Frames

LN_2 = tl.constexpr(math.log(2))
WORD = 1 << 32


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# The fastest on an H100 for heads of 64.
FORWARD_TILES, QUERY_GRAD_TILES, KEY_GRAD_TILES = Tiles(128, 64, 8, 3), Tiles(64, 32, 4, 4), Tiles(32, 64, 4, 4)


@triton.jit
def _hash(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def _query_draws(rows_and_heads: tl.tensor, first_seed: tl.tensor, second_seed: tl.tensor) -> tuple:
    odd = _hash(rows_and_heads ^ first_seed) | 1
    return odd, _hash(odd ^ second_seed.to(tl.uint32))


@triton.jit
def _span(bounds: tl.tensor) -> tuple:
    """The first row and the length of this program's utterance."""
    first = tl.load(bounds + tl.program_id(2))
    return first, tl.load(bounds + tl.program_id(2) + 1) - first


@triton.jit
def _forward(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, LOG_SUMS: tl.tensor,
    QUERY_BOUNDS: tl.tensor, KEY_BOUNDS: tl.tensor, SEED: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    scale: tl.tensor, threshold: tl.tensor, kept_share: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, DROPS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    first_query, num_queries = _span(QUERY_BOUNDS)
    first_key, num_keys = _span(KEY_BOUNDS)
    if tl.program_id(0) * QUERIES >= num_queries:
        return
    head = tl.program_id(1)
    channels = head * SIZE + tl.arange(0, SIZE)
    queries = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    rows, real = first_query + queries, queries < num_queries
    q = tl.load(Q + rows[:, None] * q_stride + channels, real[:, None], 0.0)
    if DROPS:
        odd, shift = _query_draws(rows * HEADS + head, tl.load(SEED), tl.load(SEED + 1))
        column_seed = tl.load(SEED + 2)

    top = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    out = tl.zeros([QUERIES, SIZE], tl.float32)
    for start in range(0, num_keys, KEYS):
        keys = start + tl.arange(0, KEYS)
        k = tl.load(K + (first_key + keys)[:, None] * k_stride + channels, keys[:, None] < num_keys, 0.0)
        scores = tl.dot(q, tl.trans(k))
        if start + KEYS > num_keys:  # only the last tile pays for a mask
            scores = tl.where(keys[None, :] < num_keys, scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        decay = tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        top = new_top
        if DROPS:
            draws = odd[:, None] * _hash((first_key + keys) ^ column_seed)[None, :] + shift[:, None]
            weights = tl.where(draws >= threshold.to(tl.uint32), weights, 0.0)
        v = tl.load(V + (first_key + keys)[:, None] * v_stride + channels, keys[:, None] < num_keys, 0.0)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None])
    out = out / (total * kept_share)[:, None]
    tl.store(OUT + rows[:, None] * (HEADS * SIZE) + channels, out.to(OUT.dtype.element_ty), real[:, None])
    tl.store(LOG_SUMS + rows * HEADS + head, top + tl.log2(total), real)


@triton.jit
def _query_grad(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, OUT: tl.tensor, LOG_SUMS: tl.tensor,
    GRAD: tl.tensor, MEAN_GRADS: tl.tensor, Q_GRAD: tl.tensor,
    QUERY_BOUNDS: tl.tensor, KEY_BOUNDS: tl.tensor, SEED: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    scale: tl.tensor, threshold: tl.tensor, kept_share: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, DROPS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """It also leaves each query's weighted mean of its weights' gradients, for `_key_grad`."""
    first_query, num_queries = _span(QUERY_BOUNDS)
    first_key, num_keys = _span(KEY_BOUNDS)
    if tl.program_id(0) * QUERIES >= num_queries:
        return
    head = tl.program_id(1)
    channels = head * SIZE + tl.arange(0, SIZE)
    queries = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)
    rows, real = first_query + queries, queries < num_queries
    places = rows[:, None] * (HEADS * SIZE) + channels
    q = tl.load(Q + rows[:, None] * q_stride + channels, real[:, None], 0.0)
    grad = tl.load(GRAD + places, real[:, None], 0.0)
    mean_grad = tl.sum(grad.to(tl.float32) * tl.load(OUT + places, real[:, None], 0.0).to(tl.float32), 1) * kept_share
    tl.store(MEAN_GRADS + rows * HEADS + head, mean_grad, real)
    log_sum = tl.load(LOG_SUMS + rows * HEADS + head, real, 0.0)
    if DROPS:
        odd, shift = _query_draws(rows * HEADS + head, tl.load(SEED), tl.load(SEED + 1))
        column_seed = tl.load(SEED + 2)

    q_grad = tl.zeros([QUERIES, SIZE], tl.float32)
    for start in range(0, num_keys, KEYS):
        keys = start + tl.arange(0, KEYS)
        k = tl.load(K + (first_key + keys)[:, None] * k_stride + channels, keys[:, None] < num_keys, 0.0)
        v = tl.load(V + (first_key + keys)[:, None] * v_stride + channels, keys[:, None] < num_keys, 0.0)
        # Keys past the end are zeros and add nothing, so long as their weights stay finite.
        weights = tl.exp2(tl.minimum(tl.dot(q, tl.trans(k)) * scale - log_sum[:, None], 1.0))
        weights_grad = tl.dot(grad, tl.trans(v))
        if DROPS:
            draws = odd[:, None] * _hash((first_key + keys) ^ column_seed)[None, :] + shift[:, None]
            weights_grad = tl.where(draws >= threshold.to(tl.uint32), weights_grad, 0.0)
        q_grad = tl.dot((weights * (weights_grad - mean_grad[:, None])).to(k.dtype), k, q_grad)
    tl.store(Q_GRAD + places, (q_grad * (scale * LN_2 / kept_share)).to(Q_GRAD.dtype.element_ty), real[:, None])


@triton.jit
def _key_grad(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, LOG_SUMS: tl.tensor,
    GRAD: tl.tensor, MEAN_GRADS: tl.tensor, K_GRAD: tl.tensor, V_GRAD: tl.tensor,
    QUERY_BOUNDS: tl.tensor, KEY_BOUNDS: tl.tensor, SEED: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, v_stride: tl.tensor,
    scale: tl.tensor, threshold: tl.tensor, kept_share: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, DROPS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Here the weights are transposed: (keys, queries)."""
    first_query, num_queries = _span(QUERY_BOUNDS)
    first_key, num_keys = _span(KEY_BOUNDS)
    if tl.program_id(0) * KEYS >= num_keys:
        return
    head = tl.program_id(1)
    channels = head * SIZE + tl.arange(0, SIZE)
    keys = tl.program_id(0) * KEYS + tl.arange(0, KEYS)
    key_rows, real_keys = first_key + keys, keys[:, None] < num_keys
    k = tl.load(K + key_rows[:, None] * k_stride + channels, real_keys, 0.0)
    v = tl.load(V + key_rows[:, None] * v_stride + channels, real_keys, 0.0)
    if DROPS:
        column = _hash(key_rows ^ tl.load(SEED + 2))
        first_seed, second_seed = tl.load(SEED), tl.load(SEED + 1)

    k_grad = tl.zeros([KEYS, SIZE], tl.float32)
    v_grad = tl.zeros([KEYS, SIZE], tl.float32)
    for start in range(0, num_queries, QUERIES):
        queries = start + tl.arange(0, QUERIES)
        rows, real = first_query + queries, queries < num_queries
        q = tl.load(Q + rows[:, None] * q_stride + channels, real[:, None], 0.0)
        grad = tl.load(GRAD + rows[:, None] * (HEADS * SIZE) + channels, real[:, None], 0.0)
        log_sum = tl.load(LOG_SUMS + rows * HEADS + head, real, 0.0)
        mean_grad = tl.load(MEAN_GRADS + rows * HEADS + head, real, 0.0)
        weights = tl.exp2(tl.dot(k, tl.trans(q)) * scale - log_sum[None, :])
        weights_grad = tl.dot(v, tl.trans(grad))
        kept_weights = weights
        if DROPS:
            odd, shift = _query_draws(rows * HEADS + head, first_seed, second_seed)
            kept = odd[None, :] * column[:, None] + shift[None, :] >= threshold.to(tl.uint32)
            weights_grad = tl.where(kept, weights_grad, 0.0)
            kept_weights = tl.where(kept, weights, 0.0)
        v_grad = tl.dot(kept_weights.to(grad.dtype), grad, v_grad)
        k_grad = tl.dot((weights * (weights_grad - mean_grad[None, :])).to(q.dtype), q, k_grad)
    places = key_rows[:, None] * (HEADS * SIZE) + channels
    tl.store(K_GRAD + places, (k_grad * (scale * LN_2 / kept_share)).to(K_GRAD.dtype.element_ty), real_keys)
    tl.store(V_GRAD + places, (v_grad / kept_share).to(V_GRAD.dtype.element_ty), real_keys)


def _launch(kernel: Any, tiles: Tiles, row_tiles: int, tensors: list[Tensor], dropout: float) -> None:
    """`tensors` are the kernel's own, in order: q, k and v first, and the two bounds and the seed last."""
    (q, k, v), utterances = tensors[:3], len(tensors[-2]) - 1
    _, heads, size = q.shape
    if any(x.stride()[1:] != (size, 1) and x.shape[1] > 1 for x in (q, k, v)) or q.stride(2) != 1:
        raise ValueError("Attention needs each row's heads to lie side by side in memory.")
    scalars = q.stride(0), k.stride(0), v.stride(0), size**-0.5 / math.log(2), int(dropout * WORD), 1 - dropout
    constants = heads, size, dropout > 0, tiles.queries, tiles.keys
    with torch.accelerator.device_index(q.device.index):  # Triton launches on the thread's current device
        launch = kernel[max(1, row_tiles), heads, utterances]
        launch(*tensors, *scalars, *constants, num_warps=tiles.warps, num_stages=tiles.stages)


@torch.library.custom_op("hubert::attend", mutates_args=())
def _attend(
    q: Tensor, k: Tensor, v: Tensor, query_bounds: Tensor, key_bounds: Tensor, seed: Tensor,
    most_queries: int, most_keys: int, dropout: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the logarithm of each query's softmax denominator."""
    out, log_sums = _blank_outputs(q)
    tensors = [q, k, v, out, log_sums, query_bounds, key_bounds, seed]
    _launch(_forward, FORWARD_TILES, triton.cdiv(most_queries, FORWARD_TILES.queries), tensors, dropout)
    return out, log_sums


@torch.library.custom_op("hubert::attend_backward", mutates_args=())
def _attend_backward(
    q: Tensor, k: Tensor, v: Tensor, query_bounds: Tensor, key_bounds: Tensor, seed: Tensor,
    out: Tensor, log_sums: Tensor, grad: Tensor, most_queries: int, most_keys: int, dropout: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    q_grad, k_grad, v_grad = _blank_gradients(q, k, v)
    shared, last = [log_sums, grad.contiguous(), torch.empty_like(log_sums)], [query_bounds, key_bounds, seed]
    query_tiles = triton.cdiv(most_queries, QUERY_GRAD_TILES.queries)
    _launch(_query_grad, QUERY_GRAD_TILES, query_tiles, [q, k, v, out, *shared, q_grad, *last], dropout)
    key_tiles = triton.cdiv(most_keys, KEY_GRAD_TILES.keys)
    _launch(_key_grad, KEY_GRAD_TILES, key_tiles, [q, k, v, *shared, k_grad, v_grad, *last], dropout)
    return q_grad, k_grad, v_grad


@_attend.register_fake
def _blank_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)


@_attend_backward.register_fake
def _blank_gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.scalars = inputs[6:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_attend_backward(*ctx.saved_tensors, grad, *ctx.scalars), *[None] * 6


_attend.register_autograd(_backward, setup_context=_save)


def attend(
    q: Tensor, k: Tensor, v: Tensor, queries: Frames, keys: Frames, dropout: float, seed: Tensor | None = None
) -> Tensor:
    """Rows outside every utterance are left unwritten. `seed` is three int32 values, by default drawn on the device."""
    if seed is None:
        seed = q.new_empty(3, dtype=torch.int32)
        if dropout:
            seed = torch.randint(2**31 - 1, (3,), dtype=torch.int32, device=q.device)
    return _attend(q, k, v, queries.bounds, keys.bounds, seed, queries.longest, keys.longest, dropout)[0]


def attend_plainly(
    q: Tensor, k: Tensor, v: Tensor, queries: Frames, keys: Frames, dropout: float, seed: Tensor
) -> Tensor:
    """The same with the same mask, as one dense softmax, for checking the kernels on small inputs."""

    def hashed(x: Tensor) -> Tensor:
        x = (x ^ (x >> 16)) * 0x7FEB352D % WORD
        x = (x ^ (x >> 15)) * 0x846CA68B % WORD
        return x ^ (x >> 16)

    rows_and_heads = torch.arange(len(q) * q.shape[1], device=q.device).view(len(q), -1).T[..., None]
    odd = hashed(rows_and_heads ^ seed[0]) | 1
    draws = (odd * hashed(torch.arange(len(k), device=q.device) ^ seed[2]) + hashed(odd ^ seed[1])) % WORD
    scores = torch.einsum("qhc,khc->hqk", q, k) * q.shape[2] ** -0.5
    weights = scores.masked_fill(queries.owner[:, None] != keys.owner, -math.inf).softmax(2)
    return torch.einsum("hqk,khc->qhc", weights * (draws >= int(dropout * WORD)) / (1 - dropout), v)

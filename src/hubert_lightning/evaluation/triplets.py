"""ABX error rates: how often a token X lies nearer to a B of another phone than to an A of its own.

A group is the tokens of one context, speaker and phone, and a block is the groups of one context and speaker. A and B
come from two groups of a block. X comes from A's group, or from the same context and phone by another speaker. A cell
is the triplets of three such groups. Each X is measured against a whole block at once, and no triplet is ever listed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.evaluation.dtw import Grids
from hubert_lightning.kernels import switch
from hubert_lightning.kernels.frames import places_in_runs
from hubert_lightning.system.progress import Progress
from hubert_lightning.system.transfer import send

CPU_CHUNK_VALUES = 1 << 26  # distances of frames that are held at once
GPU_CHUNK_VALUES = 1 << 28
PAIR_VALUES = 40  # the room that the indices of one pair of tokens take, in distances


class Tokens(NamedTuple):
    """(tokens,) whole numbers each."""

    context: np.ndarray
    speaker: np.ndarray
    phone: np.ndarray
    start: np.ndarray
    """The first frame among the features."""
    length: np.ndarray

    def at(self, chosen: np.ndarray) -> "Tokens":
        return Tokens(*(column[chosen] for column in self))

    def sample(self, most: int, rng: np.random.Generator) -> "Tokens":
        """At most so many of each group."""
        order, runs = _shuffled_runs(rng, self.context, self.speaker, self.phone)
        return self.at(np.sort(order[places_in_runs(runs.size)[1] < most]))


class Runs(NamedTuple):
    """Stretches of equal rows in a sorted table."""

    first: np.ndarray
    size: np.ndarray
    number: np.ndarray
    """(rows,) the run that each row is in."""

    @classmethod
    def of(cls, *columns: np.ndarray) -> "Runs":
        begins = np.append(True, np.diff(columns).any(0))
        number = begins.cumsum() - 1
        return cls(np.flatnonzero(begins), np.bincount(number), number)


def spread(starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every number in some ranges, end to end: the range that it is from, and the number."""
    owner, place = places_in_runs(sizes)
    return owner, starts[owner] + place


def _shuffled_runs(rng: np.random.Generator, *columns: np.ndarray) -> tuple[np.ndarray, Runs]:
    """The order that sorts a table and leaves equal rows in random order, and the runs that it makes."""
    order = np.lexsort((rng.random(len(columns[0])), *columns[::-1]))
    return order, Runs.of(*(column[order] for column in columns))


@dataclass(frozen=True)
class _Chunk:
    """The work for some Xs, on the device. It is the same for any features."""

    products: list[tuple[Tensor, Tensor]]
    """For each block, the frames of its Xs and its own frames."""
    grids: Grids
    a_pairs: Tensor
    """(2, pairs of an X and an A): the pair's number, and its X's."""
    b_pairs: Tensor
    """(4, pairs of an X and a B): the same, the cell, and the number of A pairs up to the last of that X."""

    def errors(self, features: Tensor) -> Tensor:
        """For each B pair, the As that lie further from X than B does. One that lies equally far counts half."""
        bits = self.grids.warp(self._frame_distances(features)).view(torch.int32)  # ordered as the distances are
        (a_pair, a_x), (b_pair, b_x, _, a_end) = self.a_pairs, self.b_pairs
        a_keys, b_keys = ((a_x << 32) + bits[a_pair]).sort().values, (b_x << 32) + bits[b_pair]
        nearer, not_further = torch.searchsorted(a_keys, b_keys), torch.searchsorted(a_keys, b_keys, right=True)
        return a_end - (nearer + not_further).double() / 2

    def _frame_distances(self, features: Tensor) -> Tensor:
        """The (frames of the Xs, frames of the block) distances of each block, flattened and end to end."""
        sizes = [len(x) * len(block) for x, block in self.products]
        values = features.new_empty(sum(sizes), dtype=torch.float32)
        are_units = features.ndim == 1
        for (x, block), out in zip(self.products, values.split(sizes), strict=True):
            ours, theirs, out = features.index_select(0, x), features.index_select(0, block), out.view(len(x), -1)
            if are_units:
                torch.ne(ours[:, None], theirs, out=out)
            else:
                torch.mm(ours, theirs.T, out=out)
        return values if are_units else values.clamp_(-1, 1).acos_().div_(math.pi)


class Triplets:
    """All the cells that some tokens make, within and across speakers."""

    def __init__(self, tokens: Tokens, other_speakers: int | None, rng: np.random.Generator) -> None:
        """X is taken from at most so many `other_speakers` for each group of As."""
        self._tokens = tokens = tokens.at(np.lexsort((tokens.phone, tokens.speaker, tokens.context)))
        self._groups = groups = Runs.of(tokens.context, tokens.speaker, tokens.phone)
        self._blocks = Runs.of(tokens.context, tokens.speaker)
        heads = tokens.at(groups.first)
        blocks_of_groups = Runs.of(heads.context, heads.speaker)

        # The groups of one context and phone stand in a ring in random order. Each is paired with itself and the next.
        order, rings = _shuffled_runs(rng, heads.context, heads.phone)
        position = np.argsort(order)
        ring_first, ring_size = rings.first[rings.number[position]], rings.size[rings.number[position]]
        partners = ring_size if other_speakers is None else ring_size.clip(max=1 + other_speakers)
        has_b = blocks_of_groups.size[blocks_of_groups.number] > 1
        a, turn = spread(position - ring_first, np.where(has_b, partners, 0))
        x = order[ring_first[a] + turn % ring_size[a]]
        usable = (x != a) | (groups.size[a] > 1)  # X is never A itself
        a, x = a[usable], x[usable]

        # Each pair of groups has a cell for every group of A's block. The one where B's group is A's stays empty.
        block = blocks_of_groups.number[a]
        first_b, num_b = blocks_of_groups.first[block], blocks_of_groups.size[block]
        pairing, b = spread(first_b, num_b)
        self._weights = _cell_weights(heads, groups.size, a[pairing], b, x[pairing])

        pairing, self._x = spread(groups.first[x], groups.size[x])
        self._a_group, self._block = a[pairing], block[pairing]
        self._cell_offset = (num_b.cumsum() - num_b - first_b)[pairing]  # B's group is added to it

    @property
    def is_empty(self) -> bool:
        return len(self._x) == 0

    def error_rates(self, features: Tensor) -> list[tuple[float | None, float | None]]:
        """Each layer's error within speakers and across them, or None where there is no such triplet.

        `features` is (layers, frames, width) float32 vectors of length 1, or (layers, frames) unit ids.
        """
        errors = features.new_zeros((len(features), self._weights.shape[1]), dtype=torch.float64)
        parts = list(self._parts(GPU_CHUNK_VALUES if switch.is_gpu(features.device) else CPU_CHUNK_VALUES))
        with Progress("triplets", len(parts) * len(features), "chunks") as progress:
            for part in parts:
                chunk = self._chunk(part, features.device)
                for layer, totals in zip(features, errors, strict=True):
                    totals.index_add_(0, chunk.b_pairs[2], chunk.errors(layer))
                    progress.advance()
        has_within, has_across = map(np.any, self._weights)
        rates = (errors.cpu().numpy() @ self._weights.T).tolist()
        return [(within if has_within else None, across if has_across else None) for within, across in rates]

    def _parts(self, most_values: int) -> Iterator[np.ndarray]:
        """Successive Xs whose distances fit in memory together."""
        lengths = self._tokens.length
        block_frames = np.add.reduceat(lengths, self._blocks.first)
        values = lengths[self._x] * block_frames[self._block] + PAIR_VALUES * self._blocks.size[self._block]
        yield from np.split(np.arange(len(values)), Runs.of(values.cumsum() // most_values).first[1:])

    def _chunk(self, part: np.ndarray, device: torch.device) -> _Chunk:
        tokens, blocks, x, block = self._tokens, self._blocks, self._x[part], self._block[part]

        def on_device(values: np.ndarray) -> Tensor:
            return send(torch.from_numpy(values), device)

        def frames_of(chosen: np.ndarray, firsts: np.ndarray) -> tuple[Tensor, ...]:
            sizes = np.add.reduceat(tokens.length[chosen], firsts)
            return on_device(spread(tokens.start[chosen], tokens.length[chosen])[1]).split(sizes.tolist())

        by_block = Runs.of(block)
        sizes = blocks.size[block[by_block.first]]
        _, members = spread(blocks.first[block[by_block.first]], sizes)
        products = list(zip(frames_of(x, by_block.first), frames_of(members, sizes.cumsum() - sizes), strict=True))

        # A pair is an X with a token of its block. X's rows of distances run along all the frames of that block.
        frames_before = np.append(0, tokens.length.cumsum())
        first, size = blocks.first[block], blocks.size[block]
        strides = frames_before[first + size] - frames_before[first]
        areas = tokens.length[x] * strides
        row, other = spread(first, size)
        is_distinct = other != x[row]
        row, other = row[is_distinct], other[is_distinct]
        origins = (areas.cumsum() - areas - frames_before[first])[row] + frames_before[other]
        grids = Grids.of(origins, strides[row], tokens.length[x][row], tokens.length[other], device)

        group = self._groups.number[other]
        is_a = group == self._a_group[part][row]
        a, b = np.flatnonzero(is_a), np.flatnonzero(~is_a)
        a_ends, cells = np.bincount(row[a]).cumsum(), self._cell_offset[part][row[b]] + group[b]
        a_pairs, b_pairs = np.stack([a, row[a]]), np.stack([b, row[b], cells, a_ends[row[b]]])
        return _Chunk(products, grids, on_device(a_pairs), on_device(b_pairs))


def _cell_weights(heads: Tokens, sizes: np.ndarray, a: np.ndarray, b: np.ndarray, x: np.ndarray) -> np.ndarray:
    """(2, cells) what one error adds to the rate within speakers, and across them, given each cell's three groups.

    The rate is a mean over pairs of phones, of means over A's speakers, of means over cells, of means over triplets.
    """
    weights = np.zeros((2, len(a)))
    for weight, is_its_kind in zip(weights, (x == a, x != a), strict=True):
        cells = np.flatnonzero(is_its_kind & (b != a))
        if len(cells) == 0:
            continue
        cells = cells[np.lexsort((heads.speaker[a[cells]], heads.phone[b[cells]], heads.phone[a[cells]]))]
        own, other, asked = a[cells], b[cells], x[cells]
        by_phones = Runs.of(heads.phone[own], heads.phone[other])
        by_speaker = Runs.of(by_phones.number, heads.speaker[own])
        speakers = np.bincount(by_phones.number[by_speaker.first])
        triplets = sizes[own] * sizes[other] * np.where(asked == own, sizes[asked] - 1, sizes[asked])
        weight[cells] = 1 / triplets / by_speaker.size[by_speaker.number] / speakers[by_phones.number] / len(speakers)
    return weights

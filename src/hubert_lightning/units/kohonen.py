"""A Kohonen net: centroids on a 2-D lattice, where neighbours come to stand for similar frames."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.system.transfer import send
from hubert_lightning.units.codebook import ROWS_AT_ONCE, nearest
from hubert_lightning.units.quantizer import Quantizer

LAST_RADIUS, MAX_SIDE = 0.4, 1024
MIN_STEPS, MAX_BATCH = 40, 1024
FIRST_SPREAD = 0.01  # of the weights, as a share of the frames' spread
SHRINKING_SHARE = 0.7  # of the steps, after which the neighbourhood stays as it is
REMEMBERED_SHARE = 0.1  # of the steps so far, over which a neuron averages


def parse_lattice(text: str) -> tuple[int, int]:
    """`10x20` is 10 rows of 20 neurons."""
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*[xX\u00d7]\s*([1-9]\d*)\s*", text)):
        raise UserError(f"A lattice is its rows and columns, as in 10x10, not {text}.")
    if max(map(int, match.groups())) > MAX_SIDE:
        raise UserError(f"A lattice has at most {MAX_SIDE} rows or columns. Choose a smaller one than {text}.")
    return int(match[1]), int(match[2])


@dataclass(frozen=True)
class Kohonen(Quantizer):
    """Neuron n lies in row n // columns and column n % columns."""

    rows: int
    columns: int
    iterations: int = 25
    radius: float = LAST_RADIUS
    """The last standard deviation of the Gaussian neighbourhood, in lattice steps."""
    seed: int = 0

    @property
    def clusters(self) -> int:
        return self.rows * self.columns

    @property
    def lattice(self) -> str:
        return f"{self.rows}x{self.columns}"

    def fit(self, frames: Tensor, device: torch.device) -> Tensor:
        """The neurons' weights.

        Each batch moves a neuron towards its frames, weighted by how near on the lattice their winners are. The step
        is that weight's share of all that the neuron has had lately, so no learning rate has to suit the data.
        """
        rng, total = np.random.default_rng(self.seed), self.iterations * len(frames)
        size = max(1, min(MAX_BATCH, total // MIN_STEPS))
        steps, neurons = total // size, self.clusters
        some = frames[rng.integers(len(frames), size=MAX_BATCH)].cpu()
        noise = torch.from_numpy(rng.standard_normal((neurons, frames.shape[1]), dtype=np.float32))
        weights = (some.mean(0) + FIRST_SPREAD * some.std(0) * noise).to(device)
        mass, ones = torch.zeros(neurons, 1, device=device), torch.ones(size, 1, device=device)
        places = torch.arange(max(self.rows, self.columns), device=device)
        gaps, first_radius = (places[:, None] - places).square().float(), max(self.radius, len(places) / 3)

        for step, chosen in zip(range(steps), _shuffled(len(frames), size, rng), strict=False):
            batch = frames.index_select(0, send(chosen, frames.device)).to(device)
            winners = nearest(batch, weights)
            radius = first_radius * (self.radius / first_radius) ** min(1, step / (SHRINKING_SHARE * steps))
            # The tails stop at a billionth: subnormal numbers would slow the products.
            nearness = torch.threshold_((gaps * (-0.5 / radius**2)).clamp_min_(-30).exp_(), 1e-9, 0)
            pull = self._spread(torch.zeros_like(weights).index_add_(0, winners, batch), nearness)
            weight = self._spread(torch.zeros_like(mass).index_add_(0, winners, ones), nearness)
            mass = weight.add(mass, alpha=math.exp(-1 / (REMEMBERED_SHARE * (step + 1)))).clamp_min_(1e-12)
            weights.addcdiv_(pull.addcmul_(weight, weights, value=-1), mass)
        return weights.cpu()

    def scores(self, held_out: Tensor, centroids: Tensor) -> dict[str, float]:
        return {"topographic_error": self.topographic_error(held_out, centroids)}

    def _spread(self, totals: Tensor, nearness: Tensor) -> Tensor:
        """Blur (neurons, width) over the lattice, down and then across."""
        down = nearness[: self.rows, : self.rows] @ totals.view(self.rows, -1)
        return (nearness[: self.columns, : self.columns] @ down.view(self.rows, self.columns, -1)).flatten(0, 1)

    def topographic_error(self, frames: Tensor, weights: Tensor) -> float:
        """The share of frames whose two nearest neurons do not touch on the lattice, even at a corner."""
        origin = weights.mean(0)
        distances = (torch.cdist(chunk - origin, weights - origin) for chunk in frames.split(ROWS_AT_ONCE))
        pairs = torch.cat([each.topk(2, largest=False).indices for each in distances])
        places = torch.stack([pairs // self.columns, pairs % self.columns], 2)
        return float((places.diff(dim=1).abs().amax((1, 2)) > 1).float().mean())


def _shuffled(count: int, size: int, rng: np.random.Generator) -> Iterator[Tensor]:
    """Endless batches of row numbers, from one random order after another."""
    order = np.empty(0, dtype=int)
    while True:
        while len(order) < size:
            order = np.concatenate([order, rng.permutation(count)])
        yield torch.from_numpy(order[:size])
        order = order[size:]

"""Which utterances each pack holds: a pure function of the seed, the pack's number and the index."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.frames import VIDEO_RATE

MIXTURE_CYCLE = 10_000  # packs in which each stream gets its share


class Stream:
    """Endless passes over some utterances of one corpus.

    The utterances lie on a ring in stored order. A pass cuts the ring into equal arcs from a random point and visits
    them in random order, and an utterance belongs to the arc that holds its middle. So every pass has the same number
    of packs, any pack can be found without the ones before it, and reading one is sequential.
    """

    def __init__(self, numbers: np.ndarray, frames: np.ndarray, pack_frames: int, seed: Sequence[int]) -> None:
        """No entry of `frames` may exceed `pack_frames`, or an arc could be empty."""
        self.numbers, self.seed = numbers, list(seed)
        self.middles = frames.cumsum() - (frames + 1) // 2
        self.num_frames = int(frames.sum())
        self.packs_per_pass = max(1, self.num_frames // pack_frames)
        self.longest = int(frames.max())
        # Half of an utterance may stand out at each end of an arc.
        self.largest_pack = min(self.num_frames, self.num_frames // self.packs_per_pass + 1 + self.longest)
        self._pass: tuple[int, int, np.ndarray] = (-1, 0, np.empty(0))  # number, origin, order of arcs

    def pack(self, position: int) -> np.ndarray:
        number, place = divmod(position, self.packs_per_pass)
        if self._pass[0] != number:
            rng = np.random.default_rng([*self.seed, number])
            self._pass = (number, int(rng.integers(self.num_frames)), rng.permutation(self.packs_per_pass))
        _, origin, arcs = self._pass
        arc = int(arcs[place])
        first, after = (
            self._count_before(origin + edge * self.num_frames // self.packs_per_pass) for edge in (arc, arc + 1)
        )
        return self.numbers[np.arange(first, after) % len(self.numbers)]

    def _count_before(self, frame: int) -> int:
        laps, frame = divmod(frame, self.num_frames)
        return laps * len(self.numbers) + int(np.searchsorted(self.middles, frame))


class Mixture:
    """Deals pack numbers out to several streams, evenly interleaved, in proportion to their weights."""

    def __init__(self, weights: Sequence[float]) -> None:
        shares = np.array(weights) / sum(weights)
        self.counts = np.maximum(1, np.round(shares * MIXTURE_CYCLE)).astype(int)
        streams = np.repeat(np.arange(len(weights)), self.counts)
        places = np.concatenate([np.arange(count) for count in self.counts])
        order = np.argsort((places + 0.5) / self.counts[streams], kind="stable")
        self.streams, self.places = streams[order], places[order]

    def locate(self, pack: int) -> tuple[int, int]:
        """The stream that fills a pack, and how many packs that stream has filled before."""
        cycle, slot = divmod(pack, len(self.streams))
        stream = int(self.streams[slot])
        return stream, cycle * int(self.counts[stream]) + int(self.places[slot])


@dataclass(frozen=True)
class Schedule:
    mixture: Mixture
    streams: list[Stream]
    corpora: list[int]
    """The corpus that each stream reads."""

    def pack(self, number: int) -> tuple[int, np.ndarray]:
        """A pack's corpus, and the numbers of its utterances there."""
        stream, position = self.mixture.locate(number)
        return self.corpora[stream], self.streams[stream].pack(position)


def require_crop(crop_seconds: float) -> None:
    if crop_seconds * VIDEO_RATE < 1:
        raise UserError("data.crop_seconds must be at least 0.04.")


def turns(frames: np.ndarray, crop: int) -> np.ndarray:
    """How often each utterance comes in a pass, so that every second is as likely as any other.

    One that is cropped comes once for each crop's worth of its length. The fractions carry over to the next such.
    """
    crops_so_far = (np.maximum(frames, crop).cumsum() + crop // 2) // crop
    return np.diff(crops_so_far, prepend=0)


def fit_to_budget(frames: np.ndarray, budget: int) -> np.ndarray:
    """Shorten the longest utterances, as little as brings the total within the budget."""
    ordered = np.sort(frames)
    caps = (budget - (ordered.cumsum() - ordered)) // np.arange(len(frames), 0, -1)
    return np.minimum(frames, max(1, caps.max()))


def packs_in_order(frames: np.ndarray, budget: int) -> list[range]:
    """Every utterance once, in stored order, with as many to a pack as fit."""
    ends, packs, first = frames.cumsum(), [], 0
    while first < len(frames):
        after = max(first + 1, int(np.searchsorted(ends, ends[first] - frames[first] + budget, side="right")))
        packs.append(range(first, after))
        first = after
    return packs

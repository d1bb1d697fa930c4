"""The DataModule for the autoencoder: gammatone frames, shuffled within pools of utterances."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.packed import PackedData
from hubert_lightning.data.sizes import MAX_PASS_SECONDS, PassSizes
from hubert_lightning.errors import UserError
from hubert_lightning.frames import FRAME_RATE, SHORT_RATE, count_frames
from hubert_lightning.kernels.frames import Room
from hubert_lightning.models.autoencoder import input_frames
from hubert_lightning.models.frontends.gammatone import CHANNELS
from hubert_lightning.models.splicing import splice
from hubert_lightning.system.transfer import Tensors

LANES_PER_PACK = 12  # so that 1, 2, 3, 4 or 6 loader workers never compute the same pool


@dataclass
class FrameBatch(Tensors):
    frames: Tensor
    """(frames, channels) whole utterances, end to end."""
    places: Tensor
    """(examples, 3) the frame of each example, and the first and last frames of its utterance."""
    seeds: list[int]
    is_filler: bool = False

    def spliced(self, reach: int) -> Tensor:
        """(examples, (2 x reach + 1) x channels)."""
        centre, first, last = self.places.split(1, 1)
        rows = (centre + torch.arange(-reach, reach + 1, device=centre.device)).clamp(first, last)
        return splice(self.frames, rows)


class _PoolSizes(PassSizes):
    def usual_room(self, packs: int) -> Room | None:
        return None

    def most_at_once(self, split: str) -> int:
        return max(1, int(MAX_PASS_SECONDS / (self.data.pack_seconds if split == "train" else self.data.pool_seconds)))

    def trial_batches(self, split: str, packs: int) -> Iterator[FrameBatch]:
        frames = self.largest_room(split, 1).frames * SHORT_RATE // FRAME_RATE
        places = torch.zeros(self.data.examples if split == "train" else frames // 2, 3, dtype=torch.long)
        yield self.data.join([FrameBatch(torch.zeros(frames, CHANNELS), places, seeds=[0])] * packs)


class FrameData(PackedData):
    """Single frames with their context, for the autoencoder."""

    sizes_class = _PoolSizes

    def __init__(
        self,
        batch_seconds: float = 5.12,
        pack_seconds: float = 5.12,
        pool_seconds: float = 163.84,
        epoch_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Frames drawn from prepared corpora. They need no labels.

        Args:
            batch_seconds: Frames per update over all devices, at 10 ms each. A multiple of pack_seconds.
            pack_seconds: The frames in a pack. Divide it by the number of devices.
            pool_seconds: Audio that is read at once, and whose frames are shuffled together.
            epoch_steps: Updates in an epoch. By default, as many as make one pass over the training audio.
        """
        super().__init__(batch_seconds=batch_seconds, pack_seconds=pack_seconds, **kwargs)
        if not pack_seconds <= pool_seconds < float("inf") or (epoch_steps is not None and epoch_steps < 1):
            raise UserError("data.pool_seconds must be at least data.pack_seconds, and data.epoch_steps at least 1.")
        self.pool_seconds, self._epoch_steps = pool_seconds, epoch_steps
        self.examples = round(pack_seconds * SHORT_RATE)

    @property
    def pack_frames(self) -> int:
        """What the schedule deals out is a pool."""
        return round(self.pool_seconds * FRAME_RATE)

    @property
    def workers_for_gpu(self) -> int:
        most = super().workers_for_gpu
        return max(count for count in range(1, most + 1) if LANES_PER_PACK % count == 0)

    @property
    def epoch_steps(self) -> int:
        frames = sum(int(count_frames(corpus.num_samples, SHORT_RATE).sum()) for corpus in self._required("train"))
        return self._epoch_steps or max(1, round(frames / (self.examples * self.packs_per_update)))

    @property
    def settings(self) -> dict[str, Any]:
        """The validation audio steers training, so it may not change either."""
        return super().settings | {"valid": [corpus.fingerprint for corpus in self.corpora["valid"]]}

    def trainable(self, corpus: Corpus) -> np.ndarray:
        return np.arange(len(corpus))

    def read(self, split: str, corpus: int, numbers: np.ndarray, rng: np.random.Generator) -> Any:
        """A pool: for training every frame of the utterances in random order, and otherwise every second one."""
        clips = self.augment(self.clips(self.corpora[split][corpus], numbers)[0], split, corpus, numbers, rng)
        values, frames = input_frames([clip.audio for clip in clips])
        lengths = np.array(frames.lengths)
        ends = lengths.cumsum()
        places = np.stack([np.arange(ends[-1]), (ends - lengths).repeat(lengths), (ends - 1).repeat(lengths)], 1)
        places = rng.permutation(places) if split == "train" else places[::2].copy()
        return FrameBatch(values, torch.from_numpy(places), seeds=[int(rng.integers(1 << 62))])

    def join(self, packs: Sequence[FrameBatch]) -> FrameBatch:
        if len(packs) == 1:
            return packs[0]
        firsts = np.cumsum([0, *(len(pack.frames) for pack in packs[:-1])]).tolist()
        places = torch.cat([pack.places + first for pack, first in zip(packs, firsts, strict=True)])
        return FrameBatch(torch.cat([pack.frames for pack in packs]), places, [pack.seeds[0] for pack in packs])

    def training_reader(self) -> Callable[[int], Any]:
        packs_per_pool = round(self.pool_seconds / self.pack_seconds)
        return _Lanes(super().training_reader(), LANES_PER_PACK * self.packs_per_update, packs_per_pool, self.examples)


class _Lanes:
    """Packs come from several open pools in turn, so that successive updates hear other speakers and corpora.

    A pack is still a function of its number alone: the pools are kept only to spare computing them again.
    """

    def __init__(self, read_pool: Callable[[int], Any], lanes: int, packs_per_pool: int, examples: int) -> None:
        self.read_pool, self.lanes, self.packs_per_pool, self.examples = read_pool, lanes, packs_per_pool, examples
        self._open: dict[int, tuple[int, FrameBatch]] = {}

    def __call__(self, number: int) -> FrameBatch:
        turn, lane = divmod(number, self.lanes)
        lap, place = divmod(turn, self.packs_per_pool)
        if lane not in self._open or self._open[lane][0] != lap:
            self._open[lane] = lap, self.read_pool(lap * self.lanes + lane)
        pool = self._open[lane][1]
        # Pools end with utterances, so one may be a little short and repeat a few frames, or long and leave a few.
        chosen = torch.arange(place * self.examples, (place + 1) * self.examples) % len(pool.places)
        return replace(pool, places=pool.places[chosen], seeds=[pool.seeds[0] + place])

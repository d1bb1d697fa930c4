"""How large a pass can be, and made-up utterances of that size to measure its memory with."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from hubert_lightning.frames import MOUTH_SIZE, count_frames, count_samples
from hubert_lightning.kernels.frames import Room
from hubert_lightning.models.clip import Clip, InputSpec

SAMPLED_PACKS = 1024
# In a longer pass the first convolution's output would pass 2^31 values, which not every GPU kernel can index.
MAX_PASS_SECONDS, MAX_VIDEO_PASS_SECONDS = 1200, 640


class PassSizes:
    """What a DataModule's passes hold, from its index alone."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def usual_room(self, packs: int) -> Room | None:
        """What nearly every training pass of so many packs fits into."""
        return usual_room(self._sampled_packs("train"), packs, self.data.pack_limit)

    def largest_room(self, split: str, packs: int) -> Room:
        """What a pass would hold if each of its packs were the largest."""
        frames, utterances, longest = usual_room(self._sampled_packs(split), 1, self.data.pack_limit)
        if split == "train":  # beyond the sample
            streams = self.data.schedule.streams
            frames = int(min(self.data.pack_limit, max(stream.largest_pack for stream in streams)))
            longest = max(stream.longest for stream in streams)
        return Room(packs * frames, packs * utterances, longest)

    def most_at_once(self, split: str) -> int:
        """The packs that one pass could take, however much memory there were."""
        input_spec = self.data.input_spec
        seconds = MAX_VIDEO_PASS_SECONDS if input_spec.sees else MAX_PASS_SECONDS
        return max(1, seconds * input_spec.frame_rate // self.largest_room(split, 1).frames)

    def trial_batches(self, split: str, packs: int) -> Iterator[Any]:
        """Made-up batches that take as much memory as any real pass of so many packs."""
        usual = self.usual_room(packs) if split == "train" else None
        for room in dict.fromkeys(filter(None, [usual, self.largest_room(split, packs)])):
            clips = made_up_clips(room, self.data.input_spec)
            few = np.arange(room.frames) % 100 < 10
            for mask in (few, ~few):  # the front end works on the visible frames, and the heads on the masked ones
                batch = self.data.join([self.data.stand_in(clips, mask)])
                batch.pack.drops_layers = False
                yield batch

    def _sampled_packs(self, split: str) -> list[np.ndarray]:
        """The lengths of each pack's utterances: for training, of the first packs."""
        data = self.data
        if split == "train":
            packs = [data.schedule.pack(number) for number in range(SAMPLED_PACKS)]
        else:
            packs = [(corpus, np.array(utterances)) for corpus, utterances in data.evaluation_packs(split)]
        corpora = data.corpora[split]
        if math.isinf(data.pack_limit):  # nothing is cropped, so an utterance may be longer than a pack
            return [count_frames(corpora[n].num_samples[numbers], data.input_spec.frame_rate) for n, numbers in packs]
        return [data.frames(corpora[number], numbers) for number, numbers in packs]


def usual_room(packs: Sequence[np.ndarray], at_once: int, pack_limit: float) -> Room:
    """The largest of any `at_once` successive packs, given the frames in each of their utterances."""

    def most(counts: list[float]) -> int:
        return int(sliding_window_view(np.resize(counts, len(counts) + at_once), at_once).sum(1).max())

    frames = most([min(pack_limit, lengths.sum()) for lengths in packs])
    return Room(frames, most([len(lengths) for lengths in packs]), max(int(lengths.max()) for lengths in packs))


def made_up_clips(room: Room, input_spec: InputSpec) -> list[Clip]:
    """Noise that fills the room. One clip is the longest, which decides the size of anything that is padded."""
    longest = min(room.longest, room.frames)
    rest = room.frames - longest
    others = min(rest, max(room.utterances - 1, -(-rest // longest)))
    lengths = [longest, *(rest // others + (number < rest % others) for number in range(others))]

    generator = torch.Generator().manual_seed(0)
    audio = 0.1 * torch.randn(count_samples(longest, input_spec.frame_rate), generator=generator)
    video = None
    if input_spec.sees:
        video = torch.randint(256, (longest, MOUTH_SIZE, MOUTH_SIZE), dtype=torch.uint8, generator=generator)
    return [Clip(audio, video).frames(0, length, input_spec.frame_rate) for length in lengths]

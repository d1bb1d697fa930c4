"""How large a pass can be, and made-up utterances of that size to measure its memory with."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from hubert_lightning.frames import MOUTH_SIZE, count_samples
from hubert_lightning.kernels.frames import Room
from hubert_lightning.models.clip import Clip, InputSpec

SAMPLED_PACKS = 1024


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

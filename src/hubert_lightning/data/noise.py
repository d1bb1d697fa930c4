"""Adding noise, babble or another talker to utterances."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.models.clip import Clip

POOL_SECONDS = 20  # of sound to draw from, fetched in one read for each pack that needs any
LONGEST_SOUND_SECONDS = 60  # of a longer recording, a random stretch is decoded


@dataclass(frozen=True)
class Noise:
    probability: float = 0.0
    """The share of the training utterances that get it."""
    corpus: str | None = None
    """A prepared corpus of sounds. By default, other utterances of the same corpus."""
    sounds: int = 1
    """How many are added together. Several utterances make babble."""
    snr_db: float = 0.0
    """The utterance's mean energy over the noise's."""
    snr_spread_db: float = 0.0
    """In training, the ratio is drawn from within this much of snr_db."""
    partial: bool = False
    """Cover a random stretch of up to half the utterance, rather than all of it."""
    in_evaluation: bool = False
    """Also add it to every validation and test utterance, at snr_db."""

    def __post_init__(self) -> None:
        if not 0 <= self.probability <= 1 or self.sounds < 1 or self.snr_spread_db < 0:
            raise UserError("Noise needs a probability from 0 to 1, at least one sound, and no negative spread.")

    def add(
        self, clips: Sequence[Clip], numbers: np.ndarray, sounds: Corpus, training: bool, rng: np.random.Generator
    ) -> list[Clip]:
        """`numbers` are the clips' places in their own corpus, which is `sounds` unless another was named."""
        if not (self.probability if training else self.in_evaluation):
            return list(clips)
        noisy, pool = list(clips), None
        for place in np.flatnonzero(rng.random(len(clips)) < (self.probability if training else 1)).tolist():
            pool = pool or self._pool(sounds, rng)
            others = [audio for number, audio in pool.items() if self.corpus or number != numbers[place]]
            chosen = [others[index] for index in rng.choice(len(others), self.sounds, self.sounds > len(others))]
            ratio = self.snr_db + training * rng.uniform(-self.snr_spread_db, self.snr_spread_db)
            noisy[place] = replace(clips[place], audio=self._mix(clips[place].audio, chosen, ratio, rng))
        return noisy

    def add_to_each(
        self, clips: Sequence[Clip], numbers: np.ndarray, sounds: Corpus, generators: Sequence[np.random.Generator]
    ) -> list[Clip]:
        """For evaluation, where each clip has its own draws."""
        each = zip(clips, numbers[:, None], generators, strict=True)
        return [self.add([clip], number, sounds, False, rng)[0] for clip, number, rng in each]

    def _pool(self, corpus: Corpus, rng: np.random.Generator) -> dict[int, Tensor]:
        if not self.corpus and len(corpus) < 2:
            raise UserError(f"{corpus.location} has no other utterance to add as noise. Name a corpus of noise.")
        ring = (rng.integers(len(corpus)) + np.arange(min(len(corpus), 64 + self.sounds))) % len(corpus)
        count = np.searchsorted(corpus.num_samples[ring].cumsum(), POOL_SECONDS * SAMPLE_RATE)
        ring = ring[: max(int(count), self.sounds + 1)]
        spans, longest = [], LONGEST_SOUND_SECONDS * SAMPLE_RATE
        for num_samples in corpus.num_samples[ring].tolist():
            first = int(rng.integers(num_samples - longest)) if num_samples > longest else 0
            spans.append((first, first + longest))
        read = corpus.read(ring, spans=spans)
        return {int(number): torch.from_numpy(each.audio) for number, each in zip(ring, read, strict=True)}

    def _mix(self, audio: Tensor, sounds: list[Tensor], ratio_db: float, rng: np.random.Generator) -> Tensor:
        noise = torch.zeros_like(audio)
        for sound in sounds:  # each is equally loud, starts anywhere, and repeats if it is short
            looped = np.resize(np.roll(sound.numpy(), rng.integers(len(sound))), len(audio))
            noise += torch.from_numpy(looped) / _level(sound)
        noise *= _level(audio) / _level(noise) * 10 ** (-ratio_db / 20)
        if self.partial:
            length = rng.integers(1, len(audio) // 2 + 1)
            start = rng.integers(len(audio) - length + 1)
            noise[:start] = noise[start + length :] = 0
        return audio + noise


def _level(audio: Tensor) -> float:
    return max(float(audio.square().mean().sqrt()), 1e-8)

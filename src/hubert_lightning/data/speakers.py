"""The DataModule for telling speakers apart."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.data.batch import Examples
from hubert_lightning.data.packed import PackedData
from hubert_lightning.data.schedule import require_crop
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE, count_frames, count_samples
from hubert_lightning.models.clip import Clip

log = logging.getLogger(__name__)

UNKNOWN = -1


def distinct_speakers(training: Iterable[str | None]) -> list[str]:
    """Given each training utterance's speaker."""
    counts = Counter(training)
    if unnamed := counts[None]:
        raise UserError(
            f"{unnamed} of the {counts.total()} training utterances name no speaker. "
            "Give a manifest with a `speaker` column that is filled in every row."
        )
    if len(counts) < 2:
        raise UserError("All the training audio has one speaker, so there is nothing to tell apart. Add another's.")
    return sorted(filter(None, counts))


def count_strangers(scored: Iterable[str | None], known: Collection[str], title: str) -> int:
    """The utterances that cannot be scored, given each one's speaker. They may not be the most."""
    counts = Counter(scored)
    strangers = sum(count for speaker, count in counts.items() if speaker not in known)
    if 2 * strangers > counts.total():
        raise UserError(
            f"{strangers} of the {counts.total()} utterances of {title} are by no speaker of the training audio. "
            "This probe chooses among the speakers that it has heard, so score it on other utterances of theirs."
        )
    return strangers


class SpeakerData(PackedData):
    """Utterances with their speakers' numbers: cropped in training, and whole in evaluation."""

    def __init__(self, crop_seconds: float = 8.0, **kwargs: Any) -> None:
        """Utterances with their speakers.

        Args:
            crop_seconds: Longer training utterances are cropped at random.
        """
        super().__init__(**kwargs)
        require_crop(crop_seconds)
        self.crop_seconds = crop_seconds
        self._numbers: dict[str, int] = {}

    def training_speakers(self) -> list[str]:
        return distinct_speakers(speaker for corpus in self._required("train") for speaker in _speakers(corpus))

    def use_speakers(self, speakers: list[str]) -> None:
        """The task calls this with those that its outputs stand for."""
        if speakers == list(self._numbers):
            return
        self._numbers = {speaker: number for number, speaker in enumerate(speakers)}
        for corpus in (*self.corpora["valid"], *self.corpora["test"]):
            if strangers := count_strangers(_speakers(corpus), self._numbers, corpus.location):
                log.warning("Not scored, as their speakers are new: %d utterances of %s", strangers, corpus.location)

    @property
    def max_frames(self) -> int:
        return min(self.pack_frames, round(self.crop_seconds * self.input_spec.frame_rate))

    def trainable(self, corpus: Corpus) -> np.ndarray:
        return np.arange(len(corpus))

    def evaluation_frames(self, corpus: Corpus, numbers: np.ndarray | slice) -> np.ndarray:
        """Nothing is cropped here, so an utterance takes the room of its whole length."""
        return count_frames(corpus.num_samples[numbers], self.input_spec.frame_rate)

    def read(self, split: str, corpus: int, numbers: np.ndarray, rng: np.random.Generator) -> Examples:
        source, rate, spans = self.corpora[split][corpus], self.input_spec.frame_rate, []
        for num_samples in source.num_samples[numbers].tolist():
            spare = count_frames(num_samples, rate) - self.max_frames
            if split == "train" and spare > 0:
                first = int(rng.integers(spare + 1)) * SAMPLE_RATE // rate
                spans.append((first, first + count_samples(self.max_frames, rate)))
            else:
                spans.append((0, num_samples))
        utterances = list(source.read(numbers, self.input_spec.sees, spans))
        clips = self.augment([Clip.of(each.audio, each.video) for each in utterances], split, corpus, numbers, rng)
        return Examples(
            clips=clips,
            mask=np.zeros(sum(count_frames(len(clip.audio), rate) for clip in clips), bool),
            targets=np.array([self._numbers.get(each.metadata.get("speaker", ""), UNKNOWN) for each in utterances]),
            ids=[each.metadata["id"] for each in utterances],
            seed=int(rng.integers(1 << 62)),
        )

    def stand_in(self, clips: list[Clip], mask: np.ndarray) -> Examples:
        return Examples(clips, np.zeros_like(mask), np.zeros(len(clips), np.int64), [""] * len(clips), 0)


def _speakers(corpus: Corpus) -> Iterator[str | None]:
    return (entry.get("speaker") for entry in corpus.metadata())

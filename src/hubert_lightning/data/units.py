"""The DataModule for masked prediction."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.shards import ShardSet
from hubert_lightning.data.batch import Batch
from hubert_lightning.data.labelled import join_labels, require_information, require_same_codebooks
from hubert_lightning.data.packed import Locations, PackedData, listed
from hubert_lightning.data.schedule import fit_to_budget
from hubert_lightning.errors import UserError
from hubert_lightning.frames import FRAME_RATE, SAMPLE_RATE

log = logging.getLogger(__name__)


class UnitData(PackedData):
    def __init__(
        self,
        train_labels: Locations = None,
        valid_labels: Locations = None,
        test_labels: Locations = None,
        crop_seconds: float = 15.62,
        min_seconds: float = 2.0,
        mask_probability: float = 0.8,
        mask_span: int = 10,
        **kwargs: Any,
    ) -> None:
        """Audio shards joined by key with label shards.

        Args:
            train_labels: The training corpus's labels, or several label sets to predict at once.
            valid_labels: The validation corpus's labels, from the same codebooks in the same order.
            test_labels: The test corpus's labels.
            crop_seconds: Longer utterances are cropped at random.
            min_seconds: Shorter training utterances are left out.
            mask_probability: The share of frames that would be masked if spans never overlapped.
            mask_span: Frames in a masked span.
        """
        super().__init__(**kwargs)
        if not 0 <= mask_probability <= mask_span or mask_span < 1 or crop_seconds * FRAME_RATE < 1:
            raise UserError("data.crop_seconds and mask_span must be above 0, and mask_probability at most mask_span.")
        self.crop_seconds, self.min_seconds = crop_seconds, min_seconds
        self.max_frames = min(self.pack_frames, round(crop_seconds * FRAME_RATE))
        self.mask_probability, self.mask_span = mask_probability, mask_span
        self.labelled = {
            split: join_labels(self.corpora[split], listed(labels), f"data.{split}_labels")
            for split, labels in {"train": train_labels, "valid": valid_labels, "test": test_labels}.items()
            if labels or split != "test"  # predicting needs none
        }
        everything = [each for corpora in self.labelled.values() for each in corpora]
        require_same_codebooks(everything)
        require_information(self.labelled["train"])
        self.targets = [
            {"codebook": labels.codebook, "units": len(labels.counts)}
            for each in everything[:1]
            for labels in each.labels
        ]

    @property
    def batch_settings(self) -> dict[str, Any]:
        names = ("crop_seconds", "min_seconds", "mask_probability", "mask_span")
        return super().batch_settings | {name: getattr(self, name) for name in names}

    @property
    def settings(self) -> dict[str, Any]:
        labels = [labels.fingerprint for each in self.labelled["train"] for labels in each.labels]
        return super().settings | {"train_labels": labels}

    @property
    def shard_sets(self) -> Sequence[ShardSet]:
        labels = [labels for corpora in self.labelled.values() for each in corpora for labels in each.labels]
        return [*super().shard_sets, *labels]

    def trainable(self, corpus: Corpus) -> np.ndarray:
        numbers = np.flatnonzero(corpus.num_samples >= self.min_seconds * SAMPLE_RATE)
        if not len(numbers):
            raise UserError(f"{corpus.location} has no utterance as long as data.min_seconds. Lower that setting.")
        if left_out := len(corpus) - len(numbers):
            log.info("Left out of training, because they are shorter than data.min_seconds: %d utterances", left_out)
        return numbers

    def read(self, split: str, corpus: int, numbers: np.ndarray, rng: np.random.Generator) -> Batch:
        if split not in self.labelled:
            raise UserError(f"This command needs labels in data.{split}_labels.")
        source = self.labelled[split][corpus]
        frames = fit_to_budget(self.frames(source.corpus, numbers), self.pack_frames)
        return source.read(numbers, frames, self.mask_probability, self.mask_span, rng)

"""The DataModule for masked prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hubert_lightning.corpus.shards import ShardSet
from hubert_lightning.data.labelled import join_labels, require_information, require_same_codebooks
from hubert_lightning.data.masked import MaskedData
from hubert_lightning.data.packed import Locations, listed
from hubert_lightning.errors import UserError


class UnitData(MaskedData):
    """Masked audio with a unit for each frame, from one label set or several."""

    needs_labels = True

    def __init__(
        self,
        train_labels: Locations = None,
        valid_labels: Locations = None,
        test_labels: Locations = None,
        **kwargs: Any,
    ) -> None:
        """Audio shards joined by key with label shards.

        Args:
            train_labels: The training corpus's labels, or several label sets to predict at once.
            valid_labels: The validation corpus's labels, from the same codebooks in the same order.
            test_labels: The test corpus's labels.
        """
        super().__init__(**kwargs)
        self.labelled = {
            split: join_labels(self.corpora[split], listed(labels), f"data.{split}_labels")
            for split, labels in {"train": train_labels, "valid": valid_labels, "test": test_labels}.items()
            if labels or split != "test"  # predicting needs none
        }
        everything = [each for corpora in self.labelled.values() for each in corpora]
        require_same_codebooks(everything)
        require_information(self.labelled["train"])
        self.targets: list[dict[str, Any]] = [
            {"codebook": labels.codebook, "units": len(labels.counts)}
            for each in everything[:1]
            for labels in each.labels
        ]
        self.label_sets = len(self.targets)

    @property
    def settings(self) -> dict[str, Any]:
        labels = [labels.fingerprint for each in self.labelled["train"] for labels in each.labels]
        return super().settings | {"train_labels": labels}

    @property
    def record(self) -> dict[str, Any]:
        labels = {
            f"{split}_labels": [labels.fingerprint for each in self.labelled[split] for labels in each.labels]
            for split in ("train", "valid")
        }
        return super().record | labels

    @property
    def shard_sets(self) -> Sequence[ShardSet]:
        labels = [labels for corpora in self.labelled.values() for each in corpora for labels in each.labels]
        return [*super().shard_sets, *labels]

    def frame_targets(self, split: str, corpus: int, numbers: np.ndarray) -> list[np.ndarray]:
        if split not in self.labelled:
            raise UserError(f"This command needs labels in data.{split}_labels.")
        return self.labelled[split][corpus].units(numbers, self.input_spec.frame_rate)

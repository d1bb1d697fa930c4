"""A prepared corpus: 16 kHz mono FLAC and a JSON per utterance."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import soundfile

from hubert_lightning.corpus.shards import ShardSet


@dataclass(frozen=True)
class Utterance:
    key: str
    audio: np.ndarray
    """(samples,) float32 in [-1, 1]."""
    metadata: dict[str, Any]
    """`id`, and `text`, `speaker` and `language` where they are known."""


class Corpus(ShardSet):
    kind = "corpus"
    made_by = "hubert prepare"

    @property
    def num_samples(self) -> np.ndarray:
        return self.index["num_samples"]

    def read(self, numbers: range | np.ndarray) -> Iterator[Utterance]:
        for sample in self.samples(numbers):
            try:
                audio, _ = soundfile.read(io.BytesIO(sample["flac"]), dtype="float32")
                metadata = json.loads(sample["json"])
            except (soundfile.LibsndfileError, KeyError, ValueError) as error:
                raise self._damaged(sample["__url__"], f"is damaged at {sample['__key__']} ({error})") from None
            yield Utterance(sample["__key__"], audio, metadata)

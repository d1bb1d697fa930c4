"""A label set: one small shard of unit ids per audio shard, with the same keys."""

import io
import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.shards import ShardSet
from hubert_lightning.corpus.writer import Sample

MAX_UNITS = 1 << 16


@dataclass(frozen=True)
class UnitSequence:
    id: str
    units: np.ndarray
    """(frames,) unit ids."""

    def to_sample(self) -> Sample:
        buffer = io.BytesIO()
        np.save(buffer, self.units.astype(np.uint16))
        return Sample({"units.npy": buffer.getvalue(), "json": json.dumps({"id": self.id}).encode()})


def unit_usage(counts: np.ndarray) -> dict[str, float]:
    """How many units occur, and the entropy of their frequencies."""
    shares = counts[counts > 0] / counts.sum()
    return {"used_units": len(shares), "entropy_bits": float((shares * np.log2(1 / shares)).sum())}


class LabelSet(ShardSet):
    kind = "labels"
    made_by = "hubert label"

    @property
    def codebook(self) -> str:
        """The fingerprint of the codebook that gave these labels."""
        return self.header["settings"]["codebook"]

    @property
    def counts(self) -> np.ndarray:
        """(units,) frames that carry each unit."""
        return np.array(self.header["counts"])

    @property
    def frame_rate(self) -> int:
        return self.header["frame_rate"]

    def belongs_to(self, corpus: Corpus) -> bool:
        return self.header["settings"]["corpus"] == corpus.fingerprint

    def read(self, numbers: range | np.ndarray) -> Iterator[UnitSequence]:
        for sample in self.samples(numbers):
            units = np.load(io.BytesIO(sample["units.npy"]), allow_pickle=False)
            yield UnitSequence(json.loads(sample["json"])["id"], units.astype(np.int64))

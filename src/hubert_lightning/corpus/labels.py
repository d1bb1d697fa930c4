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
            # The header is the same but for the length, and parsing it would take longer than all the rest.
            header, _, values = sample["units.npy"].partition(b"\n")
            if not header.startswith(b"\x93NUMPY") or b"'<u2'" not in header or len(values) % 2:
                raise self._damaged(sample["__url__"], f"is damaged at {sample['__key__']}")
            yield UnitSequence(json.loads(sample["json"])["id"], np.frombuffer(values, "<u2").astype(np.int64))

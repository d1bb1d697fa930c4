"""A label set: one small shard of unit ids per audio shard, with the same keys."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.shards import ShardSet, shard_name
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
    stage = "ROUND.label"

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
        """Unlike FLAC, ids have no checksums of their own, so a shard is verified when it is first read.

        It is verified again if it has changed, as when the run that lent it has made its labels anew.
        """
        for shard in set((np.searchsorted(self.shard_starts, numbers, side="right") - 1).tolist()):
            if self._verified.get(shard) != (stamp := self._stamp(shard)):
                self._check_shard(shard, reread=True)
                self._verified[shard] = stamp
        for sample in self.samples(numbers):
            # The header is the same but for the length, and parsing it would take longer than all the rest.
            values = np.frombuffer(sample["units.npy"], "<u2", offset=sample["units.npy"].index(b"\n") + 1)
            yield UnitSequence(json.loads(sample["json"].decode())["id"], values.astype(np.int64))

    @cached_property
    def _verified(self) -> dict[int, tuple[int, int]]:
        return {}

    def _stamp(self, shard: int) -> tuple[int, int]:
        with suppress(FileNotFoundError):  # at a URL, or else the check or the read says what is missing
            status = Path(self.location, shard_name(shard)).stat()
            return status.st_ino, status.st_mtime_ns
        return 0, 0

"""Records that are only quick to read one after another, and so go to a shard together."""

from array import array
from contextlib import suppress
from pathlib import Path

import numpy as np

from hubert_lightning.media.shorten import HEADER_BYTES, is_shortened
from hubert_lightning.prepare.sources.record import Record


class Runs:
    """The rows of a Parquet row group, and the segments of a shortened SPHERE file. False if a source has none."""

    def __init__(self) -> None:
        self._followers = array("q")  # the records that are in a run with the one before
        self._last_key: object = None
        self._is_run = False

    def __bool__(self) -> bool:
        return bool(self._followers)

    def note(self, number: int, record: Record, root: Path) -> None:
        """Call it for each record in turn."""
        key = (record.path, record.cell[1]) if record.cell else record.path
        if key != self._last_key:
            self._last_key = key
            self._is_run = bool(record.cell) or (record.start is not None and _is_shortened(record.path, root))
        elif self._is_run:
            self._followers.append(number)

    def of(self, numbers: np.ndarray) -> np.ndarray:
        """The number of each record's run. Any other record is a run of its own."""
        return numbers - np.frombuffer(self._followers, np.int64).searchsorted(numbers, side="right")

    def few(self, numbers: np.ndarray, count: int) -> np.ndarray:
        """Those of the records that lie in `count` runs, evenly spread. All of them if the source has no runs."""
        if not self or not len(numbers):
            return numbers
        runs = self.of(numbers)
        chosen = np.sort(runs)[((np.arange(count) + 0.5) / count * len(runs)).astype(int)]
        return numbers[np.isin(runs, chosen)]


def _is_shortened(path: str, root: Path) -> bool:
    if path.lower().endswith((".sph", ".wv1", ".wv2")):
        with suppress(OSError, ValueError), (root / path).open("rb") as file:
            return is_shortened(file.read(HEADER_BYTES))
    return False

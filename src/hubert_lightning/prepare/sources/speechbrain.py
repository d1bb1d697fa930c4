"""SpeechBrain's CSV files: tables whose `start` and `stop` count samples, and whose `duration` only serves to sort."""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from hubert_lightning.prepare.sources.fields import make_record, plain_name
from hubert_lightning.prepare.sources.record import Header, Record, read_header
from hubert_lightning.prepare.sources.roots import find_root
from hubert_lightning.system.names import find_file

PLACEHOLDER = re.compile(r"^(\$\w+|\$?\{\w+\})[/\\]")  # such as $data_root/, which a recipe fills in
WHOLE_NUMBER = re.compile(r"(\d+)(?:[.,]0+)?")


def is_speechbrain(names: list[str]) -> bool:
    plain = set(map(plain_name, names))
    return plain >= {"id", "wav"} and not plain & {"offset", "end"} and bool(plain & {"duration", "stop"})


class SpeechBrainRows:
    """Makes a record of each row in turn. Others use the same column names for seconds, so the first row is checked."""

    def __init__(self, table: Path) -> None:
        self._folder = table.parent
        self._root: Path | None = None
        self._in_samples: bool | None = None
        self._header = lru_cache(maxsize=1)(self._read_header)

    def __call__(self, values: Mapping[str, str]) -> Record:
        row = {**values, "path": PLACEHOLDER.sub("", values["path"]).replace("\\", "/")}
        start, stop = (WHOLE_NUMBER.fullmatch(row.get(field, "")) for field in ("start", "end"))
        if start and stop:
            first, after = int(start[1]), int(stop[1])
            if self._in_samples is None and after > first and (header := self._header(row["path"])).rate:
                self._in_samples = _counts_samples(first, after, row.get("duration", ""), header)
            if self._in_samples or first == after:  # equal times stand for the rest of the file
                rate = self._header(row["path"]).rate or 16_000  # an unreadable file is rejected later
                return make_record(row | _times(first / rate, after / rate))
        elif row.get("end") and self._in_samples:
            raise ValueError(f"stops at {row['end']}, where earlier rows count samples. Give a whole number.")
        if not row.get("start") or row.get("end"):
            row["duration"] = ""
        return make_record(row)

    def _read_header(self, path: str) -> Header:
        if self._root is None or not (file := find_file(self._root / path)):
            self._root = find_root(self._folder, [path])
            file = find_file(self._root / path)
        return read_header(file) if file else Header()


def _times(start: float, end: float) -> dict[str, str]:
    return {"start": repr(start), "end": repr(end) if end != start else "", "duration": ""}


def _counts_samples(first: int, after: int, duration: str, header: Header) -> bool:
    if after <= header.seconds + 1:
        return False
    seconds = re.fullmatch(r"\d+([.,]\d+)?", duration) and float(duration.replace(",", "."))
    if seconds and math.isclose(after - first, 1000 * seconds, rel_tol=0.002):
        raise ValueError("has a start and a stop in milliseconds. Give them in seconds, or in samples.")
    return True

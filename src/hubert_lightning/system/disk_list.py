"""A list kept in a nameless temporary file, so that memory does not grow with the corpus."""

import marshal
import os
import tempfile
from array import array
from typing import Any, Self


class DiskList:
    """Holds tuples of plain values, at 8 bytes of memory each. Append them all before reading any."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._bounds = array("q", [0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def __del__(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def append(self, item: tuple[Any, ...]) -> None:
        self._bounds.append(self._bounds[-1] + self._file.write(marshal.dumps(item)))

    def __getitem__(self, number: int) -> tuple[Any, ...]:
        self._file.flush()
        start = self._bounds[number]
        return marshal.loads(os.pread(self._file.fileno(), self._bounds[number + 1] - start, start))

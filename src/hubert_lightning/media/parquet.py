"""Reading audio files that are embedded in Parquet, where a row can only be reached from the start of its row group."""

import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

Cell = tuple[str, int, int, int]  # column, row group, row in the file, and the mean bytes of its group's rows

BATCH_BYTES = 1 << 20


def read_cell(path: Path, cell: Cell) -> bytes:
    """Quick for rows that are read in order. Raises an OSError for a damaged file."""
    import pyarrow

    column, group, row, size = cell
    try:
        return _open_group(path, path.stat().st_ctime_ns, column, group, size).read(row)
    except (pyarrow.ArrowException, OSError, StopIteration) as error:
        _open_group.cache_clear()
        raise OSError(0, f"row group {group} cannot be read: {' '.join(str(error).split())}") from None


class _RowGroup:
    """One column of one row group, read forwards a page at a time."""

    def __init__(self, path: Path, changed_at: int, column: str, group: int, size: int) -> None:
        from pyarrow import parquet

        self._file = parquet.ParquetFile(path, buffer_size=BATCH_BYTES, pre_buffer=False)
        self._column, self._group, self._batch_rows = column, group, max(1, BATCH_BYTES // size)
        self._origin = sum(self._file.metadata.row_group(before).num_rows for before in range(group))
        self._lock = threading.Lock()
        self._values: Any
        self._rewind()

    def read(self, row: int) -> bytes:
        with self._lock:
            if row < self._first:
                self._rewind()
            while row >= self._first + len(self._values):
                self._first += len(self._values)
                self._values = next(self._batches).column(0)
            value = self._values[row - self._first].as_py()
        return (value["bytes"] if isinstance(value, dict) else value) or b""

    def _rewind(self) -> None:
        self._batches = self._file.iter_batches(self._batch_rows, [self._group], [self._column], use_threads=False)
        self._first = self._origin
        self._values = ()


_open_group = lru_cache(maxsize=2)(_RowGroup)  # two sources may be compared side by side

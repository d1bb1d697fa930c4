"""Hugging Face datasets on disk: Parquet files, and the Arrow files of `save_to_disk`."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.fields import (
    EMBEDDED_FIELDS,
    FIELDS,
    make_record,
    match_fields,
    plain_name,
    unread_names,
    with_own_channel,
    with_text_named,
)
from hubert_lightning.prepare.sources.record import Record, name_unread, stem

if TYPE_CHECKING:
    import pyarrow

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".parquet", ".arrow")
SPLIT = re.compile(r"(?<![a-z])(train|valid|validation|dev|test)(?![a-z])")


def is_table(name: str) -> bool:
    """`map` leaves its results beside a saved dataset, as cache-*.arrow."""
    return name.lower().endswith(TABLE_SUFFIXES) and not re.fullmatch(r"cache-.*\.arrow", name)


def read_tables(root: Path, names: list[str]) -> Iterator[Record]:
    if len(splits := {split for name in names for split in SPLIT.findall(name)[-1:]}) > 1:
        found = " and ".join(sorted(splits))
        log.warning("%s holds %s, and all are read. For one split, give its folder or a pattern in quotes, "
                    "such as 'data/train-*.parquet'.", root, found)  # fmt: skip
    unread: dict[str, None] = {}
    for name in names:
        with _faults_of(root / name):
            yield from (_read_arrow if name.lower().endswith(".arrow") else _read_parquet)(root, name, unread)
    name_unread("Columns", root / names[0], unread)


@contextmanager
def _faults_of(path: Path) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise UserError(
            f"{path} cannot be read ({cause}). Copy it again; in a Git clone, run `git lfs pull`."
        ) from None
    except ValueError as error:
        raise UserError(f"{path} {error}") from None


class Columns:
    """Which of a table's columns give a record's fields."""

    def __init__(self, schema: "pyarrow.Schema", unread: dict[str, None]) -> None:
        self.audio = _audio_column(schema)
        """The column of embedded files. Without one, the table is a manifest."""
        names = with_text_named(schema.names)
        self._times = [name for name in names if FIELDS.get(plain_name(name)) in ("start", "end")]
        if self.audio:
            names = [name if FIELDS.get(plain_name(name)) in EMBEDDED_FIELDS else "" for name in names]
        places = match_fields(tuple(names))
        if not self.audio and "path" not in places:
            raise ValueError(f"has no column of audio or of paths among {', '.join(schema.names)}. Give one that has.")
        self.names = {field: schema.names[place] for field, place in places.items()}
        unread.update(dict.fromkeys(name for name in unread_names(schema.names, places) if name != self.audio))
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        self._features = described.get("info", {}).get("features", {})

    def with_path(self, row: dict[str, str], path: str) -> dict[str, str]:
        """For a row whose audio is only named. Any times may lie in that file, or say where it was cut from."""
        if self._times:
            raise ValueError(
                f"names its audio in {self.audio}, and has the column {self._times[0]}. If that is a time in those "
                "files, put their paths in a column of text. If they are cut already, remove it."
            )
        return row | {"path": path}

    def rows(self, table: "pyarrow.Table | pyarrow.RecordBatch") -> list[dict[str, str]]:
        rows: list[dict[str, str]] = [{} for _ in range(table.num_rows)]
        for field, name in self.names.items():
            feature = self._features.get(name)
            classes = dict(enumerate(feature.get("names", ()))) if isinstance(feature, dict) else {}
            for row, value in zip(rows, table[name].to_pylist(), strict=True):
                row[field] = _as_text(classes.get(value, value) if classes else value, field, name)
        return rows


def _audio_column(schema: "pyarrow.Schema") -> str | None:
    import pyarrow

    found = []
    for column in schema:
        parts = [part.name for part in column.type] if pyarrow.types.is_struct(column.type) else []
        if "bytes" in parts or "binary" in str(column.type).partition("<")[0]:
            found.append(column.name)
        elif "array" in parts:
            raise ValueError(f"holds bare samples in {column.name}. Use `cast_column` to make it `Audio`, and save it.")
    named = [name for name in found if FIELDS.get(plain_name(name)) == "path"]
    if len(found) > 1 and len(named) != 1:
        raise ValueError(f"has files in {' and '.join(found)}. Name the one to read `audio`.")
    return next(iter(named or found), None)


def _as_text(value: Any, field: str, name: str) -> str:
    if value is None or value != value:  # NaN is how pandas writes an empty cell
        return ""
    if field == "text" and isinstance(value, list) and all(isinstance(word, str) for word in value):
        return " ".join(value)
    if isinstance(value, list | dict | bytes) and field != "channel":
        raise ValueError(f"has a {type(value).__name__} in its column {name}. Give a string or a number.")
    return str(value).strip()


def _read_parquet(root: Path, name: str, unread: dict[str, None]) -> Iterator[Record]:
    """The audio is not read, so that a source of any size is listed quickly."""
    from pyarrow import parquet

    with parquet.ParquetFile(root / name) as file:
        columns, number = Columns(file.schema_arrow, unread), 0
        leaves = [file.schema.column(place).path for place in range(len(file.schema))]
        leaf = f"{columns.audio}.bytes" if f"{columns.audio}.bytes" in leaves else columns.audio
        file_names = [path for path in leaves if path == f"{columns.audio}.path"]
        for group in range(file.num_row_groups):
            table = file.read_row_group(group, [*columns.names.values(), *file_names], use_threads=False)
            rows = columns.rows(table)
            if leaf is None:
                yield from (_named_file(name, row) for row in rows)
                continue
            chunk = file.metadata.row_group(group).column(leaves.index(leaf))
            size = max(1, chunk.total_uncompressed_size // max(1, len(rows)))
            is_embedded = [True] * len(rows)
            if not (chunk.statistics and chunk.statistics.null_count == 0):
                is_embedded = file.read_row_group(group, [leaf]).flatten()[0].is_valid().to_pylist()
            paths = table.flatten()[file_names[0]].to_pylist() if file_names else [None] * len(rows)
            for row, path, embedded in zip(rows, paths, is_embedded, strict=True):
                if path and not embedded:
                    yield _named_file(name, columns.with_path(row, path))
                else:
                    yield _embedded(root, name, number, row, path, cell=(leaf, group, number, size))
                number += 1


def _read_arrow(root: Path, name: str, unread: dict[str, None]) -> Iterator[Record]:
    """Arrow holds each file as it is, so a record can point at its bytes."""
    import pyarrow

    with pyarrow.memory_map(str(root / name)) as file:
        whole = file.read_buffer()
        stream = pyarrow.ipc.open_stream(whole)
        columns, number = Columns(stream.schema, unread), 0
        for batch in stream:
            rows = columns.rows(batch)
            if columns.audio is None:
                yield from (_named_file(name, row) for row in rows)
                continue
            data, paths = batch[columns.audio], [None] * len(rows)
            if isinstance(data, pyarrow.StructArray):
                parts = dict(zip((part.name for part in data.type), data.flatten(), strict=True))
                data, paths = parts["bytes"], parts["path"].to_pylist() if "path" in parts else paths
            for row, path, span in zip(rows, paths, _spans(data, whole), strict=True):
                if path and not span[1]:
                    yield _named_file(name, columns.with_path(row, path))
                else:
                    yield _embedded(root, name, number, row, path, span=span)
                number += 1


def _spans(data: "pyarrow.Array", whole: "pyarrow.Buffer") -> list[tuple[int, int]]:
    """The offset in the file and the size of each value."""
    _, offsets, values = data.buffers()
    if not values:
        return [(0, 0)] * len(data)
    if not 0 <= (origin := values.address - whole.address) < whole.size:
        raise ValueError("is compressed. Write it with `save_to_disk` or `to_parquet`.")
    edges = np.frombuffer(offsets, np.int64 if "large" in str(data.type) else np.int32)
    edges = edges[data.offset : data.offset + len(data) + 1].tolist()
    return [(origin + first, after - first) for first, after in pairwise(edges)]


def _named_file(table: str, row: dict[str, str]) -> Record:
    """A relative path starts from the table's own folder."""
    record = make_record(row)
    return record._replace(path=str(Path(table).parent / record.path))


def _embedded(root: Path, table: str, number: int, row: dict[str, str], path: str | None, **place: Any) -> Record:
    """An id does not count as given, since some datasets repeat theirs for each reading of a sentence."""
    id_ = row.get("id") or (stem(path.replace("\\", "/")) if path else f"{stem(table)}/{number}")
    text, speaker, language = (row.get(field) or None for field in ("text", "speaker", "language"))
    return with_own_channel(Record(table, id_, text, speaker, language, **place), root, row.get("channel"))

"""TSV, CSV and JSON Lines manifests."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.fields import (
    FIELDS,
    make_record,
    match_fields,
    plain_name,
    text_values,
    unread_names,
    with_text_named,
)
from hubert_lightning.prepare.sources.record import Record, is_audio, name_unread
from hubert_lightning.prepare.sources.speechbrain import SpeechBrainRows, is_speechbrain
from hubert_lightning.system.text import line_error, read_lines

DELIMITERS = "\t,;|"
HEADER_LINES = 30
QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
# An id of 1.10 stays as typed. NaN is how Python writes a table's empty cell.
JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda word: None if word == "NaN" else word)


def read_json_lines(path: Path) -> Iterator[Record]:
    layouts: dict[tuple[str, ...], None] = {}  # in order
    for number, line in read_lines(path):
        if not line.strip():
            continue
        try:
            item = JSON.decode(line)
        except (ValueError, RecursionError):
            item = None
        if not isinstance(item, dict):
            raise line_error(path, number, 'is not a JSON object. Write one per line, as in {"path": "a.wav"}.')
        layouts[tuple(item)] = None
        try:
            yield make_record(text_values(item))
        except ValueError as error:
            raise line_error(path, number, str(error)) from None
    unread = (name for names in layouts for name in unread_names(names, match_fields(names)))
    name_unread("Fields", path, dict.fromkeys(unread))


def read_table(path: Path) -> Iterator[Record]:
    """A row is one line, so that an unpaired quote can never swallow the rows after it."""
    if not (found := find_header(path)):
        raise UserError(
            f"{path} has no header that names a `path` column. Add one, such as path,text,speaker; or, for a fairseq "
            "manifest, start with the root folder and give each row as a path, a tab and a number of samples."
        )
    number, header, delimiter, names = found
    lines = islice(read_lines(path), number, None)
    # Tab-separated files are seldom quoted, and their transcripts often hold quotes.
    quoted = delimiter != "\t" or header.lstrip().startswith('"')
    to_record = make_record
    if is_speechbrain(names):
        names, to_record = with_text_named(names), SpeechBrainRows(path)
    try:
        places = match_fields(tuple(names))
        name_unread("Columns", path, unread_names(names, places))
        width = max(place for place, name in enumerate(names) if name) + 1
        most_cells = 0
        for number, line in lines:  # noqa: B007 - the handler below uses it
            cells = split_cells(line, delimiter, quoted) if '"' in line else line.split(delimiter)
            if not most_cells and "".join(cells).strip():
                most_cells = max(len(names), len(cells))
            if len(cells) != width:
                cells = _fit(cells, width, most_cells, places["path"], delimiter)
            values = {field: cells[place].strip() for field, place in places.items()}
            if (values["path"] or "".join(cells).strip()) and line != header:  # joined files repeat their header
                yield to_record(values)
    except ValueError as error:
        raise line_error(path, number, str(error)) from None


def find_header(path: Path) -> tuple[int, str, str, list[str]] | None:
    """The first line that names a path column: its number, text, delimiter and names. Titles are passed over."""
    for number, line in islice(read_lines(path), HEADER_LINES):
        rows = {delimiter: [name.strip() for name in split_cells(line, delimiter, True)] for delimiter in DELIMITERS}
        if any(is_audio(cell) for cells in rows.values() for cell in cells):
            break
        for delimiter in sorted(DELIMITERS, key=lambda delimiter: -len(rows[delimiter])):
            if "path" in (FIELDS.get(plain_name(name)) for name in rows[delimiter]):
                return number, line, delimiter, rows[delimiter]
    return None


def split_cells(line: str, delimiter: str, quoted: bool) -> list[str]:
    if quoted:
        try:
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True), [])
        except csv.Error:
            pass  # a quote that was typed as part of a transcript
    # Doubled quotes inside a quoted cell come from a program, not from a person.
    return [
        cell[1:-1].replace('""', '"') if (quoted or '""' in cell[1:-1]) and QUOTED_CELL.fullmatch(cell) else cell
        for cell in line.split(delimiter)
    ]


def _fit(cells: list[str], width: int, most_cells: int, path_place: int, delimiter: str) -> list[str]:
    """Editors add and drop empty cells at the end of a row. Any other difference means that cells have moved."""
    fitted = (cells + [""] * width)[:width]
    spilled = len(cells) > most_cells or "".join(cells[width:]).strip()
    if "".join(cells).strip() and (spilled or not is_audio(fitted[path_place].strip())):
        remedy = "Remove tabs from cells" if delimiter == "\t" else f"Quote cells that hold {delimiter!r}"
        raise ValueError(f"has {len(cells)} cells where the header has {width}. {remedy}, and keep a row to one line.")
    return fitted

"""fairseq manifests: a root folder, a row per file, and files beside them with a line per row."""

import glob
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import dropwhile, islice
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.manifests import DELIMITERS, HEADER_LINES, split_cells
from hubert_lightning.prepare.sources.record import Listing, Record, is_audio, name_unread, stem
from hubert_lightning.prepare.sources.roots import rooted
from hubert_lightning.system.names import find_file
from hubert_lightning.system.text import is_number, line_error, read_lines

LABEL_SUFFIXES = (".wrd", ".ltr", ".phn", ".bpe")  # in order of preference
WORD_END, WORD_START = "|", "\u2581"  # fairseq's mark, and SentencePiece's
JUDGED_LINES = 1000


def open_fairseq(path: Path, transcripts: Path | None = None) -> Listing | None:
    """None unless it has a line with a folder alone, and under that rows that end in a number of samples."""
    if not (found := _find_root_line(path)):
        return None
    root_line, root, delimiter = found
    labels = (find_file(path.with_suffix(suffix)) for suffix in LABEL_SUFFIXES)
    transcripts, units = transcripts or next(filter(None, labels), None), find_file(path.with_suffix(".km"))
    beside = sorted(path.parent.glob(f"{glob.escape(path.stem)}.*"))
    name_unread("Label files", path, (file.name for file in beside if file not in (path, transcripts, units)))

    def rows() -> Iterator[tuple[int, list[str]]]:
        return dropwhile(lambda row: row[0] <= root_line, _rows(path, delimiter))

    num_rows = sum(1 for _ in rows())
    for file in filter(None, (transcripts, units)):
        _require_lines(file, path, num_rows)
    records = _records(path, rows(), _read_labels(transcripts) if transcripts else None)
    return replace(rooted(path.parent, records, root.replace("\\", "/")), units=units)


def _find_root_line(path: Path) -> tuple[int, str, str] | None:
    """Its number, the root and the rows' delimiter. That is a tab, unless a spreadsheet has saved the file."""
    for delimiter in DELIMITERS:
        above: tuple[int, list[str]] = 0, []
        for number, cells in islice(_rows(path, delimiter), HEADER_LINES):
            if len(cells) in (2, 5) and is_number(cells[-1]) and (delimiter == "\t" or is_audio(cells[0])):
                return (above[0], above[1][0], delimiter) if len(above[1]) == 1 else None
            if any(map(is_audio, cells)):  # a row of some other table
                break
            above = number, cells
    return None


def _rows(path: Path, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    for number, line in read_lines(path):
        if line := line.strip(f" {delimiter}"):
            cells = split_cells(line, delimiter, True) if '"' in line else line.split(delimiter)
            if any(cells := [cell.strip() for cell in cells]):
                yield number, cells


def _require_lines(file: Path, manifest: Path, num_rows: int) -> None:
    num_lines = last_filled = 0
    for num_lines, line in read_lines(file):
        last_filled = num_lines if line.strip() else last_filled
    if not last_filled <= num_rows <= num_lines:
        raise UserError(f"{file} has {num_lines} lines for the {num_rows} rows of {manifest}. Give a line per row.")


def _read_labels(path: Path) -> Iterator[str]:
    spell = _spelling(path)
    return (spell(line).strip() for _, line in read_lines(path))


def _spelling(path: Path) -> Callable[[str], str]:
    """How a line becomes a transcript. Any kind of symbol may be in a `.ltr`, so the symbols themselves decide."""
    if path.suffix.lower() == ".wrd":
        return str
    symbols = [symbol for _, line in islice(read_lines(path), JUDGED_LINES) for symbol in line.split()]
    if any(symbol.startswith(WORD_START) for symbol in symbols):
        return lambda line: "".join(line.split()).replace(WORD_START, " ")
    if any(symbol.endswith("@@") for symbol in symbols):
        return lambda line: " ".join(line.split()).replace("@@ ", "")
    if path.suffix.lower() == ".ltr" and _are_letters(symbols):
        return lambda line: "".join(line.split()).replace(WORD_END, " ")
    return lambda line: " ".join(symbol for symbol in line.split() if symbol != WORD_END)


def _are_letters(symbols: list[str]) -> bool:
    """Letters come singly, and their words end in a bar unless their script has no spaces. Phones need not."""
    spoken = [symbol for symbol in symbols if symbol[0] not in "|<["]
    if sum(sum(map(str.isalpha, symbol)) > 1 for symbol in spoken) > len(spoken) / 10:
        return False
    return WORD_END in symbols or sum(unicodedata.category(symbol[0]) == "Lo" for symbol in spoken) > len(spoken) / 2


def _records(path: Path, rows: Iterator[tuple[int, list[str]]], texts: Iterator[str] | None) -> Iterator[Record]:
    for number, cells in rows:
        if len(cells) not in (2, 5) or not is_number(cells[-1]):
            raise line_error(path, number, "is not a path, a tab and a number of samples. Correct it.")
        text = next(texts) if texts else ""
        # AV-HuBERT's rows are id, video, audio, frames and samples.
        audio, id_ = (cells[2], cells[0]) if len(cells) == 5 else (cells[0], stem(cells[0]))
        if not audio:
            raise line_error(path, number, "names no audio file. Give one, or remove the line.")
        span = None
        archive, *place = audio.rsplit(":", 2)
        if archive.lower().endswith(".zip") and len(place) == 2 and all(part.isdecimal() for part in place):
            audio, id_, span = archive, audio, (int(place[0]), int(place[1]))
        video = cells[1] or None if len(cells) == 5 else None
        yield Record(audio, id_, text or None, id_is_given=len(cells) == 5, span=span, video=video)

"""fairseq manifests: a root folder, a row per file, and files beside them with a line per row."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.record import Listing, Record, stem
from hubert_lightning.system.text import line_error, read_lines


def is_fairseq(path: Path) -> bool:
    """Its first line is a folder, where a table has column names, and its rows end in a number of samples."""
    rows = [cells for _, cells in islice(_rows(path), 2)]
    return len(rows) == 2 and len(rows[0]) == 1 and len(rows[1]) in (2, 5) and rows[1][-1].isdecimal()


def open_fairseq(path: Path) -> Listing:
    _, (root,) = next(_rows(path))
    words, letters, units = (path.with_suffix(suffix) for suffix in (".wrd", ".ltr", ".km"))
    transcripts = next((file for file in (words, letters) if file.exists()), None)
    num_rows = sum(1 for _ in _rows(path)) - 1
    for file in transcripts, units:
        if file and file.exists():
            _require_lines(file, path, num_rows)
    return Listing(path.parent / root, _records(path, transcripts), units if units.exists() else None)


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in read_lines(path):
        if line.strip():
            yield number, [cell.strip() for cell in line.strip().split("\t")]


def _require_lines(file: Path, manifest: Path, num_rows: int) -> None:
    num_lines = last_filled = 0
    for num_lines, line in read_lines(file):
        last_filled = num_lines if line.strip() else last_filled
    if not last_filled <= num_rows <= num_lines:
        raise UserError(f"{file} has {num_lines} lines for the {num_rows} rows of {manifest}. Give a line per row.")


def _records(path: Path, transcripts: Path | None) -> Iterator[Record]:
    lines = read_lines(transcripts) if transcripts else None
    for number, cells in islice(_rows(path), 1, None):
        if len(cells) not in (2, 5) or not cells[-1].isdecimal():
            raise line_error(path, number, "is not a path, a tab and a number of samples. Correct it.")
        text = next(lines)[1] if lines else ""
        if transcripts and transcripts.suffix == ".ltr":
            text = text.replace(" ", "").replace("|", " ")
        # AV-HuBERT's rows are id, video, audio, frames and samples.
        audio, id_ = (cells[2], cells[0]) if len(cells) == 5 else (cells[0], stem(cells[0]))
        span = None
        archive, *place = audio.rsplit(":", 2)
        if archive.endswith(".zip") and len(place) == 2 and all(part.isdecimal() for part in place):
            audio, id_, span = archive, audio, (int(place[0]), int(place[1]))
        video = cells[1] or None if len(cells) == 5 else None
        yield Record(audio, id_, text.strip() or None, id_is_given=len(cells) == 5, span=span, video=video)

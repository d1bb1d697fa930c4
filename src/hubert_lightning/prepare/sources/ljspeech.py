"""LJSpeech's metadata.csv and the lists modelled on it: no header, and each row a clip's name and then its text."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from hubert_lightning.prepare.sources.manifests import DELIMITERS, HEADER_LINES, split_cells
from hubert_lightning.prepare.sources.record import Record, is_audio, name_unread, stem
from hubert_lightning.system.names import find_file
from hubert_lightning.system.text import line_error, read_lines

CLIPS = ("wavs/{}.wav", "wavs/{}.flac", "wavs/{}.mp3", "wav/{}.wav")
JUDGED_ROWS = 100


def read_ljspeech(path: Path) -> Iterator[Record] | None:
    """None if none of its first lines names a clip."""
    for number, line in islice(read_lines(path), HEADER_LINES):
        for delimiter in DELIMITERS:
            name, *rest = _cells(line, delimiter) or [""]
            if not rest:
                continue
            if delimiter == "|" and is_audio(name):
                in_wavs = not name.startswith("/") and find_file(path.parent / "wavs" / name)
                return _records(path, number, delimiter, "wavs/{}" if in_wavs else "{}")
            clips = (*CLIPS, "{}.wav") if delimiter == "|" else CLIPS
            if clip := next((clip for clip in clips if find_file(path.parent / clip.format(name))), None):
                return _records(path, number, delimiter, clip)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    """LJSpeech's own quotes are part of its text. Commas and semicolons come from a spreadsheet, which adds quotes."""
    quoted = delimiter in ",;" or line.startswith('"')
    cells = [cell.strip() for cell in split_cells(line, delimiter, quoted)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _records(path: Path, first_line: int, delimiter: str, clip: str) -> Iterator[Record]:
    def rows() -> Iterator[tuple[int, list[str]]]:
        for number, line in read_lines(path):
            cells = _cells(line, delimiter)
            # Above the first clip that is there, a name with digits in it is a clip that is missing, and no title.
            if cells and (number >= first_line or (len(cells) > 1 and re.fullmatch(r"\S*\d\S*", cells[0]))):
                yield number, cells

    titles = islice(read_lines(path), next(rows())[0] - 1)
    name_unread("Lines at the top", path, (repr(line[:40]) for _, line in titles if line.strip()))
    judged = [cells for _, cells in islice(rows(), JUDGED_ROWS)]
    width = max(map(len, judged))
    texts, speaker = _judge_columns(judged, width)
    name_unread("Columns", path, (str(place + 1) for place in range(1, width) if place not in (texts[-1], speaker)))
    for number, cells in rows():
        if len(cells) > width:
            fault = f"has {len(cells)} cells where earlier rows have {width}. Remove {delimiter!r} from its text."
            raise line_error(path, number, fault)
        cells += [""] * (width - len(cells))
        file = clip.format(cells[0].replace("\\", "/"))
        text = next((cells[place] for place in reversed(texts) if cells[place]), None)
        yield Record(file, stem(file), text, cells[speaker] or None if speaker else None)


def _judge_columns(rows: list[list[str]], width: int) -> tuple[list[int], int | None]:
    """The places of the texts, of which the last is the normalised one, and of any speaker."""
    columns = {place: [row[place] for row in rows if place < len(row)] for place in range(1, width)}
    lengths = {place: sum(map(len, column)) / len(column) for place, column in columns.items()}
    texts: list[int] = []
    speaker = None
    for place, column in columns.items():
        if lengths[place] >= max(lengths.values()) / 2:
            if not (
                texts and _is_latin(column) and not _is_latin(columns[texts[-1]])
            ):  # a translation or a romanisation
                texts.append(place)
        elif len(set(column)) == len(column) and any(" " in cell for cell in column):  # speakers' full names repeat
            texts.insert(0, place)
        elif not any(re.fullmatch(r"\d+[.,]\d+", cell) for cell in column):  # not a duration
            speaker = speaker or place
    return texts, speaker


def _is_latin(column: list[str]) -> bool:
    letters = [each for cell in column for each in cell if each.isalpha()]
    return 2 * sum(unicodedata.name(each, "").startswith("LATIN") for each in letters) >= len(letters)

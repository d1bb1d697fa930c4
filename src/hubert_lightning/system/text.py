"""Reading the lines, tables and times in users' text files."""

import gzip
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from hubert_lightning.errors import UserError

MAX_LINE_CHARACTERS = 1_000_000


def open_text(path: Path) -> IO[str]:
    if path.suffix.lower() == ".gz":
        return gzip.open(path, "rt", encoding="utf-8-sig")
    return path.open(encoding="utf-8-sig")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Every line with its number, and without its ending. A file named *.gz is decompressed."""
    try:
        with open_text(path) as file:
            number = 0
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                line = line.removesuffix("\n")
                if len(line) > MAX_LINE_CHARACTERS:
                    raise line_error(path, number, f"is over {MAX_LINE_CHARACTERS:,} characters. Give a row per line.")
                if "\0" in line:
                    raise line_error(path, number, "holds a NUL character. Save the file as plain UTF-8 text.")
                yield number, line
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_keyed_lines(path: Path) -> dict[str, str]:
    """Lines of a key, white space and a value, as Kaldi and LibriSpeech write them."""
    values: dict[str, str] = {}
    for number, line in read_lines(path):
        if words := line.strip().split(maxsplit=1):
            if words[0] in values:
                raise line_error(path, number, f"repeats the id {words[0]}. Keep one line for it.")
            values[words[0]] = words[1] if len(words) > 1 else ""
    return values


def split_fields(line: str, separator: str | None) -> list[str]:
    """Without the spaces and quotes that a spreadsheet adds. A field that is nothing else stays as it is."""
    return [field.strip().strip('"') or field for field in line.split(separator)]


def parse_times(start: str | None, end: str | None) -> tuple[float, float | None]:
    """Raises a ValueError whose message completes "line N ..."."""
    first, last = parse_seconds(start) if start else 0.0, parse_seconds(end) if end else None
    if last is not None and last <= first:
        raise ValueError(f"ends at {end}, which is not after its start at {first:g}. Correct the times.")
    return first, last


def parse_seconds(value: str) -> float:
    if "," in value and re.fullmatch(r"[1-9]\d{0,2},\d{3}", value):
        raise ValueError(f"has the time {value}, whose comma may mark decimals or thousands. Use a decimal point.")
    try:
        seconds = float(value.replace(",", "."))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise ValueError(f"has the time {value[:40]!r}. Give a number of seconds, such as 12.5.")
    return seconds


def is_number(value: str) -> bool:
    """Also as a spreadsheet writes one."""
    return value.isdecimal() or re.fullmatch(r"-?[.,]?\d[\d.,\s]*([eE][-+]?\d+)?", value) is not None


def line_error(path: Path, number: int, fault: str) -> UserError:
    return UserError(f"{path} line {number} {fault}")

"""Phone times from a CTM file or Praat TextGrids."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SHORT_RATE
from hubert_lightning.system.files import fingerprint
from hubert_lightning.system.text import line_error, parse_seconds, read_lines

UNALIGNED = -1
MAX_SECONDS = 24 * 3600
MAX_OVERRUN_SECONDS = 1.0
SILENCE = "SIL"
PHONE_TIERS = ("phones", "phone", "phonemes", "phoneme", "phn")
CTM_COLUMNS = "id channel start duration phone"

Interval = tuple[str, float, float, str]  # utterance, start, end, phone


@dataclass(frozen=True)
class Alignments:
    phones: list[str]
    spans: dict[str, np.ndarray]
    """By utterance, (phones, 3): the first 10 ms frame, the one after the last, and the phone's place in `phones`."""

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.phones, {utterance: rows.tolist() for utterance, rows in self.spans.items()}])

    def frames(self, utterance: str, length: int) -> np.ndarray:
        """(length,) the phone of each 10 ms frame, or UNALIGNED."""
        frames = np.full(length, UNALIGNED)
        for start, end, phone in self.spans[utterance].tolist():
            frames[start:end] = phone
        return frames


def read_alignments(path: Path) -> Alignments:
    """`path` is a CTM file, a TextGrid, or a folder of TextGrids named after their utterances."""
    path = Path(path)
    is_ctm = not path.is_dir() and path.suffix.lower() != ".textgrid"
    numbers: dict[str, int] = {}
    spans = defaultdict(list)
    for utterance, start, end, phone in _read_ctm(path) if is_ctm else _read_textgrids(path):
        # ARPAbet's stress digits and Kaldi's marks for a phone's place in its word are not part of the phone.
        phone = re.sub(r"^([A-Z]{2})[012]$", r"\1", re.sub(r"(?<=.)_[BEIS]$", "", phone))
        number = numbers.setdefault(phone, len(numbers))
        spans[utterance].append((round(start * SHORT_RATE), round(end * SHORT_RATE), number))
    if len(numbers) < 2:
        raise UserError(f"{path} holds fewer than two phones. Give a CTM file ({CTM_COLUMNS}) or TextGrids.")
    alignments = Alignments(list(numbers), {utterance: np.array(sorted(rows)) for utterance, rows in spans.items()})
    for utterance, rows in alignments.spans.items():
        if (rows[:-1, 1] - rows[1:, 0] > 2).any():  # rounding alone gives an overlap of a frame or two
            raise UserError(f"{path} has overlapping phones in {utterance}. The columns of a CTM are: {CTM_COLUMNS}.")
    return alignments


def overrun_error(utterance: str, aligned: float, heard: float) -> UserError:
    return UserError(
        f"The phones of {utterance} run to {aligned:.1f} s, but its audio ends at {heard:.1f} s. "
        "Give times in seconds from the start of each utterance."
    )


def _read_ctm(path: Path) -> Iterator[Interval]:
    begun, headings = False, 0
    for number, line in read_lines(path):
        if not line.strip(" \t;,") or line.startswith(";;"):
            continue
        fields = _ctm_fields(line.strip())
        try:
            if len(fields) not in (5, 6):  # a sixth is the confidence
                raise ValueError(f"has {len(fields)} fields. A CTM line is: {CTM_COLUMNS}.")
            start, duration = map(parse_seconds, fields[2:4])
            if start + duration > MAX_SECONDS:
                raise ValueError("lies beyond 24 hours. Give the times in seconds.")
        except ValueError as fault:
            headings += 1
            if begun or headings > 3 or sum(bool(re.fullmatch(r"[-\d.,]+", field)) for field in fields) > 1:
                raise line_error(path, number, str(fault)) from None
            continue  # a title or a header
        begun = True
        yield fields[0], start, start + duration, fields[4]


def _ctm_fields(line: str) -> list[str]:
    """White space is the standard. A spreadsheet saves tabs, semicolons or commas, and then an id may hold spaces."""
    for separator in ("\t", ";", None, ","):
        fields = [field.strip().strip('"') or field for field in line.rstrip(separator).split(separator)]
        if len(fields) in (5, 6):
            return fields
    return line.split()


def _read_textgrids(path: Path) -> Iterator[Interval]:
    from praatio import textgrid

    files = (
        [file for file in sorted(path.rglob("[!.]*")) if file.suffix.lower() == ".textgrid"]
        if path.is_dir()
        else [path]
    )
    for file in files:
        try:
            grid = textgrid.openTextgrid(str(file), includeEmptyIntervals=True, reportingMode="silence")
        except Exception as error:  # the parser raises many kinds
            raise UserError(f"{file} cannot be read as a TextGrid: {error}") from None
        tiers = [tier for tier in grid.tiers if isinstance(tier, textgrid.IntervalTier)]
        named = [tier for tier in tiers if tier.name.lower().rsplit(" - ", 1)[-1] in PHONE_TIERS]
        if len(named) != 1:
            raise UserError(f"{file} has the tiers {list(grid.tierNames)}. Exactly one must be named `phones`.")
        for start, end, phone in named[0].entries:
            yield file.stem, start, end, phone or SILENCE

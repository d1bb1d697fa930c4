"""Phone times from a CTM file, Praat TextGrids or TIMIT's .phn files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.phone_files import find_phone_files, read_phone_file
from hubert_lightning.frames import SHORT_RATE
from hubert_lightning.prepare.sources.record import is_audio, without_audio_suffix
from hubert_lightning.system.files import fingerprint
from hubert_lightning.system.names import composed
from hubert_lightning.system.text import line_error, parse_seconds, read_lines, split_fields

UNALIGNED = -1
MAX_SECONDS = 24 * 3600
MAX_OVERRUN_SECONDS = 1.0
CTM_COLUMNS = "id channel start duration phone"

Interval = tuple[str, float, float, str]  # utterance, start, end, phone


@dataclass(frozen=True)
class Alignments:
    phones: list[str]
    spans: dict[str, np.ndarray]
    """By utterance, (phones, 3): the first 10 ms frame, the one after the last, and the phone's place in `phones`."""
    files: dict[str, str] = field(default_factory=dict)
    """For an utterance that has a file of its own, the file's path in `folder`, without its extension."""
    folder: str = ""

    @property
    def fingerprint(self) -> str:
        return fingerprint([self.phones, {utterance: rows.tolist() for utterance, rows in self.spans.items()}])

    def name_of(self, id_: str) -> str | None:
        """The utterance here that a corpus's id stands for, if there is just one.

        Files with the same name get their paths as ids, so `ann/take1.flac` is `ann/take1.TextGrid`. One of the two
        paths must end with the other.
        """
        if id_ in self.spans:
            return id_
        by_ending, by_path = self._by_path
        parts = _without_extension(id_).split("/")
        if len(parts) == 1 and is_audio(id_):  # it lies at the top of its source, and has a namesake below
            return by_path.get(parts[0])
        if name := by_ending.get("/".join(parts)):
            return name
        endings = ("/".join(parts[depth:]) for depth in range(1, len(parts) - 1))
        return next((by_path[ending] for ending in endings if ending in by_path), None)

    def under(self, ids: Iterable[str]) -> "Alignments":
        """The same times, also under those of a source's ids that stand for them."""
        spans = dict(self.spans)
        for id_ in ids:
            if name := self.name_of(id_):
                spans[id_] = self.spans[name]
        return Alignments(self.phones, spans)

    @cached_property
    def _by_path(self) -> tuple[dict[str, str | None], dict[str, str]]:
        """The utterances by each ending of their full paths, with None where several share it, and by their paths."""
        by_ending: dict[str, str | None] = {}
        by_path = {}
        for name in self.spans:
            path = _without_extension(self.files.get(name, name))
            by_path[path] = name
            parts = composed(f"{self.folder}/{path}" if name in self.files else path).split("/")
            for ending in ("/".join(parts[depth:]) for depth in range(len(parts))):
                by_ending[ending] = None if ending in by_ending else name
        return by_ending, by_path

    def frames(self, utterance: str, length: int) -> np.ndarray:
        """(length,) the phone of each 10 ms frame, or UNALIGNED."""
        frames = np.full(length, UNALIGNED)
        for start, end, phone in self.spans[utterance].tolist():
            frames[start:end] = phone
        return frames


def _without_extension(name: str) -> str:
    return composed(without_audio_suffix(name))


def read_alignments(path: Path, tier: str | None = None) -> Alignments:
    """`path` is a CTM file, a TextGrid or .phn file, or a folder of either. `tier` names the TextGrids' phones."""
    path = Path(path)
    files = find_phone_files(path)
    if tier and not any(file.suffix.lower() == ".textgrid" for file in files.values()):
        raise UserError(f"{path} holds no TextGrids, so there is no tier {tier} to read. Leave out --phone-tier.")
    intervals = _read_ctm(path) if not files and not path.is_dir() else _read_files(files, tier)
    numbers: dict[str, int] = {}
    spans = defaultdict(list)
    for utterance, start, end, phone in intervals:
        # ARPAbet's stress digits and Kaldi's marks for a phone's place in its word are not part of the phone.
        phone = re.sub(r"^([A-Z]{2})[012]$", r"\1", re.sub(r"(?<=.)_[BEIS]$", "", phone))
        number = numbers.setdefault(phone, len(numbers))
        spans[utterance].append((round(start * SHORT_RATE), round(end * SHORT_RATE), number))
    if len(numbers) < 2:
        raise UserError(
            f"{path} holds fewer than two phones. Give a CTM file ({CTM_COLUMNS}), TextGrids or .phn files."
        )
    arrays = {utterance: np.array(sorted(rows)) for utterance, rows in spans.items()}
    folder = path if path.is_dir() else path.parent
    places = {name: str(file.relative_to(folder).with_suffix("")) for name, file in files.items()}
    alignments = Alignments(list(numbers), arrays, places, str(folder.resolve()))
    for utterance, rows in alignments.spans.items():
        if (rows[:-1, 1] - rows[1:, 0] > 2).any():  # rounding alone gives an overlap of a frame or two
            raise UserError(f"{path} has overlapping phones in {utterance}. The columns of a CTM are: {CTM_COLUMNS}.")
    return alignments


def require_phones_for_tier(phones: Path | None, tier: str | None) -> None:
    if tier and not phones:
        raise UserError("--phone-tier names a tier of the TextGrids given as --phones, and none are given.")


def _read_files(files: dict[str, Path], tier: str | None) -> Iterator[Interval]:
    for name, file in files.items():
        for start, end, phone in read_phone_file(file, tier):
            yield name, start, end, phone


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
        fields = split_fields(line.rstrip(separator), separator)
        if len(fields) in (5, 6):
            return fields
    return line.split()

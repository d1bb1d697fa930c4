"""Files that each hold one recording's phones: Praat TextGrids, and TIMIT's .phn."""

import logging
import re
from collections import Counter
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.folder import walk
from hubert_lightning.prepare.sources.record import read_header
from hubert_lightning.prepare.sources.transcripts import TIMIT_RATE
from hubert_lightning.system.names import find_file
from hubert_lightning.system.text import line_error, read_lines

log = logging.getLogger(__name__)

SUFFIXES = (".textgrid", ".phn")
SILENCE = "SIL"
PAUSES = ("", "sil", "sp", "<p:>", "<p>", "h#", "pau", "<sil>")
TIER_NAMES = ("phones", "phone", "phonemes", "phoneme", "phn"), ("mau",)  # in order of preference

Phone = tuple[float, float, str]  # start, end and label


def find_phone_files(path: Path) -> dict[str, Path]:
    """By their names or, where several share one, by their paths."""
    if not path.is_dir():
        return {path.stem: path} if path.suffix.lower() in SUFFIXES else {}
    found = sorted(path / folder / name for folder, names in walk(path) for name in names)
    grids, others = ([file for file in found if file.suffix.lower() == suffix] for suffix in SUFFIXES)
    if grids and others:
        log.info("%s has TextGrids, so its %d .phn files are not read", path, len(others))
    counts = Counter(file.stem for file in grids or others)
    files: dict[str, Path] = {}
    for file in grids or others:
        name = file.stem if counts[file.stem] == 1 else str(file.relative_to(path).with_suffix(""))
        if name in files:
            raise UserError(f"Both {files[name]} and {file} give the phones of {name}. Move one away.")
        files[name] = file
    return files


def read_phone_file(file: Path, tier: str | None) -> list[Phone]:
    return _read_phn(file) if file.suffix.lower() == ".phn" else _read_textgrid(file, tier)


def _read_phn(file: Path) -> list[Phone]:
    """Its times count samples: at 16 kHz as in TIMIT, or at the rate of the audio beside it if that fits better."""
    rows = []
    for number, line in read_lines(file):
        cells = re.split(r"[\s,;]+", line.strip(" \t,;"), maxsplit=2)
        if len(cells) == 3 and cells[0].isdecimal() and cells[1].isdecimal() and int(cells[0]) <= int(cells[1]):
            rows.append((int(cells[0]), int(cells[1]), cells[2]))
        elif any(cells) and (rows or number > 3 or re.fullmatch(r"[\d.]+", cells[0])):  # a title may stand above
            raise line_error(file, number, "is not a first sample, a last sample and a phone. Correct it.")
    rate = TIMIT_RATE
    beside = (find_file(file.with_suffix(suffix)) for suffix in (".wav", ".sph", ".flac"))
    if rows and (audio := next(filter(None, beside), None)) and (header := read_header(audio)).rate:
        rate = min((header.rate, TIMIT_RATE), key=lambda rate: abs(rows[-1][1] / rate - header.seconds))
    return [(first / rate, last / rate, phone) for first, last, phone in rows]


def _read_textgrid(file: Path, wanted: str | None) -> list[Phone]:
    from praatio import textgrid

    try:
        grid = textgrid.openTextgrid(str(file), includeEmptyIntervals=True, reportingMode="silence")
    except Exception as error:  # the parser raises many kinds
        raise UserError(f"{file} cannot be read as a TextGrid: {error}") from None
    tiers = {tier.name: tier.entries for tier in grid.tiers if isinstance(tier, textgrid.IntervalTier)}
    if not (names := _phone_tiers(list(tiers), wanted)):
        fault = f"None is {wanted}" if wanted else "No one of them is `phones` or `MAU`"
        raise UserError(f"{file} has the tiers {list(tiers)}. {fault}. Name the tier of phones with --phone-tier.")
    phones = _merged([tiers[name] for name in names]) if len(names) > 1 else tiers[names[0]]
    return [(start, end, SILENCE if label in ("", "<p:>") else label) for start, end, label in phones]


def _phone_tiers(names: list[str], wanted: str | None) -> list[str]:
    """One tier, or one for each speaker, as in `ann - phones`, `ann_phones` or `phones@ann`."""
    if wanted in names:
        return [str(wanted)]
    for kinds in [(wanted.lower(),)] if wanted else TIER_NAMES:
        for form in (r"(.+ - )?{0}", r"(?!ort-|kan-).+[-_ ]{0}|{0}@.+"):
            found = [
                [name for name in names if re.fullmatch(form.format(re.escape(kind)), name.strip().lower())]
                for kind in kinds
            ]
            if found := list(filter(None, found)):
                return found[0] if len(found) == 1 else []
    return []


def _merged(tiers: list[list[Phone]]) -> list[Phone]:
    """Whichever speaker is speaking gives the phone. Where several are at once there is none, and nothing is scored."""
    edges = sorted({time for tier in tiers for start, end, _ in tier for time in (start, end)})
    starts = [np.array([start for start, _, _ in tier]) for tier in tiers]

    def heard(span: tuple[float, float]) -> Phone | None:
        middle = sum(span) / 2
        latest = (tier[own.searchsorted(middle) - 1] for tier, own in zip(tiers, starts, strict=True) if tier)
        current = [phone for phone in latest if phone[0] <= middle <= phone[1]]
        spoken = [phone for phone in current if phone[2].lower() not in PAUSES]
        if len(spoken) > 1 or not current:
            return None
        return spoken[0] if spoken else max(current, key=lambda pause: bool(pause[2]))

    merged = []
    for phone, group in groupby(pairwise(edges), heard):
        spans = list(group)
        if phone:
            merged.append((spans[0][0], spans[-1][1], phone[2]))
    return merged

"""A folder tree of audio, with any transcripts beside it."""

import logging
import os
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.record import Record, is_audio, is_litter, stem
from hubert_lightning.system.text import read_keyed_lines, read_lines

log = logging.getLogger(__name__)

OUR_FILES = {"corpus.json", "labels.json", ".receipts"}
SYSTEM_FOLDER = "lost+found"  # at the top of a disk, and for root alone
TRANSCRIPT_SUFFIXES = (".normalized.txt", ".txt", ".lab")


def walk(root: Path, folder: str = "", seen: set[tuple[int, int]] | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each folder, as a prefix relative to `root`, with its files' names in order. Links are followed, once."""
    seen = set() if seen is None else seen
    try:
        status = (root / folder).stat()
        if (status.st_dev, status.st_ino) in seen:
            return
        seen.add((status.st_dev, status.st_ino))
        with os.scandir(root / folder) as scan:
            is_folder = {entry.name: entry.is_dir() for entry in scan}
    except OSError as error:
        if Path(folder).name == SYSTEM_FOLDER:
            _pass_over(root / folder, error.strerror)
            return
        # Any other may hold audio, and how much cannot be known.
        remedy = "Make it readable, or list the files that you want in a manifest."
        raise UserError(f"Cannot list {root / folder}: {error.strerror}. {remedy}") from None
    if folder and OUR_FILES & is_folder.keys() and not any(map(is_audio, is_folder)):
        return  # a corpus or labels that were written inside the source
    names = sorted(name for name in is_folder if not is_litter(name))
    yield folder, [name for name in names if not is_folder[name]]
    for name in names:
        if is_folder[name]:
            yield from walk(root, f"{folder}{name}/", seen)


@cache  # a source is walked several times
def _pass_over(folder: Path, reason: str | None) -> None:
    log.warning("Passing over %s: %s.", folder, reason)


def read_folder(root: Path) -> Iterator[Record]:
    others: Counter[str] = Counter()
    for folder, names in walk(root):
        present = set(names)
        chapters: dict[str, str] = {}
        for name in names:
            if name.endswith(".trans.txt"):
                chapters |= read_keyed_lines(root / folder / name)
        for name in names:
            id_ = stem(name)
            if not is_audio(name):
                others[Path(name).suffix.lower() or name] += not name.endswith(TRANSCRIPT_SUFFIXES)
            elif id_ in chapters:  # LibriSpeech ids are speaker-chapter-utterance
                speaker = id_.partition("-")[0] if id_.count("-") == 2 else None
                yield Record(folder + name, id_, chapters[id_] or None, speaker)
            else:
                beside = next((id_ + suffix for suffix in TRANSCRIPT_SUFFIXES if id_ + suffix in present), None)
                yield Record(folder + name, id_, _read_transcript(root / folder / beside) if beside else None)
    if +others:
        kinds = ", ".join(f"{count} {suffix}" for suffix, count in (+others).most_common(5))
        log.info("Files in %s that are neither audio nor transcripts, and are not read: %s", root, kinds)


def _read_transcript(path: Path) -> str | None:
    return " ".join(line.strip() for _, line in read_lines(path) if line.strip()) or None

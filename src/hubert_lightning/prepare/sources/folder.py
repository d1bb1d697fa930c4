"""A folder tree of audio, with any transcripts or metadata in it."""

import logging
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.prepare.sources.hugging_face import read_tables
from hubert_lightning.prepare.sources.ljspeech import read_ljspeech
from hubert_lightning.prepare.sources.manifests import HEADER_LINES, find_header, read_json_lines, read_table
from hubert_lightning.prepare.sources.record import Record, is_audio, is_litter
from hubert_lightning.prepare.sources.transcripts import Transcripts
from hubert_lightning.system.names import plain_file_name
from hubert_lightning.system.text import read_lines

log = logging.getLogger(__name__)

OUR_FILES = {"corpus.json", "labels.json", ".receipts"}
SYSTEM_FOLDER = "lost+found"  # at the top of a disk, and for root alone
METADATA_NAMES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")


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


def read_folder(root: Path, only: list[str] | None = None) -> Iterator[Record]:
    """With `only`, just those files at its top, each with the transcript or the turns that it has there."""
    listed: dict[str, list[Record]] = defaultdict(list)  # by metadata files, and not yet met
    unread = UnreadFiles()
    has_metadata, unlisted = False, []
    for folder, names in walk(root):
        transcripts = Transcripts(root, folder, names)
        for name in names:
            if name.lower() in METADATA_NAMES and (rows := _read_metadata(root / folder / name)):
                has_metadata = True
                transcripts.unread.discard(name)
                for record in rows:
                    path = posixpath.normpath(posixpath.join(folder, record.path))
                    for absolute in (root.absolute(), root.resolve()) if path.startswith("/") else ():
                        path = path.removeprefix(f"{absolute}/")
                    listed[plain_file_name(path)].append(record._replace(path=path))
        for name in filter(is_audio, names) if only is None else only:
            if has_metadata and (own := listed.pop(plain_file_name(folder + name), None)):
                yield from (record._replace(path=folder + name) for record in own)
                continue
            if has_metadata:
                unlisted.append(folder + name)
            yield from transcripts.records(name)
        if only is not None:
            return
        unread.add(folder, sorted(transcripts.unread))
    for records in listed.values():  # their files are elsewhere, or missing
        yield from records
    if unlisted:
        log.info("%d files in %s, such as %s, are in no metadata, and are read too", len(unlisted), root, unlisted[0])
    unread.name(root)


def _read_metadata(path: Path) -> Iterator[Record] | None:
    """The rows of an audiofolder's metadata, which has a `file_name`, or of LJSpeech's. None for any other file."""
    if path.suffix.lower() == ".parquet":
        from pyarrow import ArrowException, parquet

        with suppress(ArrowException, OSError):
            if "file_name" in " ".join(parquet.read_schema(path).names):
                return read_tables(path.parent, [path.name])
        return None
    opening = " ".join(line for _, line in islice(read_lines(path), HEADER_LINES))
    has_file_names = "filename" in opening.lower().replace("_", "").replace(" ", "")
    if path.suffix.lower() == ".jsonl":
        return read_json_lines(path) if has_file_names else None
    if find_header(path):
        return read_table(path) if has_file_names else None
    return read_ljspeech(path)


class UnreadFiles:
    """Counts them by their extensions."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}

    def add(self, folder: str, names: list[str]) -> None:
        for name in names:
            kind = name.rpartition(".")[2].lower() if "." in name else ""
            self._counts[kind] += 1
            self._examples.setdefault(kind, folder + name)

    def name(self, root: Path) -> None:
        kinds = []
        for kind, count in self._counts.most_common():
            kinds.append(self._examples[kind] if count == 1 else f"{self._examples[kind]} and {count - 1} like it")
        if kinds:
            log.info(
                "Files in %s that are not read: %s. To read a manifest, or transcripts with times that lie apart from "
                "their audio, give it or their folder as the source.",
                root,
                ", ".join(kinds),
            )

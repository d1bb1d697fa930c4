"""One pass over a source: its records on disk, their fingerprint, and which shard takes which."""

import hashlib
import json
import math
import os
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.media.decoders import BadAudio, SndfileDecoder, open_decoder
from hubert_lightning.prepare.runs import Runs
from hubert_lightning.prepare.sources import open_source
from hubert_lightning.prepare.sources.hugging_face import is_table
from hubert_lightning.prepare.sources.record import Record, stem
from hubert_lightning.system.disk_list import DiskList
from hubert_lightning.system.files import fingerprint
from hubert_lightning.system.names import find_file

PROBES = 64
MAX_SHARD_SECONDS = 3 * 3600
LARGE_FILE_BYTES = 1 << 22  # smaller files are not opened to see whether they are long
SECTION_SECONDS = 120
MAX_RECORDING_HOURS = 100
MAX_UTTERANCE_SECONDS = 600
MEASURED_FILES = 1000
PROBED_RUNS, MEASURED_RUNS = 4, 16
BATCH = 256  # part of the fingerprint


@dataclass(frozen=True)
class Entry:
    """A record, or one of the sections into which a long recording is divided so that shards can share it."""

    record: Record
    number: int
    section: int
    num_sections: int
    stamp: int
    opens_file: bool
    """Whether it is the first of all the entries that read its file."""


@contextmanager
def open_catalog(
    source: Path, max_seconds: float = 0.0, language: str | None = None, transcripts: bool = True
) -> Iterator["Catalog"]:
    with DiskList() as rows:
        yield Catalog(Path(source), rows, max_seconds, language, transcripts)


class Catalog:
    def __init__(
        self, source: Path, rows: DiskList, max_seconds: float, language: str | None, transcripts: bool
    ) -> None:
        listing = open_source(source)
        self.source, self.root, self.units = source, listing.root, listing.units
        self._rows, self._language, self._transcripts = rows, language, transcripts
        self._section_seconds = max(SECTION_SECONDS, 3 * max_seconds)
        self._sizes = array("q")  # -1 for a missing file
        self.has_transcripts = self._has_untranscribed = self.has_video_files = self.has_cells = False
        self.left_out: list[int] = []
        self._runs = Runs()
        languages: set[str | None] = set()
        hashes, files, stamps = array("q"), array("q"), array("q")
        digest, selection = hashlib.sha256(), hashlib.sha256()
        for batch in _batches(listing.records, self.root):
            records = [record for record, _, _ in batch]
            first = len(rows)
            for record, size, stamp in batch:
                self._runs.note(len(rows), record, self.root)
                rows.append(record[:])
                self._sizes.append(size)
                stamps.append(stamp)
            files.extend([hash((record.path, record.span, record.cell, record.video)) for record in records])
            hashes.extend([hash(record.id) for record in records])
            languages.update([record.language for record in records])
            self.has_transcripts |= any(record.text for record in records)
            self._has_untranscribed |= not all(record.text for record in records)
            self.has_video_files |= any(record.video for record in records)
            self.has_cells |= any(record.cell for record in records)
            # Paths are left out, so that the data may move.
            facts = [(record.path.rpartition("/")[2], record[1:7]) for record in records]
            digest.update(json.dumps([facts, self._sizes[first:].tolist()]).encode())
            selection.update(json.dumps([(record.channels, record.duration) for record in records]).encode())
        if not len(self):
            raise UserError(f"{source} holds no audio. Give a folder with audio files in it, or a manifest with rows.")
        self.fingerprint = digest.hexdigest()[:16]
        """Of the rows, names and sizes. `contents.py` compares what the files hold."""
        self.selection = selection.hexdigest()[:16]
        """Of the rows' channels and durations, which corpora from release 0.3.0 do not record."""
        self.sizes, self.id_hashes, self._files, self._stamps = (
            np.frombuffer(each, np.int64) for each in (self._sizes, hashes, files, stamps)
        )
        self.languages = sorted({name or language or "" for name in languages})
        self._shared_ids: set[str] = set()
        self._settle_ids(self.id_hashes)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Record:
        record = Record(*self._rows[number])
        if record.id in self._shared_ids and not record.id_is_given:
            # The id is a key in an archive, or a file's name followed by any times.
            rest = f"/{record.id}" if record.span else record.id.removeprefix(stem(record.path))
            if is_table(record.path):  # all of whose rows may have one name
                rest = f"/{number}"
            record = record._replace(id=record.path + rest)
        text = record.text if self._transcripts else None
        return record._replace(text=text, language=record.language or self._language)

    @property
    def may_be_cut(self) -> bool:
        """Whether any record has neither a transcript nor units to keep it whole."""
        return not self.units and (self._has_untranscribed or not self._transcripts)

    @property
    def has_runs(self) -> bool:
        """Whether its records must be read in their order to be read quickly."""
        return bool(self._runs)

    def fingerprint_without(self, numbers: Sequence[int]) -> str:
        return fingerprint([self.fingerprint, sorted(set(numbers))]) if numbers else self.fingerprint

    def stamps(self, video: bool = False) -> np.ndarray:
        """For each record, a number that changes whenever its file is written to or replaced."""
        return self._stamps_with_video if video and self.has_video_files else self._stamps

    @cached_property
    def firsts(self) -> np.ndarray:
        """For each record, the first that reads the same file and is not left out."""
        files = self._files.copy()
        files[self.left_out] = 0
        _, firsts, places = np.unique(files, return_index=True, return_inverse=True)
        return firsts[places]

    def named(self, id_: str) -> list[int]:
        """The records that the source gives this id, before any that share one are told apart."""
        order, hashes = self._by_id
        return order[hashes.searchsorted(hash(id_)) : hashes.searchsorted(hash(id_), "right")].tolist()

    def measure(self, numbers: np.ndarray) -> Iterator[tuple[Record, float, float]]:
        """A sample of these records, each with its seconds and the number of records that it stands for.

        Half is drawn by size, so that a few long recordings among many clips are not missed.
        """
        total, numbers = len(numbers), self._runs.few(numbers, MEASURED_RUNS)
        chances = np.ones(len(numbers))
        if len(numbers) > MEASURED_FILES:
            sizes = self.sizes[numbers].clip(1)
            chances = (MEASURED_FILES / 2 * (1 / len(numbers) + sizes / sizes.sum())).clip(max=1)
        for place in np.flatnonzero(np.diff(np.floor(chances.cumsum() + 0.5), prepend=0)).tolist():
            record = self[int(numbers[place])]
            with suppress(BadAudio, OSError):
                yield record, stated_seconds(record, self.root), total / len(numbers) / chances[place]

    def require_files(self, max_missing_share: float) -> None:
        missing = np.flatnonzero(self.sizes < 0)
        if len(missing) > max_missing_share * len(self):
            raise UserError(
                f"{len(missing)} of the {len(self)} files in {self.source} are missing, such as "
                f"{self.root / self[missing[0]].path}. Correct the paths; relative ones start from {self.root}."
            )

    @cached_property
    def probes(self) -> list[int]:
        """The few records by which the whole source is judged."""
        chosen = self._runs.few(_shuffled(len(self)), PROBED_RUNS)[:PROBES].tolist()
        return sorted(chosen) if self._runs else chosen

    @cached_property
    def seconds(self) -> float:
        """Estimated from the headers of a few files, scaled by size when they are whole files."""
        sizes = self.sizes.clip(0)
        probed, probed_bytes, faults, segments = [], 0, [], False
        for number in self.probes:
            record = self[number]
            try:
                probed.append(stated_seconds(record, self.root))
            except (BadAudio, OSError) as error:
                faults.append(f"{self.root / record.path}: {error}")
                continue
            probed_bytes += int(sizes[number])
            segments |= record.start is not None
        if not probed:
            raise UserError(f"None of the {len(faults)} files tried is usable, such as {faults[0]}. Check the source.")
        return sum(probed) * (len(self) / len(probed) if segments else int(sizes.sum()) / probed_bytes)

    @cached_property
    def num_shards(self) -> int:
        """Shards hold 2 minutes each of a 5-minute corpus, 14 minutes of 4 hours, and 3 hours of a large one."""
        wanted = math.ceil(max(math.sqrt(self.seconds) / 7, self.seconds / MAX_SHARD_SECONDS))
        return max(1, min(wanted, len(self._order)))

    def entries(self, shard: int, video: bool) -> list[Entry]:
        if self._runs:
            places = self._order[
                len(self._order) * shard // self.num_shards : len(self._order) * (shard + 1) // self.num_shards
            ]
        else:
            places = self._order[shard :: self.num_shards]
        numbers = np.searchsorted(self._first_sections, places, side="right") - 1
        sections, counts = (
            places - self._first_sections[numbers],
            np.diff(self._first_sections[[numbers, numbers + 1]].T),
        )
        rows = np.column_stack([numbers, sections, counts, self.stamps(video)[numbers], self.firsts[numbers]]).tolist()
        return [
            Entry(self[number], number, section, count, stamp, opens_file=number == first and not section)
            for number, section, count, stamp, first in rows
        ]

    @cached_property
    def _stamps_with_video(self) -> np.ndarray:
        videos = (Record(*self._rows[number]).video for number in range(len(self)))
        own = (_size_and_stamp(os.path.join(self.root, video))[1] if video else 0 for video in videos)  # noqa: PTH118
        return np.fromiter(map(hash, zip(self._stamps.tolist(), own, strict=True)), np.int64)

    @cached_property
    def _by_id(self) -> tuple[np.ndarray, np.ndarray]:
        order = self.id_hashes.argsort()
        return order, self.id_hashes[order]

    @cached_property
    def _order(self) -> np.ndarray:
        order = _shuffled(int(self._first_sections[-1]))
        if not self._runs:
            return order
        # A run takes the place of its first section, and keeps its own order.
        runs = self._runs.of(np.arange(len(self))).repeat(np.diff(self._first_sections))
        return order[runs.searchsorted(runs)].argsort(kind="stable")

    @cached_property
    def _first_sections(self) -> np.ndarray:
        """(records + 1,) sections before each record."""
        counts = np.ones(len(self), np.int64)
        for number in np.flatnonzero(self.sizes > LARGE_FILE_BYTES).tolist():
            record = Record(*self._rows[number])
            if self.units or record.start is not None or record.span or record.cell:
                continue
            longest_whole = MAX_UTTERANCE_SECONDS if record.text and self._transcripts else 0
            # A bad file is reported by the shard that gets it. Only libsndfile seeks both quickly and exactly.
            with suppress(BadAudio), open_decoder(record.audio(self.root)) as decoder:
                if (
                    isinstance(decoder, SndfileDecoder)
                    and decoder.end is None
                    and longest_whole < decoder.seconds <= MAX_RECORDING_HOURS * 3600
                ):
                    counts[number] = max(1, decoder.seconds // self._section_seconds)
        counts[self.left_out] = 0
        return np.concatenate([[0], counts.cumsum()])

    def _settle_ids(self, hashes: np.ndarray) -> None:
        ordered = np.sort(hashes)
        suspects = np.flatnonzero(np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]]))

        def repeated_ids() -> list[str]:
            return [
                id_ for id_, count in Counter(self[number].id for number in map(int, suspects)).items() if count > 1
            ]

        self._shared_ids = set(repeated_ids())
        if repeated := repeated_ids():
            raise UserError(f"{self.source} lists {repeated[0]!r} more than once. Give each utterance one row and id.")


def stated_seconds(record: Record, root: Path) -> float:
    """By its file's header."""
    with open_decoder(record.audio(root)) as decoder:
        return max(0.0, min(record.end or decoder.end or math.inf, decoder.seconds) - (record.start or 0))


def _batches(records: Iterator[Record], root: Path) -> Iterator[list[tuple[Record, int, int]]]:
    """The records with their paths as the disk spells them, and with the size and the stamp of their audio."""
    prefix, listed, path, file_size, stamp = f"{root}/", None, "", -1, 0
    while batch := list(islice(records, BATCH)):
        found = []
        for record in batch:
            if record.path != listed:
                path = listed = record.path
                file_size, stamp = _size_and_stamp(path if path[0] == "/" else prefix + path)
                if file_size < 0:
                    path = _as_on_disk(path, root)
                    file_size, stamp = _size_and_stamp(str(root / path))
            if path != listed or record.video:
                record = record._replace(path=path, video=record.video and _as_on_disk(record.video, root))
            part = record.span or record.cell
            found.append((record, part[-1] if part and file_size >= 0 else file_size, stamp))
        yield found


def _as_on_disk(path: str, root: Path) -> str:
    found = find_file(root / path)
    if found is None or found == root / path:
        return path
    return str(Path(*found.parts[-len(Path(path).parts) :]))


def _size_and_stamp(path: str) -> tuple[int, int]:
    """No program can set the change time back. Should Python ever hash integers anew, files are merely read again."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return -1, -1
    return status.st_size, hash((status.st_ino, status.st_mtime_ns, status.st_ctime_ns))


def _shuffled(count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(count)  # this generator's stream is the same in every NumPy release

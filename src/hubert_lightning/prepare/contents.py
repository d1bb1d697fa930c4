"""Whether a source still holds the audio that a corpus was made from.

Each file's digest is taken while its shard is written. Later it is read again only if its stamp has changed.
"""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.piece_ids import PIECE_ID, STRETCH_ID
from hubert_lightning.corpus.shards import CHECKS_AT_ONCE
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.media.audio import resampled_blocks
from hubert_lightning.media.decoders import BadAudio, open_decoder
from hubert_lightning.prepare.catalog import Catalog
from hubert_lightning.prepare.sources.record import Record, is_audio, stem
from hubert_lightning.system.files import atomic_write

log = logging.getLogger(__name__)

SOURCES_FILE = "sources.safetensors"
NO_DIGEST, UNREADABLE = 0, 1
FILES_AT_ONCE = 1024
COMPARED_UTTERANCES = 32
TOLERANCE = 3e-4  # ten steps of 16 bits


def digest(record: Record, root: Path, video: bool = False) -> int:
    """Of the record's whole file, or its stretch of an archive, and with `video` of any video file beside it."""
    total = hashlib.sha256()
    try:
        for source in [record.file(root), *([root / record.video] if video and record.video else [])]:
            if isinstance(source, bytes):
                total.update(source)
                continue
            with source.open("rb") as file:
                while block := file.read(1 << 20):
                    total.update(block)
    except (OSError, ValueError):
        return UNREADABLE
    return int.from_bytes(total.digest()[:8], signed=True)


class Receipts:
    """What the finished shards of an unfinished corpus say of the files that they were made from."""

    def __init__(self, catalog: Catalog, notes: Iterable[tuple[int, Any]]) -> None:
        self.digests, self.stamps = np.zeros((2, len(catalog)), np.int64)
        self._rows = {shard: np.array(each.get("sources", []), np.int64).reshape(-1, 3) for shard, each in notes}
        for rows in self._rows.values():
            numbers, stamps, digests = rows[rows[:, 2] != NO_DIGEST].T
            self.digests[numbers], self.stamps[numbers] = digests, stamps

    def doubtful_shards(self, catalog: Catalog, video: bool) -> Iterator[int]:
        """Those that read a file which has been touched since, and of which no digest was taken in that state."""
        for shard, rows in self._rows.items():
            numbers, stamps, _ = rows.T
            known = (stamps == catalog.stamps(video)[numbers]) | (stamps == self.stamps[catalog.firsts[numbers]])
            if not (len(rows) and known.all()):
                yield shard


def save_digests(folder: Path, digests: np.ndarray, stamps: np.ndarray) -> None:
    with atomic_write(folder / SOURCES_FILE) as file:
        file.write(safetensors.numpy.save({"digest": digests, "stamp": stamps}))


def changed_since_finished(catalog: Catalog, corpus: Corpus, read_only: bool = False) -> Record | None:
    """A file that is not what it was. The catalog must list what the corpus was made from.

    Unless `read_only`, the corpus notes the new stamps of files that were merely touched.
    """
    folder = Path(corpus.location)
    try:
        stored = safetensors.numpy.load((folder / SOURCES_FILE).read_bytes())
    except (FileNotFoundError, safetensors.SafetensorError):  # at a URL, or from before digests were kept
        return _changed_in_sample(catalog, corpus)
    stamps = catalog.stamps(corpus.has_video)
    if changed := changed_file(catalog, stored["digest"], stored["stamp"], corpus.has_video):
        return changed
    if not read_only and not np.array_equal(stamps, stored["stamp"]):
        with suppress(OSError):  # in a read-only corpus, the files are read again next time
            save_digests(folder, stored["digest"], stamps)
    return None


def changed_file(catalog: Catalog, digests: np.ndarray, stamps: np.ndarray, video: bool) -> Record | None:
    touched = np.flatnonzero((digests != NO_DIGEST) & (stamps != catalog.stamps(video)))
    if len(touched) > FILES_AT_ONCE:
        log.info("Reading %d files of %s that have been copied or touched", len(touched), catalog.source)
    for number, found in zip(touched.tolist(), _digests(catalog, touched, video), strict=True):
        if found != digests[number]:
            return catalog[number]
    return None


def same_files(first: Catalog, second: Catalog, video: bool) -> bool:
    """Of two sources that list the same names and sizes. It stops at the first difference."""
    if first.selection != second.selection:
        return False
    apart = np.flatnonzero((first.stamps(video) != second.stamps(video)) & (first.firsts == np.arange(len(first))))
    pairs = zip(_digests(first, apart, video), _digests(second, apart, video), strict=True)
    return all(one == other for one, other in pairs)


def _digests(catalog: Catalog, numbers: np.ndarray, video: bool) -> Iterator[int]:
    records = map(catalog.__getitem__, numbers.tolist())
    with ThreadPoolExecutor(1 if catalog.has_runs else CHECKS_AT_ONCE) as pool:
        while batch := list(islice(records, FILES_AT_ONCE)):
            yield from pool.map(partial(digest, root=catalog.root, video=video), batch)


def _changed_in_sample(catalog: Catalog, corpus: Corpus) -> Record | None:
    own = (pair for pair in namesakes(catalog, corpus) if catalog[pair.record].id == pair.id)
    for pair in sorted(islice(own, COMPARED_UTTERANCES)):
        if not is_same_audio(catalog, corpus, pair):
            return catalog[pair.record]
    return None


def recording_of(id_: str) -> tuple[str, float | None]:
    """The id of the recording that an utterance was cut from and its start in it, or else its own id."""
    piece = PIECE_ID.fullmatch(id_)
    return (piece[1], float(piece[2])) if piece else (id_, None)


def short_id(id_: str) -> str:
    """The id as it would be in a source in which no other file has the same name."""
    path, at, times = id_.partition("@")
    return stem(path) + at + times if is_audio(path) else id_


class Namesakes(NamedTuple):
    """A record of a source, and an utterance of a corpus that by its id could be the record or a piece of it."""

    record: int
    utterance: int
    id: str
    """Of the whole recording, in the corpus."""
    offset: float = 0.0
    """The seconds into the record at which the utterance would start."""


def namesakes(catalog: Catalog, corpus: Corpus) -> Iterator[Namesakes]:
    """Of a recording that was cut at pauses, only the first piece counts."""
    stretched: set[str] = set()
    for utterance, entry in enumerate(corpus.metadata()):
        id_, start = recording_of(entry["id"])
        for number in _named(catalog, id_):
            if start is None or start == round(catalog[number].start or 0.0, 2):
                yield Namesakes(number, utterance, id_)
        if start is not None:  # a user's own id may look like a piece's
            yield from (Namesakes(number, utterance, entry["id"]) for number in catalog.named(entry["id"]))
        stretch = STRETCH_ID.fullmatch(id_) if corpus.header["settings"].get("speech_only") else None
        if stretch and stretch[1] not in stretched:
            for number in _named(catalog, stretch[1]):
                stretched.add(stretch[1])
                yield Namesakes(number, utterance, stretch[1], float(stretch[2]))


def _named(catalog: Catalog, id_: str) -> list[int]:
    return [number for name in dict.fromkeys([id_, short_id(id_)]) for number in catalog.named(name)]


def is_same_audio(catalog: Catalog, corpus: Corpus, pair: Namesakes) -> bool:
    """Whether the record has the utterance's audio at its offset. The utterance may have been turned down."""
    record, stored = catalog[pair.record], next(corpus.read(np.array([pair.utterance]))).audio
    # Decoding starts a whole number of seconds in, where resampling gives the same samples as from the start.
    passed = max(0, int(pair.offset) - 1)
    skipped = round((pair.offset - passed) * SAMPLE_RATE)
    blocks, length = [], -skipped
    with suppress(BadAudio, OSError), open_decoder(record.audio(catalog.root)) as decoder:
        for block in resampled_blocks(decoder, (record.start or 0.0) + passed, record.end):
            blocks.append(block)
            if (length := length + len(block)) >= len(stored):
                break
    if length < len(stored):
        return False
    audio = np.concatenate(blocks)[skipped : skipped + len(stored)]
    audio = audio / max(1.0, float(np.abs(audio).max()))
    return bool(np.abs(audio - stored).max() < TOLERANCE)

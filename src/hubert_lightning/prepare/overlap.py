"""Finding the validation audio that training audio holds."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.piece_ids import STRETCH_ID
from hubert_lightning.prepare.catalog import Catalog
from hubert_lightning.prepare.contents import UNREADABLE, digest, is_same_audio, namesakes, recording_of, short_id
from hubert_lightning.prepare.sources.record import Record

log = logging.getLogger(__name__)

MAX_COMPARISONS = 20_000
GLANCE_BYTES = 4096


def overlap(train: Catalog | Corpus, valid: Catalog | Corpus) -> set[int]:
    """The numbers of the training records or utterances that share audio with `valid`."""
    if isinstance(train, Catalog):
        if isinstance(valid, Catalog):
            return set(_between_sources(train, valid))
        return {record for record, _ in _held_by(train, valid)}
    if isinstance(valid, Corpus):
        return set(_between_corpora(train, valid))
    held = {id_ for _, id_ in _held_by(valid, train)}
    entries = train.metadata() if held else ()
    return {number for number, entry in enumerate(entries) if held.intersection(_wholes(entry["id"]))}


def _wholes(id_: str) -> list[str]:
    """An utterance's id, and that of any recording which it is part of."""
    stretch = STRETCH_ID.fullmatch(id_)
    return [id_, stretch[1] if stretch else recording_of(id_)[0]]


def _between_namesakes(train: Catalog, valid: Catalog) -> Iterator[int]:
    """Copies under the same id. Parquet does not give the sizes of its files, by which copies are otherwise found."""
    shared: dict[int, list[Record]] = defaultdict(list)
    for other in np.flatnonzero(np.isin(valid.id_hashes, train.id_hashes)).tolist():
        shared[digest(valid[other], valid.root)].append(valid[other])
    shared.pop(UNREADABLE, None)
    for number in np.flatnonzero(np.isin(train.id_hashes, valid.id_hashes)).tolist():
        record = train[number]
        if any(_at_the_same_time(record, other) for other in shared.get(digest(record, train.root), ())):
            yield number


def _between_sources(train: Catalog, valid: Catalog) -> Iterator[int]:
    """The same file, or a copy of it, with times that overlap. Only files of equal size are opened."""
    if train.has_cells or valid.has_cells:
        yield from _between_namesakes(train, valid)
        return
    suspects = np.isin(train.sizes, valid.sizes[valid.sizes > 0])
    if len(np.unique(train.firsts[suspects])) > MAX_COMPARISONS:  # as when all clips are equally long
        suspects &= np.isin(train.stamps(), valid.stamps()) | np.isin(train.id_hashes, valid.id_hashes)

    by_stamp: dict[tuple[int, object], list[Record]] = defaultdict(list)
    by_glance: dict[tuple[int, int], list[int]] = defaultdict(list)

    @cache
    def glance(catalog: Catalog, number: int) -> tuple[int, int]:
        size = int(catalog.sizes[number])
        return size, hash(_middle(catalog[number], catalog.root, size))

    @cache
    def whole(catalog: Catalog, number: int) -> int:
        return digest(catalog[number], catalog.root)

    @cache
    def by_digest(seen: tuple[int, int]) -> dict[int, list[Record]]:
        found = defaultdict(list)
        for other in by_glance[seen]:
            found[whole(valid, int(valid.firsts[other]))].append(valid[other])
        return found | {UNREADABLE: []}

    for other in np.flatnonzero(np.isin(valid.sizes, train.sizes[suspects])).tolist():
        by_stamp[int(valid.stamps()[other]), valid[other].span].append(valid[other])
        by_glance[glance(valid, int(valid.firsts[other]))].append(other)
    for number in np.flatnonzero(suspects).tolist():
        record, first = train[number], int(train.firsts[number])
        others = by_stamp.get((int(train.stamps()[number]), record.span), [])  # the very file, which need not be read
        if not others and glance(train, first) in by_glance:
            others = by_digest(glance(train, first)).get(whole(train, first), [])
        if any(_at_the_same_time(record, other) for other in others):
            yield number


def _middle(record: Record, root: Path, size: int) -> bytes:
    try:
        with (root / record.path).open("rb") as file:
            first = record.span[0] if record.span else 0
            return os.pread(file.fileno(), min(GLANCE_BYTES, size - size // 2), first + size // 2)
    except OSError:
        return b""


def _at_the_same_time(first: Record, second: Record) -> bool:
    """And on the same channel."""
    if first.channels and second.channels and set(first.channels).isdisjoint(second.channels):
        return False
    ends = (record.end or (record.duration or [math.inf])[0] for record in (first, second))
    return max(first.start or 0, second.start or 0) < min(ends)


def _held_by(catalog: Catalog, corpus: Corpus) -> Iterator[tuple[int, str]]:
    """Each record that the corpus has under the same name, with its id there."""
    pairs = namesakes(catalog, corpus)
    for pair in sorted(islice(pairs, MAX_COMPARISONS)):
        if is_same_audio(catalog, corpus, pair):
            yield pair.record, pair.id
    if next(pairs, None):
        log.warning(
            "%s and %s share too many names to compare them all. To be sure that no validation audio is trained on, "
            "give both as sources, or both as prepared corpora.",
            catalog.source,
            corpus.location,
        )


def _between_corpora(train: Corpus, valid: Corpus) -> Iterator[int]:
    """The same samples, by their checksums, or in a corpus that has none under the same name."""
    if "checksum" in train.index and "checksum" in valid.index:
        yield from np.flatnonzero(np.isin(train.index["checksum"], valid.index["checksum"])).tolist()
        return
    by_name = defaultdict(list)
    for other, entry in enumerate(valid.metadata()):
        by_name[short_id(entry["id"]), valid.num_samples[other]].append(other)
    for number, entry in enumerate(train.metadata()):
        others = by_name.get((short_id(entry["id"]), train.num_samples[number]), ())
        if any(np.array_equal(_audio(train, number), _audio(valid, other)) for other in others):
            yield number


def _audio(corpus: Corpus, number: int) -> np.ndarray:
    return next(corpus.read(np.array([number]))).audio

"""Turning one shard's records into its utterances."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hubert_lightning.corpus.jpeg_frames import encode_sheets
from hubert_lightning.corpus.piece_ids import piece_id, stretch_id
from hubert_lightning.corpus.writer import Sample, ShardWriter
from hubert_lightning.frames import SAMPLE_RATE, VIDEO_RATE, count_frames
from hubert_lightning.media.audio import TooShort, encode_flac, resampled_blocks
from hubert_lightning.media.decoder_base import BadAudio, Decoder, Track
from hubert_lightning.media.decoders import open_decoder
from hubert_lightning.media.pictures import BadVideo, open_pictures
from hubert_lightning.media.speech import speech_stretches
from hubert_lightning.media.video import read_mouths
from hubert_lightning.prepare.catalog import MAX_RECORDING_HOURS, MAX_UTTERANCE_SECONDS, Entry, stated_seconds
from hubert_lightning.prepare.contents import NO_DIGEST, digest
from hubert_lightning.prepare.pauses import cut_at_pauses, quietest_point
from hubert_lightning.prepare.sources.record import Record
from hubert_lightning.system.disk_list import DiskList

MAX_GAP_SECONDS, MAX_GAP_SHARE = 0.2, 0.01  # beyond both, words of a transcript would have no audio
SEARCH_SECONDS = 5  # how far the border between two sections may move to reach a pause


class NoSpeech(BadAudio):
    def __init__(self) -> None:
        super().__init__("no speech")


class Piece(NamedTuple):
    """A whole recording, a segment, or a part cut from either."""

    id: str
    flac: bytes
    num_samples: int
    start: float
    ends_recording: bool


@dataclass
class Tally:
    """What is missing from recordings that are kept."""

    gaps: list[dict[str, Any]] = field(default_factory=list)
    """Damage, as rejects."""
    dropped_samples: int = 0
    """Those with no speech."""
    cut_short: list[str] = field(default_factory=list)
    """The ids of rows whose duration ends before their file does."""

    def add(self, other: "Tally") -> None:
        self.gaps += other.gaps
        self.dropped_samples += other.dropped_samples
        self.cut_short += other.cut_short


@dataclass(frozen=True)
class Converter:
    """All that a worker process needs."""

    writer: ShardWriter
    root: Path
    languages: list[str]
    max_seconds: float
    has_units: bool
    video: bool
    speech_only: bool

    def write_shard(self, shard: int, entries: list[Entry]) -> None:
        kept: list[int] = []
        rejects, rejected_pieces, speakers, sources, unused_transcripts = [], [], set(), [], []
        tally = Tally()
        transcribed = total_samples = 0
        # Utterances wait on disk, so that a file that fails late leaves none, and a recording's pieces can be mixed.
        with DiskList() as rows:
            for entry in entries:
                record, first, entry_samples = entry.record, len(rows), 0
                row = {"language": self.languages.index(record.language or "")}
                if self.has_units:
                    row["record"] = entry.number
                content = digest(record, self.root, self.video) if entry.opens_file else NO_DIGEST
                sources.append((entry.number, entry.stamp, content))
                known = {name: value for name in ("text", "speaker", "language") if (value := getattr(record, name))}
                faults: list[dict[str, Any]] = []
                own = Tally()
                try:
                    for piece, sheets in self._utterances(entry, faults, own):
                        if is_piece := piece.id != record.id:
                            known.pop("text", None)
                        fields = {"flac": piece.flac, "json": json.dumps({"id": piece.id, **known}).encode(), **sheets}
                        checksum = int.from_bytes(hashlib.sha256(piece.flac).digest()[:8], signed=True)
                        facts = {"num_samples": piece.num_samples, "is_piece": int(is_piece), "checksum": checksum}
                        rows.append((fields, facts | row))
                        entry_samples += piece.num_samples
                except BadAudio as error:
                    reject = {"id": record.id, "path": record.path, "reason": str(error), "seconds": self._lost(entry)}
                    is_empty = isinstance(error, TooShort | NoSpeech)
                    rejects.append({**reject, "number": entry.number, "too_short": is_empty})
                    tally.dropped_samples += own.dropped_samples if is_empty else 0
                    continue
                rejected_pieces += faults
                tally.add(own)
                kept.extend(range(first, len(rows)))
                speakers.add(record.speaker)
                transcribed += "text" in known
                if record.text and "text" not in known:
                    unused_transcripts.append(record.id)
                total_samples += entry_samples
            notes = {
                "utterances": len(kept),
                "num_samples": total_samples,
                "transcribed": transcribed,
                "speakers": sorted(filter(None, speakers)),
                "rejects": rejects,
                "rejected_pieces": rejected_pieces,
                "gaps": tally.gaps,
                "dropped_samples": tally.dropped_samples,
                "cut_short": tally.cut_short,
                "unused_transcripts": unused_transcripts,
                "sources": sources,
            }
            order = np.random.RandomState(shard).permutation(len(kept))
            self.writer.write(shard, (Sample(*rows[kept[place]]) for place in order), notes)

    def _lost(self, entry: Entry) -> float | None:
        """The seconds of a rejected entry, if its header or its times say."""
        record = entry.record
        with suppress(BadAudio, OSError):
            return stated_seconds(record, self.root) / entry.num_sections or None
        return record.end - (record.start or 0) if record.end else None

    def _utterances(
        self, entry: Entry, faults: list[dict[str, Any]], tally: Tally
    ) -> Iterator[tuple[Piece, dict[str, bytes]]]:
        """Each piece with its sheets of mouths. One whose pictures are unusable goes to `faults`, unless all are."""
        if not self.video:
            yield from ((piece, {}) for piece in self._pieces(entry, tally))
            return
        pictures, any_kept = None, False
        with ExitStack() as stack:
            for piece in self._pieces(entry, tally):
                pictures = pictures or stack.enter_context(open_pictures(entry.record.pictures(self.root), piece.start))
                num_frames = count_frames(piece.num_samples, VIDEO_RATE)
                try:
                    sheets = encode_sheets(read_mouths(pictures, piece.start, num_frames, piece.ends_recording))
                except BadVideo as error:
                    seconds = piece.num_samples / SAMPLE_RATE
                    faults.append({"id": piece.id, "path": entry.record.path, "reason": str(error), "seconds": seconds})
                    continue
                any_kept = True
                yield piece, sheets
        if faults and not any_kept:
            raise BadVideo(faults[0]["reason"])

    def _pieces(self, entry: Entry, tally: Tally) -> Iterator[Piece]:
        record = entry.record
        try:
            source = record.audio(self.root)
        except OSError as error:
            raise BadAudio(f"unreadable ({error.strerror})") from None
        # A transcript or a line of units cannot be cut.
        whole = self.has_units or (record.text is not None and entry.num_sections == 1)
        longest = MAX_UTTERANCE_SECONDS if whole else self.max_seconds
        with open_decoder(source) as decoder:
            start, end = record.start or 0.0, record.end or decoder.end
            if decoder.end:
                tally.cut_short.append(record.id)
            if entry.num_sections > 1:
                start = _border(source, decoder.seconds, entry, entry.section) or 0.0
                end = _border(source, decoder.seconds, entry, entry.section + 1)
            if decoder.seconds > MAX_RECORDING_HOURS * 3600:
                raise BadAudio(f"too long (over {MAX_RECORDING_HOURS} hours; split the file)")
            blocks = _noting_gaps(resampled_blocks(decoder, start, end), decoder, record, whole, tally.gaps)
            is_whole_file = record.start is None and not decoder.end
            may_be_copied = decoder.is_stored_format and is_whole_file and (whole or not self.speech_only)
            if may_be_copied and decoder.seconds <= longest:
                num_samples = sum(map(len, blocks))
                flac = source.file if isinstance(source.file, bytes) else source.file.read_bytes()
                yield Piece(record.id, flac, num_samples, start, end is None)
                return
            if whole:
                blocks, is_too_long = _is_longer(blocks, MAX_UTTERANCE_SECONDS * SAMPLE_RATE)
                if is_too_long and self.has_units:
                    remedy = "without the .km file beside its manifest it would be cut"
                    raise BadAudio(f"too long (over {MAX_UTTERANCE_SECONDS} s with one line of units; {remedy})")
                if is_too_long:
                    whole, longest = False, self.max_seconds
            if self.speech_only and not whole:
                yield from self._speech(blocks, entry, start, end is None, tally)
                return
            for number, (piece, is_last) in enumerate(_cut(blocks, longest)):
                is_uncut = number == 0 and is_last and entry.num_sections == 1
                id_ = record.id if is_uncut else piece_id(record.id, start)
                yield Piece(id_, encode_flac(piece), len(piece), start, is_last and end is None)
                start += len(piece) / SAMPLE_RATE

    def _speech(
        self, blocks: Iterator[np.ndarray], entry: Entry, start: float, to_end: bool, tally: Tally
    ) -> Iterator[Piece]:
        """The stretches of speech in blocks that begin `start` seconds into their file."""

        def counted() -> Iterator[np.ndarray]:
            for block in blocks:
                tally.dropped_samples += len(block)
                yield block

        record, is_whole_record, has_speech = entry.record, entry.num_sections == 1, False
        for first, stretch, is_last in speech_stretches(counted()):
            has_speech = True
            for piece, ends_stretch in _cut(stretch, self.max_seconds):
                in_file, reaches_end = start + first / SAMPLE_RATE, is_last and ends_stretch
                in_record = in_file - (record.start or 0.0)
                id_ = stretch_id(record.id, in_record, in_record + len(piece) / SAMPLE_RATE)
                if is_whole_record and first == 0 and reaches_end:
                    id_ = record.id
                yield Piece(id_, encode_flac(piece), len(piece), in_file, reaches_end and to_end)
                tally.dropped_samples -= len(piece)
                first += len(piece)
        if is_whole_record and not has_speech:
            raise NoSpeech


def _cut(blocks: Iterator[np.ndarray], max_seconds: float) -> Iterator[tuple[np.ndarray, bool]]:
    """Each piece, and whether it is the last."""
    pieces = cut_at_pauses(blocks, round(max_seconds * SAMPLE_RATE))
    piece = next(pieces)
    for following in pieces:
        yield piece, False
        piece = following
    yield piece, True


def _noting_gaps(
    blocks: Iterator[np.ndarray], decoder: Decoder, record: Record, whole: bool, gaps: list[dict[str, Any]]
) -> Iterator[np.ndarray]:
    seconds = 0.0
    for block in blocks:
        seconds += len(block) / SAMPLE_RATE
        yield block
    if lost := decoder.lost_seconds:
        if whole and seconds <= MAX_UTTERANCE_SECONDS and lost > max(MAX_GAP_SECONDS, MAX_GAP_SHARE * seconds):
            raise BadAudio(f"damaged ({lost:.2f} s cannot be decoded, so its transcript or units would not match)")
        reason = f"damaged in places ({lost:.2f} s cannot be decoded, and the rest is kept)"
        gaps.append({"id": record.id, "path": record.path, "reason": reason, "seconds": lost})


def _border(source: Track, seconds: float, entry: Entry, section: int) -> float | None:
    """Where a section starts. The shards on both sides of a border work it out alike."""
    if section in (0, entry.num_sections):
        return None
    start = round(seconds * section / entry.num_sections) - SEARCH_SECONDS
    with open_decoder(source) as decoder:
        audio = np.concatenate(list(resampled_blocks(decoder, start, start + 2 * SEARCH_SECONDS)))
    return start + quietest_point(audio) / SAMPLE_RATE


def _is_longer(blocks: Iterator[np.ndarray], num_samples: int) -> tuple[Iterator[np.ndarray], bool]:
    """The same blocks, and whether they hold more samples. A header may not know."""
    read, length = [], 0
    for block in blocks:
        read.append(block)
        if (length := length + len(block)) > num_samples:
            break
    return chain(read, blocks), length > num_samples

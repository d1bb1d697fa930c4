"""Phone times for a corpus's utterances, and for the pieces that `hubert prepare` cuts from a long recording."""

import logging
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.corpus.piece_ids import PIECE_ID, STRETCH_ID
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.alignments import MAX_OVERRUN_SECONDS, Alignments, overrun_error
from hubert_lightning.frames import SAMPLE_RATE, SHORT_RATE

log = logging.getLogger(__name__)

MAX_STRETCH = 10  # phones that last this many times as long as their recording are not in seconds


class Piece(NamedTuple):
    start: int
    """In 10 ms frames from the start of its file, as is `end`."""
    end: int
    id: str


def has_phones(utterance: str, alignments: Alignments) -> bool:
    """Whether there are times for an utterance, or for the recording that it was cut from."""
    return alignments.name_of(utterance) is not None or _as_piece(utterance, alignments) is not None


def require_phones(ids: set[str], alignments: Alignments, phones: object, audio: str) -> None:
    if not any(has_phones(id_, alignments) for id_ in ids):
        raise UserError(
            f"{phones} has no phone times for {audio}: its ids are like {min(alignments.spans)}, "
            f"and the audio's like {min(ids)}."
        )


def follow_pieces(alignments: Alignments, shards: Corpus | LabelSet) -> Alignments:
    """The same times, also under the ids that `shards` has for them, and those of each piece from its own start."""
    ids = [entry["id"] for entry in shards.metadata()]
    spans, named = alignments.under(ids).spans, {}
    for number, id_ in enumerate(ids):
        if id_ not in spans and (match := _as_piece(id_, alignments)):
            named[number] = match
    recordings = defaultdict(list)
    for match, length in zip(named.values(), _lengths(shards, np.array(list(named), dtype=int)), strict=True):
        start = round(float(match[2]) * SHORT_RATE)
        recordings[match[1], match.re is STRETCH_ID].append(Piece(start, start + length, match[0]))
    for (recording, are_stretches), pieces in recordings.items():
        rows = alignments.spans[alignments.name_of(recording) or recording]
        origin = 0 if are_stretches else _origin(recording, rows[-1, 1], min(pieces).start, max(pieces).end)
        for piece in pieces:
            times = (rows[:, :2] + origin).clip(piece.start, piece.end) - piece.start
            if (inside := times[:, 1] > times[:, 0]).any():
                spans[piece.id] = np.column_stack([times, rows[:, 2]])[inside]
    return Alignments(alignments.phones, spans)


def _as_piece(utterance: str, alignments: Alignments) -> re.Match[str] | None:
    match = PIECE_ID.fullmatch(utterance) or STRETCH_ID.fullmatch(utterance)
    return match if match and alignments.name_of(match[1]) else None


def _lengths(shards: Corpus | LabelSet, numbers: np.ndarray) -> list[int]:
    if isinstance(shards, Corpus):
        return (shards.num_samples[numbers] * SHORT_RATE // SAMPLE_RATE).tolist()
    return [len(sequence.units) * SHORT_RATE // shards.frame_rate for sequence in shards.read(numbers)]


def _origin(recording: str, phones_end: int, start: int, end: int) -> int:
    """The frame of the file from which the phones count, given where they end and where the pieces lie.

    Pieces start late in their file if they are cut from a segment, whose phones count from its own start, or if the
    first ones were rejected. A corpus does not record which, but the phones' end tells.
    """
    origin = min((start, 0), key=lambda origin: abs(origin + phones_end - end))
    aligned, heard = phones_end / SHORT_RATE, (end - origin) / SHORT_RATE
    if aligned > MAX_STRETCH * heard:
        raise overrun_error(recording, aligned, heard)
    if aligned > heard + MAX_OVERRUN_SECONDS:  # as when its last pieces were rejected
        log.warning("The phones of %s run to %.1f s, and the corpus has it up to %.1f s.", recording, aligned, heard)
    return origin

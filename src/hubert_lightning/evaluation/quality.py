"""How much units say about phones."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet, UnitSequence, unit_usage
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.accuracy import MAPPING_SHARE, frame_accuracy, mapping_part
from hubert_lightning.evaluation.alignments import (
    MAX_OVERRUN_SECONDS,
    UNALIGNED,
    Alignments,
    overrun_error,
    read_alignments,
)
from hubert_lightning.evaluation.pieces import follow_pieces
from hubert_lightning.frames import FRAME_RATE, SHORT_RATE


def evaluate(
    labels: str, phones: Path, mapping_share: float = MAPPING_SHARE, phone_tier: str | None = None
) -> dict[str, Any]:
    """Score a label set against phone times.

    Args:
        labels: A label set from `hubert label`.
        phones: A CTM file, or a folder of TextGrids or .phn files. Audio that it lacks is left out, and
            `scored_share` says how much remains.
        mapping_share: The share of the aligned utterances from which each unit's phone is estimated. Frame accuracy
            is measured on the rest.
        phone_tier: The TextGrids' tier of phones, if it is not `phones` or `MAU`.
    """
    label_set = LabelSet(labels)
    alignments = follow_pieces(read_alignments(phones, phone_tier), label_set)
    ids = {number: entry["id"] for number, entry in enumerate(label_set.metadata()) if entry["id"] in alignments.spans}
    aligned, maps = np.array(list(ids), dtype=int), mapping_part(list(ids.values()), mapping_share)
    held_out = count_labels(label_set, aligned[~maps], alignments)
    mapping = count_labels(label_set, aligned[maps], alignments) if maps.any() else np.zeros_like(held_out)
    return {
        **scores(mapping + held_out, label_set.frame_rate),
        **frame_accuracy(mapping, held_out),
        **coverage(mapping + held_out, label_set.counts.sum(), label_set.frame_rate),
        "utterances": len(aligned),
        "mapping_utterances": int(maps.sum()),
        "unaligned_utterances": len(label_set) - len(aligned),
    }


def count_labels(labels: LabelSet, aligned: np.ndarray, alignments: Alignments) -> np.ndarray:
    """`count_pairs` over some utterances. With none, counting one gives the message that shows both kinds of id."""
    sequences = labels.read(aligned if len(aligned) else range(1))
    return count_pairs(sequences, alignments, len(labels.counts), labels.frame_rate)


def count_pairs(
    sequences: Iterable[UnitSequence], alignments: Alignments, num_units: int, rate: int = FRAME_RATE
) -> np.ndarray:
    """(phones, units) counts of 10 ms frames, for units at `rate`."""
    joint, example = np.zeros((len(alignments.phones), num_units), dtype=int), ""
    for sequence in sequences:
        example = sequence.id
        if sequence.id not in alignments.spans:
            continue
        units = sequence.units.repeat(SHORT_RATE // rate)
        aligned, heard = alignments.spans[sequence.id][-1, 1] / SHORT_RATE, len(units) / SHORT_RATE
        if aligned > heard + MAX_OVERRUN_SECONDS:
            raise overrun_error(sequence.id, aligned, heard)
        frames = alignments.frames(sequence.id, len(units))
        np.add.at(joint, (frames[frames != UNALIGNED], units[frames != UNALIGNED]), 1)
    if not joint.any():
        raise unmatched_error(example, next(iter(alignments.spans)))
    return joint


def alignments_for(phones: Path, tier: str | None, source: str, ids: Iterable[str]) -> Alignments:
    """Phone times under the ids of a source. Only a prepared corpus has cut its recordings into pieces."""
    alignments = read_alignments(phones, tier)
    return follow_pieces(alignments, Corpus(source)) if Corpus.exists(source) else alignments.under(ids)


def unmatched_error(audio_id: str, aligned_id: str) -> UserError:
    return UserError(
        f"No utterance has phone times: the audio has ids such as {audio_id}, and the times {aligned_id}. "
        "Give the --phones that belong to this audio."
    )


def coverage(joint: np.ndarray, num_frames: int | None, rate: int) -> dict[str, float | None]:
    """How much audio the counts come from, of a whole that has so many frames at `rate`, if that is known."""
    share = None if num_frames is None else float(joint.sum() / (num_frames * SHORT_RATE // rate))
    return {"scored_seconds": float(joint.sum() / SHORT_RATE), "scored_share": share}


def scores(joint: np.ndarray, rate: int = FRAME_RATE) -> dict[str, float]:
    phones, units, both = (unit_usage(counts)["entropy_bits"] for counts in (joint.sum(1), joint.sum(0), joint))
    return {
        "pnmi": (phones + units - both) / phones if phones else 0.0,
        "phone_purity": float(joint.max(0).sum() / joint.sum()),
        "cluster_purity": float(joint.max(1).sum() / joint.sum()),
        "bits_per_second": units * rate,
    }

"""How much units say about phones."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hubert_lightning.corpus.labels import LabelSet, UnitSequence, unit_usage
from hubert_lightning.errors import UserError
from hubert_lightning.frames import FRAME_RATE
from hubert_lightning.results.alignments import ALIGNMENT_RATE, UNALIGNED, Alignments, read_alignments

MAX_OVERRUN_SECONDS = 1.0


def evaluate(labels: str, phones: Path) -> dict[str, Any]:
    """Score a label set against phone times.

    Args:
        labels: A label set from `hubert label`.
        phones: A CTM file, or a folder of TextGrids. Utterances that it lacks are left out.
    """
    label_set = LabelSet(labels)
    joint, utterances = count_pairs(
        label_set.read(range(len(label_set))), read_alignments(phones), len(label_set.counts), label_set.frame_rate
    )
    return {
        **scores(joint, label_set.frame_rate),
        "utterances": utterances,
        "unaligned_utterances": len(label_set) - utterances,
    }


def count_pairs(
    sequences: Iterable[UnitSequence], alignments: Alignments, num_units: int, rate: int = FRAME_RATE
) -> tuple[np.ndarray, int]:
    """(phones, units) counts of 10 ms frames, for units at `rate`, and the number of utterances counted."""
    joint, utterances, example = np.zeros((len(alignments.phones), num_units), dtype=int), 0, ""
    for sequence in sequences:
        example = sequence.id
        if sequence.id not in alignments.spans:
            continue
        units = sequence.units.repeat(ALIGNMENT_RATE // rate)
        aligned, heard = alignments.spans[sequence.id][-1, 1] / ALIGNMENT_RATE, len(units) / ALIGNMENT_RATE
        if aligned > heard + MAX_OVERRUN_SECONDS:
            raise UserError(
                f"The phones of {sequence.id} run to {aligned:.1f} s, but its audio ends at {heard:.1f} s. "
                "Give times in seconds from the start of each utterance."
            )
        frames = alignments.frames(sequence.id, len(units))
        np.add.at(joint, (frames[frames != UNALIGNED], units[frames != UNALIGNED]), 1)
        utterances += 1
    if not joint.any():
        raise UserError(
            f"No utterance has phone times: the corpus has ids such as {example}, "
            f"and the alignments {next(iter(alignments.spans))}."
        )
    return joint, utterances


def scores(joint: np.ndarray, rate: int = FRAME_RATE) -> dict[str, float]:
    phones, units, both = (unit_usage(counts)["entropy_bits"] for counts in (joint.sum(1), joint.sum(0), joint))
    return {
        "pnmi": (phones + units - both) / phones if phones else 0.0,
        "phone_purity": float(joint.max(0).sum() / joint.sum()),
        "cluster_purity": float(joint.max(1).sum() / joint.sum()),
        "bits_per_second": units * rate,
    }

"""A corpus joined with its labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.corpus.labels import LabelSet, unit_usage
from hubert_lightning.errors import UserError
from hubert_lightning.frames import count_frames

MIN_ENTROPY_BITS = 0.1


@dataclass(frozen=True)
class LabelledCorpus:
    corpus: Corpus
    labels: list[LabelSet]

    def units(self, numbers: np.ndarray, rate: int) -> list[np.ndarray]:
        """(label sets, frames) for each utterance. At any rate, a frame takes the unit that its start lies in."""
        distinct, sets = np.array(list(dict.fromkeys(numbers.tolist()))), []  # a long one may come several times
        lengths = count_frames(self.corpus.num_samples[distinct], rate).tolist()
        for labels in self.labels:
            found = zip(lengths, labels.read(distinct), strict=True)
            if labels.frame_rate == rate:
                sets.append([each.units[:length] for length, each in found])
            else:
                sets.append([each.units[np.arange(length) * labels.frame_rate // rate] for length, each in found])
        by_number = dict(zip(distinct.tolist(), map(np.array, zip(*sets, strict=True)), strict=True))
        return [by_number[number] for number in numbers.tolist()]


def join_labels(corpora: Sequence[Corpus], locations: Sequence[str], setting: str) -> list[LabelledCorpus]:
    """Give each corpus the label sets that were made for it, in the order named."""
    label_sets = [LabelSet(location) for location in locations]
    for labels in label_sets:
        if not any(labels.belongs_to(corpus) for corpus in corpora):
            raise UserError(
                f"The labels {labels.location} were made for another corpus than "
                f"{', '.join(corpus.location for corpus in corpora)}. Run `hubert label` on this one."
            )
    joined = [
        LabelledCorpus(corpus, [labels for labels in label_sets if labels.belongs_to(corpus)]) for corpus in corpora
    ]
    for each in joined:
        if not each.labels:
            raise UserError(f"{each.corpus.location} has no labels. Make them with `hubert label`, and set {setting}.")
    return joined


def require_same_codebooks(corpora: Sequence[LabelledCorpus]) -> None:
    for each in corpora[1:]:
        if [labels.codebook for labels in each.labels] != [labels.codebook for labels in corpora[0].labels]:
            first, other = (", ".join(labels.location for labels in side.labels) for side in (corpora[0], each))
            raise UserError(
                f"The labels {first} and {other} come from different codebooks, so their ids mean different things. "
                "Label every corpus with the same codebooks, and name them in the same order."
            )


def require_information(corpora: Sequence[LabelledCorpus]) -> None:
    for label_sets in zip(*(each.labels for each in corpora), strict=True):
        entropy = unit_usage(np.sum([labels.counts for labels in label_sets], 0))["entropy_bits"]
        if entropy < MIN_ENTROPY_BITS:
            raise UserError(
                f"The labels {label_sets[0].location} have a unit entropy of {entropy:.3f} bits: nearly every frame "
                "has the same unit, so there is nothing to learn. Check the audio, and cluster again."
            )

"""Word and character errors: of one utterance, of many, and of one system beside another."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import jiwer
import numpy as np

from hubert_lightning.evaluation.significance import bootstrap_interval, paired_p_value

EDITS = ("substitutions", "deletions", "insertions")


@dataclass(frozen=True)
class Errors:
    """One utterance's reference and hypothesis, and how they differ."""

    reference: str
    hypothesis: str
    words: int
    substitutions: int
    deletions: int
    insertions: int
    characters: int
    """Spaces are among them."""
    character_errors: int
    edits: list[tuple[str, str]]
    """Each run of wrong words: what was said, and what was written. One of the two may be empty."""

    @classmethod
    def between(cls, reference: str, hypothesis: str) -> Self:
        by_word = jiwer.process_words(reference, hypothesis)
        by_character = jiwer.process_characters(reference, hypothesis)
        said, written, edits = by_word.references[0], by_word.hypotheses[0], []
        for run in by_word.alignments[0]:
            if run.type != "equal":
                wanted, found = said[run.ref_start_idx : run.ref_end_idx], written[run.hyp_start_idx : run.hyp_end_idx]
                edits.append((" ".join(wanted), " ".join(found)))
        return cls(
            reference=reference,
            hypothesis=hypothesis,
            words=len(said),
            substitutions=by_word.substitutions,
            deletions=by_word.deletions,
            insertions=by_word.insertions,
            characters=len(reference),
            character_errors=by_character.substitutions + by_character.deletions + by_character.insertions,
            edits=edits,
        )

    @property
    def word_errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions


# Each rate, with the fields that it divides.
RATES = {"wer": ("word_errors", "words"), "cer": ("character_errors", "characters")}


def error_rates(utterances: Sequence[Errors]) -> dict[str, Any]:
    """The rates are of totals, and so long utterances count for more."""
    result: dict[str, Any] = {}
    for name, fields in RATES.items():
        errors, lengths = (_column(utterances, field) for field in fields)
        result[name] = _rate(errors, lengths)
        result[f"{name}_interval"] = bootstrap_interval(errors, lengths)
    for field in (*EDITS, "words", "characters"):
        result[field] = int(_column(utterances, field).sum())
    return result | {"utterances": len(utterances)}


def error_rates_by(name: str, groups: Sequence[str | None], utterances: Sequence[Errors]) -> list[dict[str, Any]]:
    """A row for each group, given each utterance's. Those of no group come last."""
    members = defaultdict(list)
    for group, errors in zip(groups, utterances, strict=True):
        members[group].append(errors)
    ordered = sorted(members, key=lambda group: (group is None, group))
    return [{name: group, **error_rates(members[group])} for group in ordered]


def paired_test(ours: Sequence[Errors], theirs: Sequence[Errors]) -> dict[str, Any]:
    """Of two systems on the same references. A negative difference means that ours makes fewer errors."""
    result: dict[str, Any] = {}
    for name, (wrong, length) in RATES.items():
        their_errors, lengths = _column(theirs, wrong), _column(ours, length)
        differences = _column(ours, wrong) - their_errors
        result[name] = _rate(their_errors, lengths)
        result[f"{name}_difference"] = _rate(differences, lengths)
        result[f"{name}_difference_interval"] = bootstrap_interval(differences, lengths)
        result[f"{name}_p_value"] = paired_p_value(differences)
    return result


def _column(utterances: Sequence[Errors], field: str) -> np.ndarray:
    return np.array([getattr(errors, field) for errors in utterances], dtype=np.int64)


def _rate(errors: np.ndarray, lengths: np.ndarray) -> float | None:
    return float(errors.sum() / lengths.sum()) if lengths.any() else None

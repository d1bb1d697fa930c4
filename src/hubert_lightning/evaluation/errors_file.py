"""Each utterance's errors as a line of JSON, which a later `hubert score --against` can read back."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.comparison import Comparison
from hubert_lightning.evaluation.error_rates import Errors
from hubert_lightning.inference.utterances import Utterance
from hubert_lightning.system.files import atomic_write
from hubert_lightning.system.text import line_error, read_lines

SUFFIX = ".jsonl"


def write_errors(path: Path, utterances: Iterable[Utterance], found: Iterable[Errors]) -> None:
    with atomic_write(path) as file:
        for utterance, errors in zip(utterances, found, strict=True):
            row = {"id": utterance.id, "speaker": utterance.speaker, "language": utterance.language, **asdict(errors)}
            file.write(json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def read_hypotheses(path: Path, utterances: Iterable[Utterance], comparison: Comparison) -> list[str]:
    """One for each of the utterances, in the form in which it is to be compared."""
    texts, hypotheses = _read_texts(path), []
    for utterance in utterances:
        if utterance.id not in texts:
            raise UserError(f"{path} has no line for {utterance.id}. A paired test needs both to have every utterance.")
        reference, hypothesis = texts[utterance.id]
        if reference is not None and comparison.form(reference) != comparison.form(utterance.text or ""):
            raise UserError(
                f"{path} has another reference for {utterance.id}. Score the same source. If only case or punctuation "
                "differ, add --fold-case and --drop-punctuation, or give the other model itself as --against."
            )
        hypotheses.append(comparison.form(hypothesis))
    return hypotheses


def _read_texts(path: Path) -> dict[str, tuple[str | None, str]]:
    """By id, the reference if there is one, and the hypothesis."""
    texts: dict[str, tuple[str | None, str]] = {}
    for number, line in read_lines(path):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            id_, reference, hypothesis = str(row["id"]), row.get("reference"), row["hypothesis"]
            if not isinstance(hypothesis, str) or not isinstance(reference, str | None):
                raise TypeError
        except (ValueError, KeyError, TypeError, RecursionError):
            raise line_error(path, number, "needs an `id` and a `hypothesis`, as --errors writes them.") from None
        if id_ in texts:
            raise line_error(path, number, f"repeats the id {id_}. Keep one line for it.")
        texts[id_] = reference, hypothesis
    return texts

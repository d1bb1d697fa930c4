"""Saying what is changed in transcripts to bring them to a model's case and symbols."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Any

from hubert_lightning.models.orthography import tidy
from hubert_lightning.models.vocabulary import Vocabulary

log = logging.getLogger(__name__)

SYMBOLS_SHOWN = 20


def report_changes(texts: Iterable[str], vocabulary: Vocabulary) -> dict[str, Any]:
    """Log and return how many transcripts `Vocabulary.conform` changes in each way, and what it cannot mend."""
    total = case_folded = punctuation_dropped = 0
    dropped: Counter[str] = Counter()
    unwritable: Counter[str] = Counter()
    for text in map(tidy, texts):
        cased, conformed = vocabulary.in_case(text), vocabulary.conform(text)
        total += 1
        case_folded += cased != text
        if conformed != cased:
            punctuation_dropped += 1
            dropped += Counter(cased) - Counter(conformed)
        unwritable.update(vocabulary.unwritable(conformed))
    if " " in vocabulary.alphabet:
        del dropped[" "]  # those around a dash

    if case_folded:
        log.info("Case was folded to the model's %s case in %d of %d transcripts.", vocabulary.case, case_folded, total)
    if punctuation_dropped:
        log.info("Punctuation was dropped from %d of %d transcripts: %s", punctuation_dropped, total, _listed(dropped))
    if unwritable:
        log.warning("The transcripts have symbols that the model cannot write: %s", _listed(unwritable))
    return {
        "case_folded": case_folded,
        "punctuation_dropped": punctuation_dropped,
        "unwritable_symbols": unwritable.total(),
    }


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{symbol!r} ({count})" for symbol, count in counts.most_common(SYMBOLS_SHOWN))

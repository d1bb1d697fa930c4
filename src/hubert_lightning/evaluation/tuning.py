"""Choosing a language model's weights on a development set."""

import logging
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np

from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.error_rates import RATES, Errors
from hubert_lightning.inference.beam_search import BeamSearch, Weights
from hubert_lightning.inference.listener import CtcListener, Windows
from hubert_lightning.inference.utterances import Utterances
from hubert_lightning.models.orthography import is_unspaced

log = logging.getLogger(__name__)


def tune_weights(
    listener: CtcListener,
    search: BeamSearch,
    utterances: Utterances,
    lm_weights: Sequence[float] | None,
    word_scores: Sequence[float] | None,
    compare: Callable[[str, str], Errors],
) -> dict[str, Any]:
    """Set `search.weights` to the pair that makes the fewest errors, and return every pair's error rate.

    Each utterance is encoded once and searched with all the pairs, so only one utterance's scores are ever held.
    """
    tried = sorted(set(lm_weights or search.lm_weights)), sorted(set(word_scores or search.word_scores))
    pairs, usual = [Weights(*pair) for pair in product(*tried)], search.weights
    name = "cer" if is_unspaced(utterance.text or "" for utterance in utterances) else "wer"
    wrong, length = RATES[name]

    def search_with_each_pair(windows: Windows) -> list[str]:
        held, hypotheses = list(windows), []
        for search.weights in pairs:
            hypotheses.append(listener.vocabulary.decode(search.path(held)))
        return hypotheses

    errors, total = np.zeros(len(pairs), dtype=int), 0
    for utterance, hypotheses in listener.apply(search_with_each_pair, utterances, "tune"):
        compared = {text: compare(utterance.text or "", text) for text in set(hypotheses)}
        errors += [getattr(compared[text], wrong) for text in hypotheses]
        total += getattr(compared[hypotheses[0]], length)
    utterances.require_all_good()
    if not total:
        raise UserError(f"The transcripts of {utterances.title} hold only punctuation. Tune on others.")

    distances = np.abs(np.array(pairs) - usual).sum(1)
    best = int(np.lexsort([distances, errors])[0])  # of equally good pairs, the nearest to the defaults
    search.weights = pairs[best]
    for option, value, values in zip(("--lm-weights", "--word-scores"), search.weights, tried, strict=True):
        if len(values) > 2 and value in (values[0], values[-1]):
            log.info("The best of %s, %g, is at the edge of those tried. One beyond it may be better.", option, value)
    grid = [{**pair._asdict(), name: count / total} for pair, count in zip(pairs, errors.tolist(), strict=True)]
    return {name: grid[best][name], "utterances": len(utterances), "grid": grid}

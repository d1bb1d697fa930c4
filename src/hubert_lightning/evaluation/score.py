"""`hubert score`: a recogniser's error rates, as a paper gives them."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hubert_lightning.data.references import report_changes
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation import errors_file
from hubert_lightning.evaluation.comparison import Comparison
from hubert_lightning.evaluation.error_rates import error_rates, error_rates_by, paired_test
from hubert_lightning.evaluation.tuning import tune_weights
from hubert_lightning.inference.decoding import Decoding
from hubert_lightning.inference.listener import CtcListener, DecoderListener, Listener, open_listener, set_decoding
from hubert_lightning.inference.options import require_new
from hubert_lightning.inference.utterances import Utterance, Utterances, transcribed_utterances
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.models.config import Streams
from hubert_lightning.models.orthography import is_unspaced

log = logging.getLogger(__name__)

SEARCH_OPTIONS = ("lm", "tune", "lm_weights", "word_scores", "lexicon", "beam", "lm_weight", "word_score")


def score(
    model: str,
    source: list[str],
    errors: Path | None = None,
    against: str | None = None,
    fold_case: bool = False,
    drop_punctuation: bool = False,
    lm: Path | None = None,
    lexicon: Path | None = None,
    beam: int | None = None,
    lm_weight: float | None = None,
    word_score: float | None = None,
    tune: str | None = None,
    lm_weights: list[float] | None = None,
    word_scores: list[float] | None = None,
    streams: Streams | None = None,
    batch_seconds: float | None = None,
    device: str = "auto",
    precision: Precision = "auto",
    length_penalty: float | None = None,
    length_limit: float | None = None,
    ctc_weight: float | None = None,
    whole_seconds: float | None = None,
) -> dict[str, Any]:
    """Word and character error rates with 95% intervals, in all and by speaker and language.

    The references are brought to the model's case, and lose the punctuation that it cannot write.

    Args:
        model: A fine-tuned model: a checkpoint, a run folder, or a Hugging Face name or folder.
        source: Transcribed audio or video: files, folders, manifests or prepared corpora.
        errors: A .jsonl file to write, with each utterance's reference, hypothesis and errors.
        against: For a paired test, another model, which is decoded in the same way, or an earlier --errors file.
        fold_case: Compare in lower case, even if the model writes both cases.
        drop_punctuation: Compare without punctuation, even if the model writes it.
        lm: An n-gram model over words or characters, in ARPA or KenLM form, for beam search with a CTC model.
            Without it, such a model is decoded greedily.
        lexicon: With --lm, the words to search among, one per line. By default the language model's own.
        beam: The hypotheses kept at each step: with --lm 100 by default, and with a decoder the model's own.
        lm_weight: With --lm, multiplies its log10 probability. Default: 2 over words, 0.5 over characters.
        word_score: With --lm, is added for each word, or each character. Default: -1 over words, 0 over characters.
        tune: With --lm, other transcribed audio on which to choose whichever of those two is not given.
        lm_weights: With --tune, the weights to try. By default, five.
        word_scores: With --tune, the word scores to try with each. By default, five.
        streams: For an audio-visual model: both, audio or lips, which every file must then have. By default, all
            that the model and each file have.
        batch_seconds: Audio encoded at once. It changes speed and memory, not the text.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is bf16 where the device has instructions for it.
        length_penalty: With a decoder, a hypothesis's log probability is divided by its length to this power.
        length_limit: With a decoder, the most pieces for each frame.
        ctc_weight: With a decoder and a joint CTC head, that head's share in the scores.
        whole_seconds: With a decoder, a longer recording is cut at pauses. These four are the model's by default.
    """
    decoding = Decoding(
        lm, lexicon, beam, lm_weight, word_score, length_penalty, length_limit, ctc_weight, whole_seconds
    )
    require_tuning(decoding, tune, lm_weights, word_scores)
    grid = (lm_weights if lm_weight is None else [lm_weight]), (word_scores if word_score is None else [word_score])
    if errors:
        if Path(errors).suffix.lower() != errors_file.SUFFIX:
            raise UserError(f"--errors writes JSON Lines. Name it {Path(errors).with_suffix(errors_file.SUFFIX)}.")
        require_new(Path(errors))
    utterances, development = transcribed_utterances(source), transcribed_utterances(tune) if tune else None
    if errors or against:
        utterances.require_distinct(lambda utterance: utterance.id)
    tuned_on = _count_shared(utterances, development) if development else 0

    def load(name: str) -> _System:
        listener = open_listener(name, streams, batch_seconds, device, precision)
        return _System(listener, Comparison(listener.vocabulary, fold_case, drop_punctuation))

    # Whatever can be refused is refused before any audio is encoded.
    ours, other, their_hypotheses = load(model), None, []
    if against and str(against).lower().endswith(errors_file.SUFFIX):
        their_hypotheses = errors_file.read_hypotheses(Path(against), utterances, ours.compare)
    elif against:
        other = load(against)
        if other.listener.vocabulary.kind != ours.listener.vocabulary.kind:
            raise UserError(f"Only one of {model} and {against} writes phones. Compare two models of one kind.")
    set_decoding(decoding, *(each.listener for each in (ours, other) if each))
    changes = report_changes((each.text or "" for each in utterances), ours.listener.vocabulary)
    if is_unspaced(each.text or "" for each in utterances):
        log.info("The references have no spaces between their words, so go by `cer` and not by `wer`.")

    weights, tuning = ours.choose_weights(development, *grid)
    heard = ours.transcribe(utterances)
    found = [ours.compare(each.text or "", hypothesis) for each, hypothesis in heard]
    result = error_rates(found) | {"untranscribed": utterances.passed_over, "references": changes, **weights}
    if tuned_on:
        result["also_tuned_on"] = tuned_on
    if errors and heard:
        errors_file.write_errors(Path(errors), [each for each, _ in heard], found)
    if len(heard) < len(utterances) and result["wer"] is not None:
        log.info("On the %d utterances that could be used, the WER is %.4f.", len(heard), result["wer"])
    utterances.require_all_good()

    if against:
        compare = ours.compare
        their_weights: dict[str, Any] = {}
        if other:
            their_weights, _ = other.choose_weights(development, *grid)
            their_hypotheses = [hypothesis for _, hypothesis in other.transcribe(utterances)]
            utterances.require_all_good()
            compare = replace(compare, other=other.listener.vocabulary)
        own = [compare(each.text or "", hypothesis) for each, hypothesis in heard]
        theirs = [compare(each.text or "", text) for each, text in zip(utterances, their_hypotheses, strict=True)]
        result["against"] = {"other": str(against), **paired_test(own, theirs), **their_weights}
    for name in ("speaker", "language"):
        groups = [getattr(each, name) for each, _ in heard]
        if any(groups):
            result[f"by_{name}"] = error_rates_by(name, groups, found)
    return result | tuning


@dataclass(frozen=True)
class _System:
    """A model with its way of decoding."""

    listener: Listener
    compare: Comparison

    def choose_weights(
        self, development: Utterances | None, lm_weights: list[float] | None, word_scores: list[float] | None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The search's settings, and how its weights were chosen."""
        listener = self.listener
        tuning: dict[str, Any] = {}
        if isinstance(listener, DecoderListener):
            return listener.settings, tuning
        if not isinstance(listener, CtcListener) or listener.search is None:
            return {}, tuning
        if development:
            tuning["tuning"] = tune_weights(
                listener, listener.search, development, lm_weights, word_scores, self.compare
            )
        return listener.search.weights._asdict(), tuning

    def transcribe(self, utterances: Utterances) -> list[tuple[Utterance, str]]:
        return [(utterance, each.text) for utterance, each in self.listener.transcribe(utterances, "score")]


def require_options(tune: Any, lm_weights: Any, word_scores: Any, **options: Any) -> None:
    require_tuning(Decoding(**options), tune, lm_weights, word_scores)


def require_tuning(
    decoding: Decoding, tune: str | None, lm_weights: list[float] | None, word_scores: list[float] | None
) -> None:
    if tune and not decoding.lm:
        raise UserError("Only beam search uses --tune. Give --lm too.")
    _require_values("--lm-weight", decoding.lm_weight, lm_weights, tune)
    _require_values("--word-score", decoding.word_score, word_scores, tune)
    if tune and decoding.lm_weight is not None and decoding.word_score is not None:
        raise UserError("With both --lm-weight and --word-score given, --tune has nothing to choose. Leave one out.")


def _require_values(option: str, fixed: float | None, values: list[float] | None, tune: str | None) -> None:
    if values and not tune:
        raise UserError(f"Only tuning uses {option}s. Give --tune too, or one value as {option}.")
    if values and fixed is not None:
        raise UserError(f"Give either {option} or {option}s.")
    if not all(map(math.isfinite, values or ())):
        raise UserError(f"{option}s has an infinite value. Give numbers.")


def _count_shared(utterances: Utterances, development: Utterances) -> int:
    tuned_on = {(each.id, each.text) for each in development}
    if shared := sum((each.id, each.text) in tuned_on for each in utterances):
        log.warning("%d of the scored utterances are also tuned on, so the scores will be too good.", shared)
    return shared

"""Speech to text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.inference.beam_search import BeamSearch
from hubert_lightning.inference.options import one_device, require_positive
from hubert_lightning.inference.utterances import Utterances
from hubert_lightning.interop.loading import load_recognizer
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models.config import Streams
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.windows import map_windows

BEAM, LM_WEIGHT, WORD_SCORE = 100, 2.0, -1.0


def transcribe(
    model: str,
    files: list[str],
    lm: Path | None = None,
    lexicon: Path | None = None,
    beam: int | None = None,
    lm_weight: float | None = None,
    word_score: float | None = None,
    streams: Streams | None = None,
    batch_seconds: float | None = None,
    device: str = "auto",
    precision: Precision = "auto",
) -> Iterator[dict[str, Any]]:
    """Print a line per file: its path, a tab and its text. With --json, each line also has word times in seconds.

    Args:
        model: A fine-tuned model: a checkpoint, a run folder, or a Hugging Face name or folder.
        files: Audio or video files of any length.
        lm: A word n-gram model, in ARPA or KenLM form, for beam search. Without it, decoding is greedy.
        lexicon: With --lm, the words to search among, one per line. By default those of the ARPA file.
        beam: With --lm, the hypotheses kept at each frame. Default: 100.
        lm_weight: With --lm, multiplies its log10 probability. Default: 2.
        word_score: With --lm, is added for each word. Default: -1.
        streams: For an audio-visual model: both, audio or lips, which every file must then have. By default, all
            that the model and each file have.
        batch_seconds: Audio encoded at once. It changes speed and memory, not the text.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is bf16 where the device has instructions for it.
    """
    of_search = {"--lexicon": lexicon, "--beam": beam, "--lm-weight": lm_weight, "--word-score": word_score}
    if not lm and (given := [name for name, value in of_search.items() if value is not None]):
        raise UserError(f"Only beam search uses {' and '.join(given)}. Give --lm too.")
    require_positive(beam=beam, batch_seconds=batch_seconds)
    where, inputs = one_device(device), Utterances(files, transcripts=False)
    recognizer = load_recognizer(model).to(where)
    encoder = recognizer.encoder.with_settings(streams=recognizer.encoder.config.narrowed_to(streams))
    if streams == "both" and not (encoder.input_spec.hears and encoder.input_spec.sees):
        raise UserError(
            f"{model} takes only {'audio' if encoder.input_spec.hears else 'lips'}. Leave out --streams both."
        )
    recognizer.encoder, rate = for_inference(encoder, where, precision), encoder.config.input_spec.frame_rate
    weights = LM_WEIGHT if lm_weight is None else lm_weight, WORD_SCORE if word_score is None else word_score
    search = BeamSearch(recognizer.vocabulary, rate, lm, lexicon, beam or BEAM, *weights) if lm else None

    def encode(pack: Pack) -> Tensor:
        """Read back once for the whole pack: the scores for a search, and otherwise the best symbols."""
        with torch.no_grad(), autocast(where, precision):
            scores = recognizer(pack)
        return (scores if search else scores.argmax(1)).cpu()

    def paths() -> Iterator[list[int]]:
        """For each recording, a symbol per frame."""
        recordings = inputs.streams(encoder.config.input_spec, needs_both=streams == "both")
        path: list[int] = []
        for rows, is_last in map_windows(encode, recordings, where, encoder.input_spec, batch_seconds):
            path += search.advance(rows, is_last) if search else rows.tolist()
            if is_last:
                yield path
                path = []

    for utterance, words in inputs.named(map(recognizer.vocabulary.words, paths())):
        times = [{"word": text, "start": start / rate, "end": end / rate} for text, start, end in words]
        yield {"path": utterance.name, "text": " ".join(word.text for word in words), "words": times}
    inputs.require_all_good()

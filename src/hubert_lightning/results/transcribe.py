"""Speech to text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hubert_lightning.devices import choose_devices
from hubert_lightning.errors import UserError
from hubert_lightning.interop.loading import load_recognizer
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models.config import Streams
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.windows import map_windows
from hubert_lightning.results.audio_files import existing, stream_file
from hubert_lightning.results.beam_search import BeamSearch


def transcribe(
    model: str,
    files: list[str],
    lm: Path | None = None,
    lexicon: Path | None = None,
    beam: int = 100,
    lm_weight: float = 2.0,
    word_score: float = -1.0,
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
        lexicon: The words to search among, one per line. By default those of the ARPA file.
        beam: Hypotheses kept at each frame.
        lm_weight: Multiplies the language model's log10 probability.
        word_score: Added for each word.
        streams: For an audio-visual model: both, audio or lips. By default, all that the model and the file have.
        batch_seconds: Audio encoded at once. It changes speed and memory, not the text.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is bf16 where the device has instructions for it.
    """
    if lexicon and not lm:
        raise UserError("--lexicon is for beam search. Give --lm too.")
    where, paths = choose_devices(device)[0], existing(files)
    recognizer = load_recognizer(model).to(where)
    encoder = recognizer.encoder.with_settings(streams=recognizer.encoder.config.narrowed_to(streams))
    recognizer.encoder, rate = for_inference(encoder, where, precision), encoder.config.intake.frame_rate
    recordings = (stream_file(path, encoder.config.intake) for path in paths)
    search = BeamSearch(recognizer.vocabulary, rate, lm, lexicon, beam, lm_weight, word_score) if lm else None

    def encode(pack: Pack) -> Tensor:
        """Read back once for the whole pack: the scores for a search, and otherwise the best symbols."""
        with torch.no_grad(), autocast(where, precision):
            scores = recognizer(pack)
        return (scores if search else scores.argmax(1)).cpu()

    names = iter(files)
    path: list[int] = []
    for rows, is_last in map_windows(encode, recordings, where, encoder.intake, batch_seconds):
        path += search.advance(rows, is_last) if search else rows.tolist()
        if is_last:
            words, path = recognizer.vocabulary.words(path), []
            times = [{"word": text, "start": start / rate, "end": end / rate} for text, start, end in words]
            yield {"path": next(names), "text": " ".join(word.text for word in words), "words": times}

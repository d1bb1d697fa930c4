"""Speech to text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hubert_lightning.inference.beam_search import open_search, require_search_options
from hubert_lightning.inference.listener import Listener
from hubert_lightning.inference.options import title_unless_printing
from hubert_lightning.inference.utterances import Utterances
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.models.config import Streams


def transcribe(
    model: str,
    source: list[str],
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
    """Print a line per utterance: its path or id, a tab and its text. With --json, it also has word times in seconds.

    Args:
        model: A fine-tuned model: a checkpoint, a run folder, or a Hugging Face name or folder.
        source: Audio or video files of any length, folders, manifests or prepared corpora.
        lm: An n-gram model over words or characters, in ARPA or KenLM form, for beam search. Without it, decoding
            is greedy.
        lexicon: With --lm, the words to search among, one per line. By default the language model's own.
        beam: With --lm, the hypotheses kept at each frame. Default: 100.
        lm_weight: With --lm, multiplies its log10 probability. Default: 2 over words, 0.5 over characters.
        word_score: With --lm, is added for each word, or each character. Default: -1 over words, 0 over characters.
        streams: For an audio-visual model: both, audio or lips, which every file must then have. By default, all
            that the model and each file have.
        batch_seconds: Audio encoded at once. It changes speed and memory, not the text.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is bf16 where the device has instructions for it.
    """
    options: dict[str, Any] = {"lexicon": lexicon, "beam": beam, "lm_weight": lm_weight, "word_score": word_score}
    require_search_options(lm, **options)
    utterances = Utterances(source, transcripts=False)
    listener = Listener(model, streams, batch_seconds, device, precision)
    search, rate = open_search(listener.vocabulary, listener.rate, lm, **options) if lm else None, listener.rate
    for utterance, words in listener.transcribe(utterances, search, title_unless_printing("transcribe")):
        times = [{"word": text, "start": start / rate, "end": end / rate} for text, start, end in words]
        yield utterance.result(text=" ".join(word.text for word in words), words=times)
    utterances.require_all_good()

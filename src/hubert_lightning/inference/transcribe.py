"""Speech to text."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hubert_lightning.inference.decoding import Decoding
from hubert_lightning.inference.listener import open_listener, set_decoding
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
    length_penalty: float | None = None,
    length_limit: float | None = None,
    ctc_weight: float | None = None,
    whole_seconds: float | None = None,
) -> Iterator[dict[str, Any]]:
    """Print a line per utterance: its path or id, a tab and its text. --json adds a CTC model's word times in seconds.

    Args:
        model: A fine-tuned model: a checkpoint, a run folder, or a Hugging Face name or folder.
        source: Audio or video files of any length, folders, manifests or prepared corpora.
        lm: An n-gram model over words or characters, in ARPA or KenLM form, for beam search with a CTC model.
            Without it, such a model is decoded greedily.
        lexicon: With --lm, the words to search among, one per line. By default the language model's own.
        beam: The hypotheses kept at each step: with --lm 100 by default, and with a decoder the model's own.
        lm_weight: With --lm, multiplies its log10 probability. Default: 2 over words, 0.5 over characters.
        word_score: With --lm, is added for each word, or each character. Default: -1 over words, 0 over characters.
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
    utterances = Utterances(source, transcripts=False)
    listener = open_listener(model, streams, batch_seconds, device, precision)
    set_decoding(decoding, listener)
    rate = listener.rate
    for utterance, (text, words) in listener.transcribe(utterances, title_unless_printing("transcribe")):
        times = [{"word": word, "start": start / rate, "end": end / rate} for word, start, end in words or ()]
        yield utterance.result(text=text, words=None if words is None else times)
    utterances.require_all_good()

"""How much of a corpus is silence or steady noise, judged on a sample of its seconds."""

import numpy as np
import soundfile

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.loudness import is_silent

SAMPLED_SECONDS = 400
MOSTLY = 0.5


def silence_share(corpus: Corpus) -> float:
    """It needs no model, and does not depend on the level. Music and passing noises count as sound."""
    ends = corpus.num_samples.cumsum()
    count = int(np.clip(ends[-1] // SAMPLE_RATE, 1, SAMPLED_SECONDS))
    middles = (np.arange(count) + 0.5) * (ends[-1] / count)
    numbers = ends.searchsorted(middles, side="right")
    lengths = corpus.num_samples[numbers]
    firsts = np.minimum(middles - (ends[numbers] - lengths) - SAMPLE_RATE / 2, lengths - SAMPLE_RATE).clip(0)
    silent = 0
    for number, first in zip(numbers.tolist(), firsts.astype(int).tolist(), strict=True):
        with corpus.open_field(number, "flac") as flac:
            silent += is_silent(soundfile.read(flac, SAMPLE_RATE, first, dtype="float32")[0])
    return silent / count


def silence_caution(corpus: Corpus, share: float, option: str) -> str:
    return (
        f"About {share:.0%} of {corpus.location} is silence or steady noise. Units are then spent on it, and say much "
        f"less about speech. To leave it out, prepare the source anew with {option}."
    )

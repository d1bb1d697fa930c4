"""How much of a corpus is silence or steady noise, judged on a sample of its seconds."""

import numpy as np
import soundfile

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.frames import SAMPLE_RATE

SAMPLED_SECONDS = 400
FRAME = SAMPLE_RATE // 20
BAND_EDGES_HZ = np.array([150, 600, 1200, 2400, 4000])
LEAST_SWING_DB = 11  # syllables swing by more even in loud noise, and steady noise by less
FLOOR = 1e-6  # about the power in a band of one step of 16 bits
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


def is_silent(audio: np.ndarray) -> bool:
    """Whether the level stays nearly the same in every band."""
    if len(audio) < 2 * FRAME:
        return not audio.any()
    frames = audio[: len(audio) // FRAME * FRAME].reshape(-1, FRAME)
    power = np.abs(np.fft.rfft(frames * np.hanning(FRAME))) ** 2
    bands = np.add.reduceat(power, BAND_EDGES_HZ * FRAME // SAMPLE_RATE, axis=1)[:, :-1]  # (frames, bands)
    return bool(np.ptp(10 * np.log10(bands + FLOOR), axis=0).max() < LEAST_SWING_DB)


def silence_caution(corpus: Corpus, share: float, option: str) -> str:
    return (
        f"About {share:.0%} of {corpus.location} is silence or steady noise. Units are then spent on it, and say much "
        f"less about speech. To leave it out, prepare the source anew with {option}."
    )

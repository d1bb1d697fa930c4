"""Any audio file as 16 kHz mono, and 16 kHz mono as FLAC."""

import io
from collections.abc import Iterator

import numpy as np
import soundfile
import soxr

from hubert_lightning.frames import SAMPLE_RATE, WINDOW
from hubert_lightning.media.decoders import BadAudio, Decoder

FULL_SCALE = 1 << 15
SAMPLE_RATES = range(1_000, 768_001)
OVERSHOOT_SECONDS = 0.5  # how far a segment may run past the end of its recording
MAX_LOST_SHARE = 0.25


class TooShort(BadAudio):
    def __init__(self, num_samples: int) -> None:
        super().__init__(f"too short ({num_samples} samples at 16 kHz, and a frame needs {WINDOW})")


def resampled_blocks(decoder: Decoder, start: float = 0.0, end: float | None = None) -> Iterator[np.ndarray]:
    """Successive blocks of 16 kHz mono float32. Their peaks are not limited, so they may pass 1."""
    rate = decoder.rate
    if rate not in SAMPLE_RATES:
        raise BadAudio(f"unreadable (its sample rate is {rate} Hz)")
    first, end = round(start * rate), end or decoder.end
    wanted = None if end is None else round(end * rate) - first
    resampler = None if rate == SAMPLE_RATE else soxr.ResampleStream(rate, SAMPLE_RATE, 1)
    taken = given = 0
    for block in decoder.blocks(first):
        if wanted is not None:
            block = block[: wanted - taken]
        if not np.isfinite(block).all():
            raise BadAudio("non-finite (it holds NaN or infinite samples)")
        taken += len(block)
        block = resampler.resample_chunk(block) if resampler else block
        given += len(block)
        yield block
        if taken == wanted:
            break
    if (start and not taken) or (wanted is not None and wanted - taken > OVERSHOOT_SECONDS * rate):
        raise BadAudio(f"beyond the end (the recording lasts {decoder.seconds:.2f} s; start and end are in seconds)")
    if not taken:
        raise BadAudio("empty")
    if decoder.lost_seconds > MAX_LOST_SHARE * taken / rate:
        raise BadAudio(f"damaged (over {MAX_LOST_SHARE:.0%} of it cannot be decoded)")
    tail = resampler.resample_chunk(np.zeros(0, np.float32), last=True) if resampler else np.zeros(0, np.float32)
    if given + len(tail) < WINDOW:
        raise TooShort(given + len(tail))
    yield tail


def limit_peak(audio: np.ndarray) -> np.ndarray:
    """Turn down audio that would clip in 16 bits, as lossy codecs, resampling and float files can give."""
    excess = max(float(audio.max()) * FULL_SCALE / (FULL_SCALE - 1), -float(audio.min()))
    return audio / excess if excess > 1 else audio


def encode_flac(audio: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    scaled = limit_peak(audio) * FULL_SCALE
    soundfile.write(buffer, np.rint(scaled, out=scaled).astype(np.int16), SAMPLE_RATE, format="FLAC")
    return buffer.getvalue()

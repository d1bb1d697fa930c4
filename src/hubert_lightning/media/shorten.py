"""SPHERE files compressed with shorten, as LDC ships its corpora. FFmpeg cannot decode their mu-law, or seek in any."""

import importlib.util
import io
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import soundfile

from hubert_lightning.media.decoder_base import BadAudio, Decoder

HEADER_BYTES = 1024
BLOCK_SECONDS = 10


def is_shortened(head: bytes) -> bool:
    return head.startswith(b"NIST_1A") and b"embedded-shorten" in head


class ShortenDecoder(Decoder):
    length_is_stated = True

    def __init__(self, source: Path | bytes) -> None:
        if not importlib.util.find_spec("desphere"):
            raise BadAudio("SPHERE compressed with shorten (install the `sphere` extra, or convert it with sph2pipe)")
        import desphere

        self._data = source if isinstance(source, bytes) else source.read_bytes()
        try:
            header = desphere.SphereHeader.parse(self._data)
            self.rate, self.num_channels, self._coding = header.sample_rate, header.channel_count, header.sample_coding
            self.seconds = header.sample_count / self.rate
        except (desphere.DesphereError, ZeroDivisionError) as error:
            raise BadAudio(f"unreadable (its SPHERE header is faulty: {error})") from None

    def blocks(self, first: int) -> Iterator[np.ndarray]:
        import desphere

        try:
            wav = _as_wav(self._data)
        except desphere.DesphereError as error:
            raise BadAudio(f"unreadable (its {self._coding} cannot be decoded: {error}; try sph2pipe)") from None
        with soundfile.SoundFile(io.BytesIO(wav)) as file:
            file.seek(min(first, file.frames))
            while len(block := file.read(BLOCK_SECONDS * self.rate, dtype="float32", always_2d=True)):
                yield self.downmix(block.T)


@lru_cache(maxsize=1)  # the file can only be decoded whole, and its segments are read one after another
def _as_wav(data: bytes) -> bytes:
    import desphere

    return desphere.transcode_bytes(data)

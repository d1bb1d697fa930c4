"""A prepared corpus: 16 kHz mono FLAC, a JSON and optionally mouth crops per utterance."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import soundfile

from hubert_lightning.corpus.jpeg_frames import decode_sheets
from hubert_lightning.corpus.shards import ShardSet
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE, VIDEO_RATE, count_frames


@dataclass(frozen=True)
class Utterance:
    key: str
    audio: np.ndarray
    """(samples,) float32 in [-1, 1], unless int16 was asked for."""
    metadata: dict[str, Any]
    """`id`, and `text`, `speaker` and `language` where they are known."""
    video: np.ndarray | None = None
    """(frames, 96, 96) uint8 crops of the mouth, one per 40 ms frame of the audio, if they were asked for."""


class _Flac(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Or soundfile would seek again after each read, which in FLAC is a search."""
        return False


class Corpus(ShardSet):
    kind = "corpus"
    made_by = "hubert prepare"
    stage = "prepare"

    @property
    def num_samples(self) -> np.ndarray:
        return self.index["num_samples"]

    @property
    def has_video(self) -> bool:
        return self.header["settings"].get("video", False)

    def require_video(self) -> None:
        if not self.has_video:
            raise UserError(
                f"{self.location} has no video. Prepare its source into a new folder with `hubert prepare --video`."
            )

    def read(
        self,
        numbers: range | np.ndarray,
        video: bool = False,
        spans: Sequence[tuple[int, int]] | None = None,
        dtype: str = "float32",
    ) -> Iterator[Utterance]:
        """With `spans`, only the part from each one's first sample up to its second is read and decoded."""
        if video:
            self.require_video()
        for place, sample in enumerate(self.samples(numbers, as_files=True, in_part=spans is not None)):
            try:
                with _Flac(sample["flac"]) as file:
                    num_samples = file.frames
                    first, after = spans[place] if spans else (0, num_samples)
                    if first:
                        file.seek(first)
                    audio = file.read(min(after, num_samples) - first, dtype)
                if len(audio) != min(after, num_samples) - first:
                    raise ValueError("its audio ends early")
                metadata = json.load(sample["json"])
                mouths = None
                if video:
                    skipped = first * VIDEO_RATE // SAMPLE_RATE
                    wanted = range(skipped, skipped + count_frames(len(audio), VIDEO_RATE))
                    mouths = decode_sheets(sample, count_frames(num_samples, VIDEO_RATE), wanted)
            except (soundfile.LibsndfileError, KeyError, OSError, ValueError) as error:
                raise self._damaged(sample["__url__"], f"is damaged at {sample['__key__']} ({error})") from None
            yield Utterance(sample["__key__"], audio, metadata, mouths)

"""The audio and video files named on a command line."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from hubert_lightning.corpus.audio import limit_peak, stream_audio
from hubert_lightning.errors import UserError
from hubert_lightning.frames import MOUTH_SIZE, VIDEO_RATE, count_frames
from hubert_lightning.models.clip import Clip, Intake


def existing(files: Sequence[str]) -> list[Path]:
    """A wrong path is refused at once, before any model is loaded."""
    for file in files:
        if not Path(file).is_file():
            raise UserError(f"{file} is not a file. Name audio or video files, for example with folder/*.wav.")
    return list(map(Path, files))


def read_file(path: Path, intake: Intake) -> Clip:
    blocks = list(stream_file(path, intake))
    audio = torch.from_numpy(limit_peak(np.concatenate([block.audio for block in blocks])))
    videos = [block.video for block in blocks if block.video is not None]
    return replace(blocks[0], audio=audio, video=torch.cat(videos) if videos else None)


def stream_file(path: Path, intake: Intake) -> Iterator[Clip]:
    """Successive blocks. A model that takes both streams makes do with the one that a file has."""
    audio = map(torch.from_numpy, stream_audio(path))
    if not intake.sees:
        return map(Clip, audio)
    from hubert_lightning.corpus.video import media_streams, stream_mouths

    has_audio, has_video = media_streams(path)
    if intake.hears and not has_video:
        return map(Clip, audio)
    mouths = map(torch.from_numpy, stream_mouths(path))
    return _in_step(audio, chain.from_iterable(mouths), path) if has_audio else map(Clip.silent, mouths)


def _in_step(audio: Iterator[torch.Tensor], mouths: Iterator[torch.Tensor], path: Path) -> Iterator[Clip]:
    """The last picture stays on screen if the audio goes on a little longer."""
    num_samples = num_frames = repeated = 0
    last = torch.zeros(MOUTH_SIZE, MOUTH_SIZE, dtype=torch.uint8)
    for block in audio:
        num_samples += len(block)
        wanted = count_frames(num_samples, VIDEO_RATE) - num_frames
        frames = [last, *islice(mouths, wanted)]
        last, missing = frames[-1], wanted + 1 - len(frames)
        num_frames, repeated = num_frames + wanted, repeated + missing
        if repeated > VIDEO_RATE:
            raise UserError(f"{path}: the picture ends over a second before the sound. Cut them to one length.")
        yield Clip(block, torch.stack(frames + [last] * missing)[1:])

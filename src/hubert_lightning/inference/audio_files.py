"""The audio and video files named on a command line."""

import logging
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from hubert_lightning.errors import UserError
from hubert_lightning.frames import MOUTH_SIZE, VIDEO_RATE, WINDOW, count_frames
from hubert_lightning.media.audio import limit_peak, stream_audio
from hubert_lightning.models.clip import Clip, InputSpec

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class AudioFiles:
    """Files of which any may be bad. That one is named, the others are done, and then the command fails.

    A model reads ahead of its results, on a GPU from another thread, so the two sides meet in a queue.
    """

    def __init__(self, files: Sequence[str]) -> None:
        self.files = files
        self._faults: dict[int, str] = {}  # by place among the files
        self._begun: deque[int] = deque()  # those that the model has been given and has not yet answered
        if files and not any(map(os.path.isfile, files)):  # before any model is loaded
            raise _not_a_file(files[0])

    def clips(self, input_spec: InputSpec) -> Iterator[Clip]:
        """Each good file, whole."""
        for number in range(len(self.files)):
            blocks = list(self._blocks(number, input_spec, False))
            if number not in self._faults:
                self._begun.append(number)
                audio = torch.from_numpy(limit_peak(np.concatenate([block.audio for block in blocks])))
                videos = [block.video for block in blocks if block.video is not None]
                yield replace(blocks[0], audio=audio, video=torch.cat(videos) if videos else None)

    def streams(self, input_spec: InputSpec, needs_both: bool) -> Iterator[Iterator[Clip]]:
        """Each file in successive blocks. One that fails midway ends there, and `named` drops its result."""
        for number in range(len(self.files)):
            blocks, opening = self._blocks(number, input_spec, needs_both), []
            for block in blocks:
                opening.append(block)
                if sum(len(each.audio) for each in opening) >= WINDOW:  # the least that a model can be given
                    self._begun.append(number)
                    yield chain(opening, blocks)
                    break

    def named(self, results: Iterable[Result]) -> Iterator[tuple[str, Result]]:
        """Given a result for each of `clips` or `streams`, the good files with theirs."""
        for result in results:
            if (number := self._begun.popleft()) not in self._faults:
                yield self.files[number], result

    def require_all_good(self) -> None:
        if self._faults:
            count = f"{len(self._faults)} of {len(self.files)} files could not be used. " * (len(self.files) > 1)
            raise UserError(count + next(iter(self._faults.values())))

    def _blocks(self, number: int, input_spec: InputSpec, needs_both: bool) -> Iterator[Clip]:
        try:
            yield from _stream_file(Path(self.files[number]), input_spec, needs_both)
        except UserError as error:
            self._faults[number] = str(error)
            if len(self.files) > 1:
                log.error("Left out: %s", error)


def _not_a_file(file: object) -> UserError:
    return UserError(f"{file} is not a file. Name audio or video files, for example with folder/*.wav.")


def _stream_file(path: Path, input_spec: InputSpec, needs_both: bool) -> Iterator[Clip]:
    """Unless it `needs_both`, a model that takes both streams makes do with the one that a file has."""
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises where a folder cannot be entered
        raise _not_a_file(path)
    audio = map(torch.from_numpy, stream_audio(path))
    if not input_spec.sees:
        return map(Clip, audio)
    from hubert_lightning.media.video import media_streams, stream_mouths

    has_audio, has_video = media_streams(path)
    if needs_both and not (has_audio and has_video):
        lacking = "video" if has_audio else "audio"
        raise UserError(f"{path} has no {lacking}. Leave out --streams both to use what each file has.")
    if input_spec.hears and not has_video:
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
    if len(list(islice(mouths, VIDEO_RATE + 1))) > VIDEO_RATE:
        raise UserError(f"{path}: the sound ends over a second before the picture. Cut them to one length.")

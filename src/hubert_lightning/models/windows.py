"""Running a model over utterances of any length in packs of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hubert_lightning.frames import FRAME_RATE, HOP, count_frames, count_samples
from hubert_lightning.models.pack import Pack

WINDOW_FRAMES = 40 * FRAME_RATE  # longer utterances are encoded in windows of this size
CONTEXT_FRAMES = 4 * FRAME_RATE  # a window's edges serve only as context
CPU_PACK_FRAMES = 30 * FRAME_RATE  # small enough to stay in cache
GPU_PACK_FRAMES = 400 * FRAME_RATE


@dataclass(frozen=True)
class _Window:
    audio: Tensor
    utterance: Tensor
    kept: slice
    is_last: bool


def _windows(utterance: Tensor) -> Iterator[_Window]:
    total, done = count_frames(len(utterance)), 0
    while done < total:
        first = max(0, min(done - CONTEXT_FRAMES, total - WINDOW_FRAMES))
        is_last = first + WINDOW_FRAMES >= total
        end = total if is_last else first + WINDOW_FRAMES - CONTEXT_FRAMES
        audio = utterance[first * HOP : None if is_last else count_samples(first + WINDOW_FRAMES)]
        yield _Window(audio, utterance, slice(done - first, end - first), is_last)
        done = end


def _packs(utterances: Iterable[Tensor], budget: int) -> Iterator[Sequence[_Window]]:
    windows: list[_Window] = []
    filled = 0
    for utterance in utterances:
        for window in _windows(utterance):
            size = count_frames(len(window.audio))
            if windows and filled + size > budget:
                yield windows
                windows, filled = [], 0
            windows.append(window)
            filled += size
    if windows:
        yield windows


def map_frames(function: Callable[[Pack], Tensor], utterances: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Apply a function that gives a row per frame of a pack. Yields each utterance's rows, in order."""
    pieces = []
    for windows in _packs(utterances, CPU_PACK_FRAMES if device.type == "cpu" else GPU_PACK_FRAMES):
        pack = Pack.of([window.audio for window in windows], uncropped=[window.utterance for window in windows])
        for window, rows in zip(windows, function(pack.to(device)).split(pack.frames.lengths), strict=True):
            pieces.append(rows[window.kept])
            if window.is_last:
                yield torch.cat(pieces)
                pieces = []

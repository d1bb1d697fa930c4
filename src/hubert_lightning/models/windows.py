"""Running a model over utterances of any length in packs of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hubert_lightning.frames import FRAME_RATE, HOP, count_frames, count_samples
from hubert_lightning.models.pack import Pack

WHOLE_FRAMES = 40 * FRAME_RATE  # longer utterances are encoded in windows, each normalised alone
WINDOW_FRAMES = 20 * FRAME_RATE  # near the lengths that models train on; 40 s windows doubled the word errors
CONTEXT_FRAMES = 2 * FRAME_RATE  # where windows meet, this much of each serves only as context
CPU_PACK_FRAMES = 30 * FRAME_RATE  # small enough to stay in cache
GPU_PACK_FRAMES = 400 * FRAME_RATE

Audio = Tensor | Iterable[Tensor]  # a waveform, whole or in successive blocks


@dataclass(frozen=True)
class _Window:
    audio: Tensor
    kept: slice
    is_last: bool


def _windows(utterance: Audio) -> Iterator[_Window]:
    held, first = None, 0
    for block in [utterance] if isinstance(utterance, Tensor) else utterance:
        held = block if held is None else torch.cat([held, block])
        while count_frames(len(held)) > (WINDOW_FRAMES if first else WHOLE_FRAMES):
            yield _Window(held[: count_samples(WINDOW_FRAMES)], slice(first, -CONTEXT_FRAMES), is_last=False)
            held, first = held[(WINDOW_FRAMES - 2 * CONTEXT_FRAMES) * HOP :], CONTEXT_FRAMES
    assert held is not None
    yield _Window(held, slice(first, None), is_last=True)


def _packs(utterances: Iterable[Audio], budget: int) -> Iterator[Sequence[_Window]]:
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


def map_windows(
    function: Callable[[Pack], Tensor],
    utterances: Iterable[Audio],
    device: torch.device,
    pack_frames: int | None = None,
) -> Iterator[tuple[Tensor, bool]]:
    """Apply a function that gives a row per frame of a pack. Yields runs of rows, and if each ends an utterance."""
    for windows in _packs(utterances, pack_frames or (CPU_PACK_FRAMES if device.type == "cpu" else GPU_PACK_FRAMES)):
        pack = Pack.of([window.audio for window in windows])
        for window, rows in zip(windows, function(pack.to(device)).split(pack.frames.lengths), strict=True):
            yield rows[window.kept], window.is_last


def map_frames(
    function: Callable[[Pack], Tensor], utterances: Iterable[Audio], device: torch.device
) -> Iterator[Tensor]:
    """As `map_windows`, yielding each utterance's rows together."""
    pieces = []
    for rows, is_last in map_windows(function, utterances, device):
        pieces.append(rows)
        if is_last:
            yield torch.cat(pieces)
            pieces = []

"""Running a model over utterances of any length in packs of bounded size."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hubert_lightning.frames import FRAME_RATE, count_frames
from hubert_lightning.models.clip import Clip, as_clip
from hubert_lightning.models.pack import Pack

WHOLE_SECONDS = 40  # longer utterances are encoded in windows, each normalised alone
WINDOW_SECONDS = 20  # near the lengths that models train on; 40 s windows doubled the word errors
CONTEXT_SECONDS = 2  # where windows meet, this much of each serves only as context
CPU_PACK_SECONDS = 30  # small enough to stay in cache
GPU_PACK_SECONDS = 400

Recording = Clip | Tensor | Iterable[Clip | Tensor]  # a clip or a waveform, whole or in successive blocks


@dataclass(frozen=True)
class _Window:
    clip: Clip
    kept: slice
    is_last: bool


def _windows(utterance: Recording, rate: int) -> Iterator[_Window]:
    size, context = WINDOW_SECONDS * rate, CONTEXT_SECONDS * rate
    held, first = None, 0
    for block in map(as_clip, [utterance] if isinstance(utterance, Clip | Tensor) else utterance):
        held = block if held is None else held.followed_by(block)
        while count_frames(len(held.audio), rate) > (size if first else WHOLE_SECONDS * rate):
            yield _Window(held.frames(0, size, rate), slice(first, -context), is_last=False)
            held, first = held.frames(size - 2 * context, None, rate), context
    assert held is not None
    yield _Window(held, slice(first, None), is_last=True)


def _packs(utterances: Iterable[Recording], rate: int, seconds: float) -> Iterator[Sequence[_Window]]:
    windows: list[_Window] = []
    filled = 0
    for utterance in utterances:
        for window in _windows(utterance, rate):
            size = count_frames(len(window.clip.audio), rate)
            if windows and filled + size > seconds * rate:
                yield windows
                windows, filled = [], 0
            windows.append(window)
            filled += size
    if windows:
        yield windows


def map_windows(
    function: Callable[[Pack], Tensor],
    utterances: Iterable[Recording],
    device: torch.device,
    rate: int = FRAME_RATE,
    pack_seconds: float | None = None,
) -> Iterator[tuple[Tensor, bool]]:
    """Apply a function that gives a row per frame of a pack. Yields runs of rows, and if each ends an utterance."""
    pack_seconds = pack_seconds or (CPU_PACK_SECONDS if device.type == "cpu" else GPU_PACK_SECONDS)
    for windows in _packs(utterances, rate, pack_seconds):
        pack = Pack.of([window.clip for window in windows], rate=rate)
        for window, rows in zip(windows, function(pack.to(device)).split(pack.frames.lengths), strict=True):
            yield rows[window.kept], window.is_last


def map_frames(
    function: Callable[[Pack], Tensor], utterances: Iterable[Recording], device: torch.device, rate: int = FRAME_RATE
) -> Iterator[Tensor]:
    """As `map_windows`, yielding each utterance's rows together."""
    pieces = []
    for rows, is_last in map_windows(function, utterances, device, rate):
        pieces.append(rows)
        if is_last:
            yield torch.cat(pieces)
            pieces = []

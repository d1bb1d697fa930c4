"""Running a model over utterances of any length in packs of bounded size."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.frames import count_frames
from hubert_lightning.kernels import switch
from hubert_lightning.models.clip import Clip, InputSpec, as_clip
from hubert_lightning.models.pack import Pack
from hubert_lightning.system.transfer import Parcel, send, staging_buffer

WHOLE_SECONDS = 40  # longer utterances are encoded in windows, each normalised alone
WINDOW_SECONDS = 20  # near the lengths that models train on; 40 s windows doubled the word errors
CONTEXT_SECONDS = 2  # where windows meet, this much of each serves only as context
CPU_PACK_SECONDS = 30  # small enough to stay in cache
GPU_PACK_SECONDS = 400
SHORTEST_SECONDS = 0.5  # the room that even a shorter clip takes, since the position term lays zeros around each
PACKS_AHEAD = 2

Recording = Clip | Tensor | Iterable[Clip | Tensor]  # a clip or a waveform, whole or in successive blocks
Recordings = Iterable[Recording | None]  # None ends a pack


class Rows(NamedTuple):
    """The frames of some whole utterances, end to end."""

    values: Tensor
    lengths: list[int]

    def split(self) -> tuple[Tensor, ...]:
        return self.values.split(self.lengths)


@dataclass(frozen=True)
class _Window:
    clip: Clip
    kept: slice
    is_last: bool


def map_windows(
    function: Callable[[Pack], Tensor],
    utterances: Recordings,
    device: torch.device,
    input_spec: InputSpec,
    pack_seconds: float | None = None,
) -> Iterator[tuple[Tensor, bool]]:
    """Apply a function that gives a row per frame of a pack. Yields runs of rows, and if each ends an utterance."""
    for windows, pack in _packs(utterances, device, input_spec, pack_seconds):
        for window, rows in zip(windows, function(pack).split(pack.frames.lengths), strict=True):
            yield rows[window.kept], window.is_last


def map_frames(
    function: Callable[[Pack], Tensor], utterances: Recordings, device: torch.device, input_spec: InputSpec
) -> Iterator[Tensor]:
    """As `map_windows`, yielding each utterance's rows as a tensor of its own."""
    pieces = []
    for rows, is_last in map_windows(function, utterances, device, input_spec):
        pieces.append(rows)
        if is_last:
            yield torch.cat(pieces)
            pieces = []


def map_packs(
    function: Callable[[Pack], Tensor],
    utterances: Recordings,
    device: torch.device,
    input_spec: InputSpec,
    pack_seconds: float | None = None,
    whole: bool = False,
) -> Iterator[Rows]:
    """As `map_frames`, yielding together the utterances that a pack completes, so that nothing loops over them.

    With `whole`, even a long utterance is one window.
    """
    held: list[Tensor] = []  # the start of an utterance that goes on in the next pack
    unfinished = 0
    for windows, pack in _packs(utterances, device, input_spec, pack_seconds, whole):
        values, lengths = function(pack), []
        keep = np.zeros(len(values), dtype=bool)
        for window, own in zip(windows, np.split(keep, np.cumsum(pack.frames.lengths)[:-1]), strict=True):
            own[window.kept] = True
            unfinished += len(own[window.kept])
            if window.is_last:
                lengths.append(unfinished)
                unfinished = 0
        if not keep.all():
            values = values.index_select(0, send(torch.from_numpy(np.flatnonzero(keep)), values.device))
        held.append(values)
        if lengths:
            finished, rest = (torch.cat(held) if len(held) > 1 else values).split([sum(lengths), unfinished])
            held = [rest] if unfinished else []
            yield Rows(finished, lengths)


def _packs(
    utterances: Recordings, device: torch.device, input_spec: InputSpec, seconds: float | None, whole: bool = False
) -> Iterator[tuple[list[_Window], Pack]]:
    """Packs on the device. For a GPU another thread reads and builds them, while this one launches the work."""
    on_gpu, rate = switch.is_gpu(device), input_spec.frame_rate
    groups = _groups(utterances, rate, seconds or (GPU_PACK_SECONDS if on_gpu else CPU_PACK_SECONDS), whole)
    packs = ((group, Pack.of([each.clip for each in group], rate=rate, tables=input_spec.tables)) for group in groups)
    if not on_gpu:
        yield from packs
        return
    parcels = ((group, Parcel.of(pack, lambda size: staging_buffer(size, device))) for group, pack in packs)
    with ThreadPoolExecutor(1) as builder:
        pending = deque(builder.submit(next, parcels, None) for _ in range(PACKS_AHEAD))
        while built := pending.popleft().result():
            pending.append(builder.submit(next, parcels, None))
            yield built[0], built[1].open(device)


def _groups(utterances: Recordings, rate: int, seconds: float, whole: bool) -> Iterator[list[_Window]]:
    group: list[_Window] = []
    filled = 0.0
    for utterance in utterances:
        if utterance is None:
            filled = float("inf")
            continue
        for window in _windows(utterance, rate, whole):
            size = max(count_frames(len(window.clip.audio), rate), SHORTEST_SECONDS * rate)
            if group and filled + size > seconds * rate:
                yield group
                group = []
            filled = filled + size if group else size
            group.append(window)
    if group:
        yield group


def _windows(utterance: Recording, rate: int, whole: bool) -> Iterator[_Window]:
    size, context = WINDOW_SECONDS * rate, CONTEXT_SECONDS * rate
    held, first = None, 0
    for block in map(as_clip, [utterance] if isinstance(utterance, Clip | Tensor) else utterance):
        held = block if held is None else held.followed_by(block)
        while not whole and count_frames(len(held.audio), rate) > (size if first else WHOLE_SECONDS * rate):
            yield _Window(held.frames(0, size, rate), slice(first, -context), is_last=False)
            held, first = held.frames(size - 2 * context, None, rate), context
    assert held is not None
    yield _Window(held, slice(first, None), is_last=True)

"""The frames at which a recogniser writes each symbol of a known transcript, for a recording of any length.

torchaudio's `forced_align` keeps a table of frames by symbols, which for an hour would take 20 GB. So a long recording
is aligned a piece at a time, each piece settled up to a place where the model plainly hears what the transcript says.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.models.vocabulary import BLANK, frames_needed

PIECE_SECONDS = 60  # anything shorter is aligned whole
LONGEST_PIECE_SECONDS = 240  # a piece grows up to this while it has no anchor
LOOKAHEAD_SECONDS = 10  # at a piece's end, and never settled by it
ANCHOR_SYMBOLS = 12  # in a row, each the model's own best guess
SYMBOLS_A_SECOND = 25  # faster than anyone speaks for a minute
IMPOSSIBLE = -1e4


class TooManySymbols(Exception):
    """The transcript needs more frames than the audio has."""


class Peak(NamedTuple):
    first_frame: int
    end_frame: int
    probability: float


def find_peaks(windows: Iterable[tuple[Tensor, bool]], targets: list[int], rate: int) -> list[Peak]:
    """One for each target, from successive (frames, symbols) log probabilities, each with whether it is the last."""
    peaks: list[Peak] = []
    held: list[Tensor] = []
    offset, piece_seconds = 0, PIECE_SECONDS  # `offset` is the first held frame
    for window, is_last in windows:
        held.append(window)
        if not is_last and sum(map(len, held)) < piece_seconds * rate:
            continue
        scores, left = torch.cat(held), targets[len(peaks) :]
        if is_last:
            found, cut = _peaks(*_best_path(scores, left)), len(scores)
        else:
            found, cut = _settle(scores, left, rate, must_cut=piece_seconds >= LONGEST_PIECE_SECONDS)
        peaks += [Peak(offset + first, offset + end, probability) for first, end, probability in found]
        held, offset = [scores[cut:]], offset + cut
        piece_seconds = PIECE_SECONDS if cut else 2 * piece_seconds
    return peaks


def _settle(scores: Tensor, left: list[int], rate: int, must_cut: bool) -> tuple[list[Peak], int]:
    """The peaks before the piece's last anchor, and the frame at which that leaves off, or 0 if it has none."""
    # How much of the transcript the piece holds is unknown. So it is given too much, and spare frames at its end on
    # which any symbol can be written at no cost.
    offered = left[: len(scores) * SYMBOLS_A_SECOND // rate]
    spare = scores.new_zeros(frames_needed(offered), scores.shape[1])
    path, probabilities = _best_path(torch.cat([scores, spare]), offered)
    peaks, usable = _peaks(path, probabilities), len(scores) - LOOKAHEAD_SECONDS * rate

    disagreements = np.cumsum(path[:usable] != scores[:usable].argmax(1).numpy())
    starts = np.array([peak.first_frame for peak in peaks if peak.first_frame < usable], dtype=int)
    agreed = np.flatnonzero(disagreements[starts[ANCHOR_SYMBOLS:]] == disagreements[starts[:-ANCHOR_SYMBOLS]])
    # An anchor at the very start would settle too little for the work done.
    if len(agreed) and starts[agreed[-1]] > usable // 4:
        count = agreed[-1] + ANCHOR_SYMBOLS // 2
        return peaks[:count], peaks[count - 1].end_frame
    if not must_cut:
        return [], 0
    # Minutes of silence or music, or a model that is never sure. The first half has the most to vouch for it.
    half = len(scores) // 2
    before = [peak._replace(end_frame=min(peak.end_frame, half)) for peak in peaks if peak.first_frame < half]
    return before, half


def _best_path(scores: Tensor, targets: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's symbol, and its probability."""
    from torchaudio.functional import forced_align

    if frames_needed(targets) > len(scores):
        raise TooManySymbols
    if not targets:
        return np.full(len(scores), BLANK), np.ones(len(scores))
    path, logarithms = forced_align(scores.clamp_min(IMPOSSIBLE)[None], torch.tensor([targets]), blank=BLANK)
    return path[0].numpy(), logarithms[0].exp().numpy()


def _peaks(path: np.ndarray, probabilities: np.ndarray) -> list[Peak]:
    borders = [0, *(np.flatnonzero(np.diff(path)) + 1).tolist(), len(path)]
    runs = [(first, end) for first, end in pairwise(borders) if path[first] != BLANK]
    return [Peak(first, end, float(probabilities[first:end].max())) for first, end in runs]

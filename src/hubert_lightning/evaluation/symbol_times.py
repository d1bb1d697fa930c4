"""A stand-in for phone times: the symbol of the transcripts that is heard at each frame."""

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.evaluation.linear_ctc import LinearProbes
from hubert_lightning.models.vocabulary import BLANK, WORD_END

REACH_SECONDS = 0.1
REALIGNMENTS = 4


@torch.no_grad()
def symbols_by_frame(probes: LinearProbes, rate: int) -> np.ndarray:
    """(frames,) a symbol for each, or BLANK in a pause.

    CTC marks a symbol at a frame or two, where a phone lasts. So its marks only start an alignment in which every
    frame goes to the symbol whose mean it lies nearest to. Only the lower half of the layers is heard: the upper ones
    may have learnt to spell, and would then give frames to silent letters and favour themselves.
    """
    lower = slice(0, max(1, probes.features.shape[1] // 2))
    word_end = probes.vocabulary.numbers.get(WORD_END, BLANK)
    scores = torch.cat([each[:, lower].mean(1) for each in probes.log_probabilities()])
    marks = _aligned(scores, probes.lengths, probes.targets)
    symbols = _widened(np.where(marks == word_end, BLANK, marks), int(REACH_SECONDS * rate))

    frames = probes.features[:, lower].flatten(1)
    sounds = [each[each != word_end].unique_consecutive() for each in probes.targets]  # a double letter is one sound
    for _ in range(REALIGNMENTS):
        labels = torch.from_numpy(symbols).to(frames.device)
        counts = labels.bincount(minlength=len(probes.vocabulary.symbols))
        means = frames.new_zeros(len(counts), frames.shape[1]).index_add_(0, labels, frames) / (counts[:, None] + 1)
        symbols = _aligned(frames @ means.T - means.square().sum(1) / 2, probes.lengths, sounds)
    return symbols


def _aligned(scores: Tensor, lengths: list[int], targets: list[Tensor]) -> np.ndarray:
    """From (frames, symbols) scores, the best path that spells each utterance's targets."""
    from torchaudio.functional import forced_align

    paths = []
    for own, target in zip(scores.log_softmax(1).cpu().split(lengths), targets, strict=True):
        path, _ = forced_align(own[None], target[None], blank=BLANK)
        paths.append(path[0])
    return torch.cat(paths).long().numpy()


def _widened(marks: np.ndarray, reach: int) -> np.ndarray:
    """Each blank frame takes the nearest mark, if that is within reach."""
    frames, marked = np.arange(len(marks)), np.flatnonzero(marks != BLANK)
    nearest = marked[np.searchsorted((marked[:-1] + marked[1:]) / 2, frames)]
    return np.where(np.abs(nearest - frames) <= reach, marks[nearest], BLANK)

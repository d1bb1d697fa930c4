"""Beam search with a decoder, over all of a pack's utterances at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.kernels import switch
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import compute_dtype
from hubert_lightning.models.ctc_prefixes import CtcPrefixes
from hubert_lightning.models.decoder import Decoder
from hubert_lightning.models.hypotheses import Hypotheses, frames_of
from hubert_lightning.models.pieces import END, UNKNOWN
from hubert_lightning.system.transfer import send

MAX_BEAM = 1000
MOST_BYTES = 4 << 30  # that the utterances of one search would hold if none ended before the length limit
STEPS_BETWEEN_WAITS = 4  # on a GPU, where asking which utterances are done means waiting for it


@dataclass(frozen=True)
class SearchConfig:
    beam: int = 50
    """The hypotheses kept at each step. 1 is greedy."""
    length_penalty: float = 1.0
    """A finished hypothesis's log probability is divided by its length to this power."""
    length_limit: float = 1.0
    """The most pieces for each frame."""
    ctc_weight: float | None = None
    """The share of a joint CTC head in the scores. By default, its share in the loss."""

    def __post_init__(self) -> None:
        if not 1 <= self.beam <= MAX_BEAM:
            raise UserError(f"The beam is {self.beam}. Give a number from 1 to {MAX_BEAM}.")
        if not 0 <= self.length_penalty <= 10:
            raise UserError(f"The length_penalty is {self.length_penalty}. Give a number from 0 to 10.")
        if not 0 < self.length_limit <= 10:
            raise UserError(f"The length_limit is {self.length_limit}. Give a number above 0, and at most 10.")
        if not 0 <= (self.ctc_weight or 0) <= 1:
            raise UserError(f"The search's ctc_weight is {self.ctc_weight}. Give a number from 0 to 1.")


class Found(NamedTuple):
    pieces: list[int]
    score: float
    ended: bool
    """False if the leading hypothesis was still going on at the length limit."""


@torch.no_grad()
def search(
    decoder: Decoder, encoded: Tensor, frames: Frames, config: SearchConfig, ctc: Tensor | None = None
) -> list[Found]:
    """Each utterance's best hypothesis. `ctc` is a joint head's (frames, pieces) log probabilities."""
    found: dict[int, Found] = {}
    for utterances in _groups(frames.lengths, decoder, config):
        rows, own = frames_of(frames, utterances)
        prefixes = CtcPrefixes(ctc[rows], own) if ctc is not None and config.ctc_weight else None
        found |= _Search(decoder, encoded[rows], own, prefixes, config, utterances).run()
    return [found[number] for number in range(len(frames.lengths))]


def _groups(lengths: list[int], decoder: Decoder, config: SearchConfig) -> Iterator[np.ndarray]:
    """Utterances of like length, the longest first."""
    left = np.argsort(lengths)[::-1].copy()
    cached = 2 * decoder.config.layers * decoder.config.width * compute_dtype(decoder.embeddings).itemsize
    frame_bytes = cached * config.beam * config.length_limit + 16 * len(decoder.embeddings)  # with a CTC head's scores
    while len(left):
        size = max(1, int(MOST_BYTES / (frame_bytes * lengths[left[0]])))
        yield left[:size]
        left = left[size:]


class _Search:
    """At each step, an ending counts if it is among the `beam` best extensions, and the `beam` best others go on.

    An utterance is done when `beam` hypotheses have ended and none that goes on scores better so far, or when none
    could score better by the length limit. So a beam of 1 is greedy. Shapes start with (utterances, hypotheses).
    """

    def __init__(
        self,
        decoder: Decoder,
        encoded: Tensor,
        frames: Frames,
        prefixes: CtcPrefixes | None,
        config: SearchConfig,
        numbers: np.ndarray,
    ) -> None:
        self.prefixes, self.config, self.numbers = prefixes, config, numbers
        count, self.device = len(numbers), encoded.device
        limits = np.ceil(config.length_limit * np.array(frames.lengths)) + 1  # END takes a step too
        self.most_steps, self.limits = int(limits.max()), send(torch.from_numpy(limits), self.device)
        self.hypotheses = Hypotheses(decoder, encoded, frames, self.most_steps * config.beam)
        self.written = torch.full((count, 1, 1), END, device=self.device)
        """(..., steps + 1) the pieces so far, after the END that opens them."""
        self.parents = torch.zeros(count, 1, dtype=torch.long, device=self.device)
        """Which of the last step's hypotheses each one extends."""
        self.sums = self.limits.new_zeros(count, 1)
        """The decoder's log probabilities."""
        self.best = torch.full((count, self.most_steps + 1), END, device=self.device)
        self.best_scores = self.limits.new_full((count,), -math.inf)
        self.endings = torch.zeros(count, dtype=torch.long, device=self.device)
        self.done = torch.zeros(count, dtype=torch.bool, device=self.device)
        self.cut_short = torch.zeros_like(self.done)

    def run(self) -> dict[int, Found]:
        found: dict[int, Found] = {}
        every = STEPS_BETWEEN_WAITS if switch.is_gpu(self.device) else 1
        for step in range(1, self.most_steps + 1):
            self._step(step)
            if (step % every == 0 or step == self.most_steps) and (done := self.done.cpu().numpy()).any():
                found |= self._results(done)
                if done.all():
                    break
                self._keep(np.flatnonzero(~done))
        return found

    def _step(self, step: int) -> None:
        beam, penalty = self.config.beam, self.config.length_penalty
        logits = self.hypotheses.extend(self.parents, self.written[..., -1])
        sums = self.sums[..., None] + logits.log_softmax(2)  # (..., pieces)
        scores = sums.clone()
        if self.prefixes:
            weight = self.config.ctc_weight or 0
            scores = (1 - weight) * sums + weight * self.prefixes.scores()
        scores[..., UNKNOWN] = -math.inf
        scores.nan_to_num_(-math.inf, neginf=-math.inf)
        (_, width, size), endings = scores.shape, scores[..., END].clone()
        scores[..., END] = -math.inf
        going_on, chosen = scores.flatten(1).topk(min(beam, width * size))

        rivals = torch.cat([going_on, endings], 1)
        counts = endings.isfinite() & (endings >= rivals.topk(min(beam, rivals.shape[1])).values[:, -1:])
        counts &= ~self.done[:, None]
        ending, which = endings.masked_fill(~counts, -math.inf).max(1)
        self._offer(ending / step**penalty, self.written.take_along_dim(which[:, None, None], 1)[:, 0])
        self.endings += counts.sum(1)

        leader, at_limit = going_on[:, 0], ~self.done & (step >= self.limits)
        is_beaten = self.best_scores >= leader / step**penalty
        is_hopeless = self.best_scores >= leader / self.limits**penalty
        self.cut_short |= at_limit & ~is_beaten
        never_ended = at_limit & (self.endings == 0)
        self._offer((leader / step**penalty).masked_fill(~never_ended, -math.inf), self.written[:, 0])
        self.done |= at_limit | (is_beaten & (self.endings >= beam)) | is_hopeless

        self.parents, pieces = chosen // size, chosen % size
        self.sums = sums.flatten(1).gather(1, chosen).masked_fill(~going_on.isfinite(), -math.inf)
        self.written = torch.cat([self.written.take_along_dim(self.parents[..., None], 1), pieces[..., None]], 2)
        if self.prefixes:
            self.prefixes.extend(self.parents, pieces)

    def _offer(self, scores: Tensor, written: Tensor) -> None:
        """One candidate for each utterance. It is no shorter than the best so far, so it overwrites all of that."""
        is_better, place = scores > self.best_scores, self.best[:, : written.shape[1]]
        place.copy_(written.where(is_better[:, None], place))
        self.best_scores = scores.where(is_better, self.best_scores)

    def _results(self, done: np.ndarray) -> dict[int, Found]:
        best, scores, cut = (each.cpu().numpy()[done] for each in (self.best, self.best_scores, self.cut_short))
        return {
            int(number): Found(pieces[pieces != END].tolist(), float(score), not is_cut)
            for number, pieces, score, is_cut in zip(self.numbers[done], best, scores, cut, strict=True)
        }

    def _keep(self, utterances: np.ndarray) -> None:
        kept = send(torch.from_numpy(utterances), self.device)
        self.numbers = self.numbers[utterances]
        for name in ("limits", "written", "parents", "sums", "best", "best_scores", "endings", "done", "cut_short"):
            setattr(self, name, getattr(self, name)[kept])
        self.hypotheses.keep(utterances)
        if self.prefixes:
            self.prefixes.keep(kept)

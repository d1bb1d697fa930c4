"""What a CTC head thinks of a decoder's hypotheses: the probability that the transcript begins with each.

This is the prefix score of hybrid CTC/attention decoding. Its recursions over the frames are linear, so each is one
cumulative sum, and all of a hypothesis's extensions are one matrix product.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.padded import pad_frames
from hubert_lightning.models.pieces import END

BLANK = END


class CtcPrefixes:
    """Shapes start with (utterances, hypotheses). All is in float64, as long sums of logarithms are subtracted."""

    def __init__(self, log_probabilities: Tensor, frames: Frames) -> None:
        self._heard = pad_frames(log_probabilities.double(), frames)  # (utterances, frames, pieces)
        self._probabilities, self._lengths = self._heard.exp(), frames.bounds.diff().long()[:, None, None]
        # Log probabilities that the first 0, 1, 2, ... frames spell a hypothesis, ending on a blank or on a piece
        self._on_blank = _running_sums(self._heard[:, None, :, BLANK])
        self._on_piece = torch.full_like(self._on_blank, -math.inf)
        self._last = torch.full_like(self._lengths, BLANK)

    def scores(self) -> Tensor:
        """(..., pieces) for each extension. For END, it is that of the hypothesis as the whole transcript."""
        spelled = torch.logaddexp(self._on_blank, self._on_piece)
        is_past_end = torch.arange(self._heard.shape[1], device=spelled.device) >= self._lengths
        ready = spelled[..., :-1].masked_fill(is_past_end, -math.inf)
        peak = ready.amax(2, keepdim=True).nan_to_num(neginf=0)
        scores = ((ready - peak).exp() @ self._probabilities).log() + peak
        # The same piece again needs a blank in between.
        again = (self._on_blank[..., :-1] + self._of_pieces(self._last)).masked_fill(is_past_end, -math.inf)
        scores.scatter_(2, self._last, again.logsumexp(2, keepdim=True))
        scores[..., END] = spelled.take_along_dim(self._lengths, 2)[..., 0]
        return scores

    def extend(self, parents: Tensor, pieces: Tensor) -> None:
        """`parents` count within each utterance."""
        on_blank, on_piece, last = (
            each.take_along_dim(parents[..., None], 1) for each in (self._on_blank, self._on_piece, self._last)
        )
        self._last = pieces[..., None]
        ready = torch.logaddexp(on_blank, on_piece.masked_fill(self._last == last, -math.inf))
        self._on_piece = _enter_and_stay(ready, self._of_pieces(self._last))
        self._on_blank = _enter_and_stay(self._on_piece, self._heard[:, None, :, BLANK])

    def keep(self, utterances: Tensor) -> None:
        self._heard, self._probabilities = self._heard[utterances], self._probabilities[utterances]
        self._on_blank, self._on_piece = self._on_blank[utterances], self._on_piece[utterances]
        self._lengths, self._last = self._lengths[utterances], self._last[utterances]

    def _of_pieces(self, pieces: Tensor) -> Tensor:
        """(..., 1) to each one's (..., frames) log probabilities."""
        return self._heard.mT.take_along_dim(pieces, 1)


def _running_sums(x: Tensor) -> Tensor:
    return functional.pad(x.cumsum(2), (1, 0))


def _enter_and_stay(entering: Tensor, staying: Tensor) -> Tensor:
    """Solves y[t + 1] = (y[t] + entering[t]) * staying[t] from y[0] = 0, with all three as logarithms."""
    sums = _running_sums(staying)
    return sums + functional.pad((entering - sums)[..., :-1].logcumsumexp(2), (1, 0), value=-math.inf)

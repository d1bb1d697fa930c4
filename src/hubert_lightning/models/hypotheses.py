"""Running the decoder one piece at a time, with cached keys and values."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.decoder import Decoder
from hubert_lightning.system.transfer import send

# Not cuDNN's, which would plan afresh for each step's new shape.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
FIRST_STEPS = 16  # that the cache has room for. It doubles when full.


class Hypotheses:
    """The decoder part-way through the same number of hypotheses for each of some utterances.

    An utterance's hypotheses share the keys and values of its frames. They also share those of every piece that any
    of them has written, and a mask shows each its own. So when hypotheses branch, only the mask is copied.
    """

    def __init__(self, decoder: Decoder, encoded: Tensor, frames: Frames, most_places: int) -> None:
        """`most_places` is how many pieces one utterance's hypotheses can write in all."""
        self.decoder, self.frames, self.steps, self._most_places = decoder, frames, 0, most_places
        self._memories = [layer.keys_and_values(encoded) for layer in decoder.layers]
        utterances, (_, _, heads, size) = len(frames.lengths), self._memories[0].shape
        self._cache = self._memories[0].new_empty(utterances, len(decoder.layers), 2, heads, 0, size)
        """Each piece takes the next place along the last axis but one."""
        self._own = encoded.new_zeros(utterances, 1, 0, dtype=torch.bool)
        """(utterances, hypotheses, places so far)"""
        self._rows: Frames | None = None

    def extend(self, parents: Tensor, pieces: Tensor) -> Tensor:
        """Each hypothesis is one of the last step's with one more piece. Returns the logits of its next piece.

        `parents` and `pieces` are (utterances, hypotheses), and the parents count within each utterance.
        """
        (utterances, width), taken = pieces.shape, self._own.shape[2]
        if self._rows is None or self._rows.lengths != [width] * utterances:
            self._rows = Frames.of_lengths([width] * utterances).to(pieces.device)
        if taken + width > self._cache.shape[4]:
            places = min(self._most_places, max(2 * taken, FIRST_STEPS * width))
            self._cache = functional.pad(self._cache, (0, 0, 0, max(places, taken + width) - self._cache.shape[4]))
        itself = torch.eye(width, dtype=torch.bool, device=pieces.device).expand(utterances, -1, -1)
        self._own = torch.cat([self._own.take_along_dim(parents[..., None], 1), itself], 2)

        x = self.decoder.embed(pieces.flatten(), pieces.new_full((1,), self.steps))
        hidden = self._cache.new_zeros(self._own.shape).masked_fill_(~self._own, -torch.inf)[:, None]
        with sdpa_kernel(BACKENDS):
            for number, layer in enumerate(self.decoder.layers):
                look_back = partial(_look_back, self._cache[:, number, :, :, : taken + width], hidden)
                x = layer(x, self._rows, look_back, self._memories[number], self.frames)
        self.steps += 1
        return self.decoder.logits(x).unflatten(0, pieces.shape)

    def keep(self, utterances: np.ndarray) -> None:
        """Go on with some utterances only."""
        rows, self.frames = frames_of(self.frames, utterances)
        kept = send(torch.from_numpy(utterances), rows.device)
        self._memories = [memory.index_select(0, rows) for memory in self._memories]
        self._cache, self._own = self._cache.index_select(0, kept), self._own.index_select(0, kept)


def _look_back(cache: Tensor, hidden: Tensor, qkv: Tensor) -> Tensor:
    """`cache` is (utterances, 2, heads, places, head width). The new pieces' keys and values go to its last places."""
    qkv = qkv.unflatten(0, (len(cache), -1)).permute(0, 2, 3, 1, 4)  # (utterances, 3, heads, hypotheses, head width)
    cache[:, :, :, -qkv.shape[3] :] = qkv[:, 1:]
    attended = functional.scaled_dot_product_attention(qkv[:, 0], cache[:, 0], cache[:, 1], hidden)
    return attended.transpose(1, 2).flatten(0, 1)


def frames_of(frames: Frames, utterances: np.ndarray) -> tuple[Tensor, Frames]:
    """The rows of some utterances, in the given order, and where each of those then lies."""
    lengths, device = np.array(frames.lengths), frames.index.device
    chosen = Frames.of_lengths(lengths[utterances])
    starts = torch.from_numpy((lengths.cumsum() - lengths)[utterances])
    return send(starts[chosen.owner] + chosen.places(), device), chosen.to(device)

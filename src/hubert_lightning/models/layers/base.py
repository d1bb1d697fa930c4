"""What the encoder asks of a layer, and the two parts that mix frames without crossing into another utterance."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

from torch import Tensor, nn

from hubert_lightning import kernels
from hubert_lightning.kernels.frames import Frames

if TYPE_CHECKING:
    from hubert_lightning.models.config import EncoderConfig


class Layer(nn.Module):
    """One of the encoder's layers. Choose it with `encoder.mixing`; further arguments of `__init__` are its options.

    A pack's utterances lie end to end, so `forward(x, frames)` takes (frames, width) to the same. Anything that
    works row by row needs no care. Whatever mixes rows must keep to each utterance, as `SelfAttention` and
    `UtteranceConvolution` do.
    """

    has_attention: ClassVar[bool] = True
    """Whether it reads `heads` and `attention_dropout`. If not, those settings are refused."""
    takes_spare_rows: ClassVar[bool] = False
    """Whether rows of no utterance may follow the frames, and `forward` takes the `wanted` frames too. Such a layer
    reads nothing of `frames` on the host, so a GPU can replay it as a graph."""

    def __init__(self, config: "EncoderConfig") -> None:
        super().__init__()
        self.config = config

    @classmethod
    def stack(cls, config: "EncoderConfig", **options: Any) -> list[Self]:
        """All of an encoder's layers. Override it if they differ, or share weights."""
        return [cls(config, **options) for _ in range(config.layers)]

    def with_feed_forward(self, x: Tensor, frames: Frames) -> tuple[Tensor, Tensor]:
        """The output, and the feed-forward block's own before it joins the residual sum. By default the same."""
        x = self(x, frames)
        return x, x

    def products(self, lengths: list[int]) -> float:
        """The multiplications in a forward pass over utterances of these lengths, for the logs and the estimates."""
        weights = sum(parameter.numel() for parameter in self.parameters() if parameter.ndim > 1)
        scores = sum(length**2 for length in lengths) if self.has_attention else 0
        return weights * sum(lengths) + 2 * self.config.width * scores


class SelfAttention(nn.Module):
    """Multi-head attention within each utterance, with its projections."""

    def __init__(self, width: int, heads: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv, self.out = kernels.Linear(width, 3 * width), kernels.Linear(width, width)

    def forward(self, x: Tensor, frames: Frames) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)  # each (frames, heads, head width)
        return self.out(kernels.attend(q, k, v, frames, frames, self.dropout if self.training else 0.0).flatten(1))


class UtteranceConvolution(nn.Conv1d):
    """A convolution over each utterance's frames, with zeros beyond its ends."""

    def __init__(self, width: int, kernel: int, groups: int = 1) -> None:
        super().__init__(width, width, kernel, groups=groups)

    def forward(self, x: Tensor, frames: Frames) -> Tensor:  # type: ignore[override]
        assert self.bias is not None
        unscaled = self.weight.new_ones(self.weight.shape[2])
        y = kernels.convolve_utterances(x, frames, self.weight, unscaled, self.training)
        return y + self.bias.to(y.dtype)

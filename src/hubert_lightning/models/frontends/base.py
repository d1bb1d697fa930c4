"""What the encoder asks of a front end."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from torch import nn

from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.pack import Pack, Table

if TYPE_CHECKING:
    from hubert_lightning.models.config import EncoderConfig


class Frontend(nn.Module):
    """Turns a pack into frames. Choose it with `encoder.frontend`; further arguments of `__init__` are its options.

    `forward(pack)` returns (frames, config.frontend_width), for all of `pack.frames`. To spare the work under the
    masks, it may return those of `pack.computed` alone.
    """

    settings: ClassVar[tuple[str, ...]] = ("frontend_grad_scale",)
    """Those of the encoder's settings for front ends that it reads. The others are refused."""
    tables: Sequence[type[Table]] = ()
    """Bookkeeping that the loader is to make for each pack, so that the step need not."""

    def __init__(self, config: "EncoderConfig") -> None:
        super().__init__()
        self.config = config

    @classmethod
    def input_spec(cls, config: "EncoderConfig") -> InputSpec:
        """The streams that it reads, and its frame rate: 50 or 25. By default audio, at 50 frames a second."""
        return InputSpec()

    def products(self, pack: Pack) -> float:
        """The multiplications in a forward pass, for the logs and the estimates. By default, one a weight and frame."""
        return sum(each.numel() for each in self.parameters() if each.ndim > 1) * len(pack.computed.index)

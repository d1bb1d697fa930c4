"""What a training step receives."""

from dataclasses import dataclass, field

from torch import Tensor

from hubert_lightning.models.clip import Clip
from hubert_lightning.models.pack import Pack, Tensors


@dataclass
class Batch(Tensors):
    pack: Pack
    targets: Tensor
    """(label sets, frames) unit ids, or the symbols of all the transcripts in a row."""
    ids: list[str]
    seed: int
    """For the step's dropout and layer drop."""
    texts: list[str | None] = field(default_factory=list)
    target_lengths: list[int] = field(default_factory=list)
    is_filler: bool = False
    """True for a repeat that only keeps the ranks in step. It must not be counted."""


@dataclass
class Recordings(Tensors):
    """Whole utterances to predict for. They stay on the host, where they are packed."""

    ids: list[str]
    clips: list[Clip]

"""What a training step receives."""

from dataclasses import dataclass

from torch import Tensor

from hubert_lightning.models.pack import Pack, Tensors


@dataclass
class Batch(Tensors):
    pack: Pack
    targets: Tensor
    """(label sets, frames) unit ids."""
    ids: list[str]
    seed: int
    """For the step's dropout and layer drop."""
    is_filler: bool = False
    """True for a repeat that only keeps the ranks in step. It must not be counted."""

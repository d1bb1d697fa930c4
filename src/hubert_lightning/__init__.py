"""Learn speech representations from untranscribed audio."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hubert_lightning.models.encoder import Encoder


def load(model: str | os.PathLike[str]) -> "Encoder":
    """The encoder of a checkpoint, a run folder, or a Hugging Face name or folder, in evaluation mode on the CPU."""
    from hubert_lightning.interop.loading import load_encoder

    return load_encoder(os.fspath(model))

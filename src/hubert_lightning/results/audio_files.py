"""The audio files named on a command line."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from hubert_lightning.corpus.audio import stream_audio
from hubert_lightning.errors import UserError


def stream_files(files: Sequence[str]) -> Iterator[Iterator[Tensor]]:
    """Each file's blocks of 16 kHz samples. A wrong path is refused at once, before any model is loaded."""
    for file in files:
        if not Path(file).is_file():
            raise UserError(f"{file} is not a file. Name audio files, for example with folder/*.wav.")
    return (map(torch.from_numpy, stream_audio(Path(file))) for file in files)

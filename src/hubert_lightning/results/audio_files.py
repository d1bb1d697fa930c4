"""The audio files named on a command line."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from hubert_lightning.corpus.audio import read_audio, stream_audio
from hubert_lightning.errors import UserError


def read_files(files: Sequence[str]) -> Iterator[Tensor]:
    return (torch.from_numpy(read_audio(path)) for path in _existing(files))


def stream_files(files: Sequence[str]) -> Iterator[Iterator[Tensor]]:
    """Each file's blocks of 16 kHz samples."""
    return (map(torch.from_numpy, stream_audio(path)) for path in _existing(files))


def _existing(files: Sequence[str]) -> list[Path]:
    """A wrong path is refused at once, before any model is loaded."""
    for file in files:
        if not Path(file).is_file():
            raise UserError(f"{file} is not a file. Name audio files, for example with folder/*.wav.")
    return list(map(Path, files))

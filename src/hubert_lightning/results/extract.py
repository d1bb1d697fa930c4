"""Units and layer features for any audio file."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hubert_lightning.devices import choose_devices
from hubert_lightning.errors import UserError
from hubert_lightning.files import atomic_write
from hubert_lightning.interop.loading import load_encoder
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.progress import Progress
from hubert_lightning.results.audio_files import existing, read_file
from hubert_lightning.units.codebook import Codebook


def units(
    codebook: Path, files: list[str], collapse: bool = False, device: str = "auto", precision: Precision = "auto"
) -> Iterator[dict[str, Any]]:
    """Print a line per file: its path, a tab and a unit id for every frame: 20 ms, or 40 ms with video.

    Args:
        codebook: A codebook from `hubert cluster`. Nothing else is needed.
        files: Audio or video files.
        collapse: Write a run of equal units once.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is bf16 where the device has instructions for it.
    """
    paths, book = existing(files), Codebook.load(Path(codebook))
    label = book.labeller(choose_devices(device)[0], precision)
    for file, ids in zip(files, label(read_file(path, book.features.intake) for path in paths), strict=True):
        yield {"path": file, "units": (ids.unique_consecutive() if collapse else ids).tolist()}


def features(
    model: str, files: list[str], out: Path, layer: list[int], device: str = "auto", precision: Precision = "fp32"
) -> None:
    """Write layer outputs to an .npz file, with a float32 array under each audio file's path.

    Args:
        model: A checkpoint, a run folder, or a Hugging Face name or folder.
        files: Audio or video files.
        out: The file to write. An array is (frames, width) for one layer, and (layers, frames, width) for several.
        layer: The layers, counted from 1.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is faster where the device has bf16.
    """
    if Path(out).exists():
        raise UserError(f"{out} exists already. Delete it, or choose another name.")
    files = list(dict.fromkeys(files))
    paths = existing(files)
    encoder = load_encoder(model).to(choose_devices(device)[0])
    outputs = encoder.features_of((read_file(path, encoder.config.intake) for path in paths), layer, precision)
    with (
        atomic_write(Path(out)) as raw,
        zipfile.ZipFile(raw, "w") as archive,
        Progress("features", len(files), "files") as bar,
    ):
        for file, output in zip(files, outputs, strict=True):
            with archive.open(f"{file}.npy", "w", force_zip64=True) as member:
                np.save(member, output.squeeze(0).cpu().contiguous().numpy())
            bar.advance()

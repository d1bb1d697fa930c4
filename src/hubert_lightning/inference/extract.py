"""Units and layer features for any audio."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hubert_lightning.inference.options import one_device, require_new, title_unless_printing
from hubert_lightning.inference.utterances import Utterances
from hubert_lightning.interop.loading import load_encoder
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.system.files import atomic_write
from hubert_lightning.units.codebook import Codebook


def units(
    codebook: Path, source: list[str], collapse: bool = False, device: str = "auto", precision: Precision = "auto"
) -> Iterator[dict[str, Any]]:
    """Print a line per utterance: its path or id, a tab and a unit for every frame: 20 ms, or 40 ms with video.

    Args:
        codebook: A codebook from `hubert cluster`, or the folder or Hub name of a model exported with one.
        source: Audio or video files, folders, manifests or prepared corpora.
        collapse: Write a run of equal units once.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is bf16 where the device has instructions for it.
    """
    inputs, book = Utterances(source, transcripts=False), Codebook.load(Path(codebook))
    book.features.require_precision(precision)
    label = book.labeller(one_device(device), precision)
    for utterance, ids in inputs.named(label(inputs.clips(book.features.input_spec)), title_unless_printing("units")):
        yield utterance.result(units=(ids.unique_consecutive() if collapse else ids).tolist())
    inputs.require_all_good()


def features(
    model: str, source: list[str], out: Path, layer: list[int], device: str = "auto", precision: Precision = "fp32"
) -> dict[str, Any]:
    """Write layer outputs to an .npz file, with a float32 array under each utterance's path or id.

    Args:
        model: A checkpoint, a run folder, or a Hugging Face name or folder.
        source: Audio or video files, folders, manifests or prepared corpora.
        out: The file to write. An array is (frames, width) for one layer, and (layers, frames, width) for several.
        layer: The layers, counted from 1.
        device: auto, cpu, cuda or cuda:N.
        precision: `auto` is faster where the device has bf16.
    """
    require_new(Path(out))
    inputs, where = Utterances(list(dict.fromkeys(source)), transcripts=False), one_device(device)
    inputs.require_distinct(lambda utterance: utterance.name)
    encoder = load_encoder(model).to(where)
    outputs = encoder.features_of(inputs.clips(encoder.config.input_spec), layer, precision)
    written = 0
    with atomic_write(Path(out)) as raw, zipfile.ZipFile(raw, "w") as archive:
        for utterance, output in inputs.named(outputs, "features"):
            with archive.open(f"{utterance.name}.npy", "w", force_zip64=True) as member:
                np.save(member, output.squeeze(0).cpu().contiguous().numpy())
            written += 1
        if not written:
            inputs.require_all_good()  # and leave no empty file
    inputs.require_all_good()
    return {"out": str(out), "files": written}

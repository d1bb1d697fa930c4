"""`hubert import`: other tools' models and k-means files, as ours."""

from pathlib import Path
from typing import Any, Literal

import torch

from hubert_lightning.checkpoint.format import SECTION, OurModel
from hubert_lightning.checkpoint.source import Source
from hubert_lightning.errors import UserError
from hubert_lightning.interop.conversion import as_checkpoint
from hubert_lightning.interop.loading import open_model
from hubert_lightning.interop.pickles import read_cluster_centers
from hubert_lightning.interop.state_dicts import Hints, StateDictModel
from hubert_lightning.settings.classes import Choice
from hubert_lightning.system.files import atomic_write
from hubert_lightning.units.codebook import Codebook, read_header
from hubert_lightning.units.features import open_features


def import_model(
    source: str,
    out: Path,
    features: Choice | None = None,
    layer: int | None = None,
    heads: int | None = None,
    norm_first: Literal["yes", "no"] | None = None,
    standardize_audio: Literal["yes", "no"] | None = None,
    dictionary: str | None = None,
    codebook: list[Path] | None = None,
) -> dict[str, Any]:
    """Convert a transformers, fairseq or torchaudio model to a checkpoint, or fairseq's k-means file to a codebook.

    Args:
        source: A Hugging Face name or folder, a fairseq or torchaudio file, or a scikit-learn k-means file.
        out: The file to write. It must not exist.
        features: For a k-means file, what it was fitted on: mfcc, or a model.
        layer: That model's layer, counted from 1.
        heads: Attention heads, for a fairseq or torchaudio file that does not say.
        norm_first: Likewise, yes or no: whether LayerNorm comes before each block.
        standardize_audio: Likewise, yes or no: whether each utterance is given zero mean and unit variance.
        dictionary: Likewise, a CTC head's symbols: a file such as dict.ltr.txt, or `librispeech`.
        codebook: The codebook of each prediction head, so that `hubert validate` accepts its labels.
    """
    answers = {"yes": True, "no": False, None: None}
    out, hints = Path(out), Hints(heads, answers[norm_first], answers[standardize_audio], dictionary)
    if out.exists():
        raise UserError(f"{out} already exists. Choose another output path.")
    if features:
        if codebook or hints != Hints():
            raise UserError("A k-means file takes only --features and --layer. Import its model first.")
        return _import_kmeans(Path(source), out, features, layer)
    if layer is not None:
        raise UserError("--layer is for a k-means file. Give --features too, or leave it out.")
    model = open_model(source, hints)
    if isinstance(model, OurModel):
        raise UserError(f"{source} is already a hubert-lightning model. Use it as it is.")
    if hints != Hints() and not isinstance(model, StateDictModel):
        raise UserError(f"{source} gives its own settings. Leave out the options for fairseq and torchaudio files.")
    if dictionary and not model.ctc_head():
        raise UserError(f"{source} has no CTC head for a dictionary to name. Leave out --dictionary.")
    return _import_checkpoint(model, out, codebook or [])


def _import_checkpoint(model: Source, out: Path, codebooks: list[Path]) -> dict[str, Any]:
    checkpoint = as_checkpoint(model)
    description = checkpoint[SECTION]
    if "vocabulary" in description:
        outputs, head = [len(description["vocabulary"]["symbols"])], "ctc"
        if codebooks:
            raise UserError(f"{model.place} is a recogniser, which has no codebook. Leave out --codebook.")
    else:
        outputs = [target["units"] for target in description["targets"]]
        head = "prediction" if outputs else "none"
        if codebooks:
            description["targets"] = _targets(outputs, codebooks)
    with atomic_write(out) as file:
        torch.save(checkpoint, file)
    return {"kind": "model", "layers": model.config.layers, "head": head, "outputs": outputs}


def _targets(num_units: list[int], codebooks: list[Path]) -> list[dict[str, Any]]:
    headers = [read_header(Path(path)) for path in codebooks]
    clusters = [header["fit"]["clusters"] for header in headers]
    if clusters != num_units:
        raise UserError(f"The heads have {num_units} units and the codebooks {clusters}. Give each head's codebook.")
    return [{"codebook": header["fingerprint"], "units": header["fit"]["clusters"]} for header in headers]


def _import_kmeans(path: Path, out: Path, features: Choice, layer: int | None) -> dict[str, Any]:
    centroids = torch.from_numpy(read_cluster_centers(path))
    source = open_features(features, layer, standardized=False)
    if centroids.shape[1:] != (source.width,):
        raise UserError(
            f"{path} has centroids of shape {tuple(centroids.shape)}, and {features} gives {source.width} values "
            "per frame. Give the --features that it was fitted on."
        )
    fit = {"clusters": len(centroids)}
    Codebook.create(centroids, source, {"features": source.settings, "imported": path.name, **fit}, fit).save(out)
    return {"kind": "codebook", **fit}

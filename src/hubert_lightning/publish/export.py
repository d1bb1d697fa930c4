"""`hubert export`."""

import logging
import tempfile
from pathlib import Path
from typing import Any, Literal

from hubert_lightning.checkpoint.exported import write_exported
from hubert_lightning.checkpoint.format import SECTION, OurModel
from hubert_lightning.checkpoint.hub import is_valid_name
from hubert_lightning.checkpoint.source import Source
from hubert_lightning.errors import UserError
from hubert_lightning.interop.conversion import as_checkpoint
from hubert_lightning.interop.loading import open_model
from hubert_lightning.interop.transformers_export import why_inexpressible, write_for_transformers
from hubert_lightning.publish.card import CARD_FILE, model_card
from hubert_lightning.publish.card_usage import Contents
from hubert_lightning.publish.history import Training, training_of
from hubert_lightning.publish.privacy import public_codebook, public_model
from hubert_lightning.system.files import write_text
from hubert_lightning.units.codebook import Codebook

log = logging.getLogger(__name__)


def export(
    model: str,
    folder: Path,
    format: Literal["auto", "transformers", "native"] = "auto",
    codebook: Literal["auto"] | Path | None = None,
    name: str | None = None,
) -> dict[str, Any]:
    """Write a model and its model card to a folder that can be published. Nothing is uploaded.

    Args:
        model: A checkpoint, a run folder, a Hugging Face name or folder, or a fairseq or torchaudio file.
        folder: A new or empty folder.
        format: transformers, or native, which holds any model and is opened by hubert-lightning. `auto` is
            transformers if that can express the model.
        codebook: A codebook to include, for `hubert units FOLDER`. `auto` is the one that the run fitted to this
            model or, for a recogniser, to the model that it was fine-tuned from.
        name: The name that it will have on the Hub, as in my-lab/my-model, for the card's title and code.
    """
    folder = Path(folder).resolve()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists. Choose a new or empty folder.")
    if name is not None and not is_valid_name(name):
        raise UserError(f"{name} is not a name on the Hub. Give the owner and the model, as in my-lab/my-model.")
    source = open_model(model)
    if format != "native" and (obstacle := why_inexpressible(source)):
        if format == "transformers":
            raise UserError(f"{model} {obstacle}. Export it with --format native.")
        log.info("%s %s, so it is written in the native format.", model, obstacle)
        format = "native"
    training, units = training_of(source), None
    if codebook:
        units = public_codebook(Codebook.load(_own_codebook(training) if codebook == "auto" else Path(codebook)))

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{folder.name}.", folder.parent) as scratch:
        partial = Path(scratch, folder.name)  # the scratch folder itself is private to its owner
        architecture = None
        if format == "native":
            _write_native(source, partial)
        else:
            architecture = write_for_transformers(source, partial)
        shares_encoder = units.save_beside_model(partial) if units else False
        contents = Contents(source, name, architecture, units, shares_encoder)
        write_text(partial / CARD_FILE, model_card(contents, training))
        partial.replace(folder)
    result = {"format": "transformers", "architecture": architecture} if architecture else {"format": "native"}
    return result | ({"units": len(units.centroids)} if units else {}) | {"folder": str(folder)}


def _write_native(source: Source, folder: Path) -> None:
    checkpoint = source.checkpoint if isinstance(source, OurModel) else as_checkpoint(source)
    write_exported(folder, *public_model(checkpoint[SECTION], checkpoint["state_dict"]))


def _own_codebook(training: Training | None) -> Path:
    """Never the one that gave the model its targets, which describes an earlier model."""
    if training and training.recognises and not training.codebooks and training.start:
        training = training.start
        log.info("A recogniser has no units of its own, so those of the model that it was fine-tuned from are sought.")
    if not (training and training.run and training.codebooks):
        raise UserError(
            "--codebook auto finds no codebook that the model's own run has fitted to it, and one that gave it its "
            "targets would not fit. Give a file, such as one from `hubert cluster` or `hubert export-codebook`."
        )
    paths = [training.run.folder / each for each in training.codebooks]
    if len(paths) > 1:
        raise UserError(f"Several codebooks fit this model. Give one as --codebook: {', '.join(map(str, paths))}.")
    log.info("The codebook is %s", paths[0])
    return paths[0]

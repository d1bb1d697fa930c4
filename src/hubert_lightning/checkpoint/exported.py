"""The form in which any of our models can be published: its tensors as safetensors, and its description as JSON.

The JSON has the name of transformers' settings, so that one request tells which kind of model a Hub name holds.
"""

import hashlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from hubert_lightning.checkpoint.hub import ModelFiles
from hubert_lightning.errors import UserError
from hubert_lightning.system.files import atomic_write, fingerprint, require_format, write_json

FORMAT, FORMAT_VERSION = "export", 1
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
MODEL_TYPE = "hubert-lightning"
CODEBOOKS_PREFIX = "codebooks."  # those of online clustering, which a checkpoint has in its description


def write_weights(folder: Path, tensors: dict[str, Tensor]) -> None:
    # A copy of each, since safetensors refuses tensors that share memory.
    packed = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    with atomic_write(folder / WEIGHTS_FILE) as file:
        file.write(safetensors.torch.save(packed, {"format": "pt"}))


def write_exported(folder: Path, description: dict[str, Any], weights: dict[str, Tensor]) -> None:
    description = dict(description)
    codebooks = description.pop("codebooks", {})
    write_weights(folder, weights | {f"{CODEBOOKS_PREFIX}{layer}": each for layer, each in codebooks.items()})
    config = {"model_type": MODEL_TYPE, "format": FORMAT, "version": FORMAT_VERSION, "model": description}
    config["weights_sha256"] = _digest(folder / WEIGHTS_FILE)
    write_json(folder / CONFIG_FILE, config | {"fingerprint": fingerprint(config)})


def find_exported(model: str) -> Path | None:
    """The JSON of a folder or a Hub name, with the weights beside it, or None if it is not a model of ours."""
    files = ModelFiles(model)
    config = files.json(CONFIG_FILE)
    if config.get("model_type") != MODEL_TYPE:
        return None
    _require_readable(model, config)  # before a long download
    if not files.find(WEIGHTS_FILE):
        raise UserError(f"{model} lacks {WEIGHTS_FILE}. Copy it again.")
    return files.find(CONFIG_FILE)


def read_exported(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the weights, as a checkpoint has them."""
    config = ModelFiles(str(folder)).json(CONFIG_FILE)
    _require_readable(folder, config)
    if _digest(folder / WEIGHTS_FILE) != config["weights_sha256"]:
        raise UserError(
            f"{folder / WEIGHTS_FILE} is damaged, or is another model's: it does not match the checksum in "
            f"{CONFIG_FILE}. Copy it again. In a git clone, run `git lfs pull`."
        )
    weights, codebooks = safetensors.torch.load_file(folder / WEIGHTS_FILE), {}
    for name in [name for name in weights if name.startswith(CODEBOOKS_PREFIX)]:
        codebooks[int(name.removeprefix(CODEBOOKS_PREFIX))] = weights.pop(name)
    description = config["model"] | ({"codebooks": dict(sorted(codebooks.items()))} if codebooks else {})
    return description, weights


def _require_readable(place: object, config: dict[str, Any]) -> None:
    # This comes first, as a later format may have another kind of fingerprint.
    if config.get("format") != FORMAT or isinstance(config.get("version"), int):
        require_format(place, config, FORMAT, FORMAT_VERSION)
    contents = {name: value for name, value in config.items() if name != "fingerprint"}
    if config.get("fingerprint") != fingerprint(contents):
        raise UserError(
            f"{CONFIG_FILE} of {place} is damaged, or was edited: it does not match its fingerprint. Copy it again."
        )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

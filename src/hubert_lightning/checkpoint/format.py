"""Our checkpoints: Lightning's format, with plain types only and a section that describes the model."""

import pickle
import zipfile
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hubert_lightning.checkpoint.exported import CONFIG_FILE, find_exported, read_exported
from hubert_lightning.checkpoint.hub import means_the_hub
from hubert_lightning.checkpoint.source import CtcHead, Source
from hubert_lightning.errors import UserError
from hubert_lightning.models.autoencoder import AutoencoderConfig, Bottleneck
from hubert_lightning.models.blank import without_weights
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.encoder_decoder import EncoderDecoder
from hubert_lightning.models.vocabulary import Vocabulary
from hubert_lightning.system.files import RUN_FILE, read_json, require_format

SECTION = "hubert"
FORMAT_VERSION = 1
MODEL_FILE = "model.ckpt"
ENCODER_PREFIX, TEACHER_PREFIX = "network.encoder.", "network.teacher."


def find_checkpoint(path: Path) -> Path | None:
    """The file itself, a training folder's final model, the model of a run's last training stage, or an export's JSON.

    An export may be given by its Hub name, and is then downloaded.
    """
    if path.is_file():
        return path
    if (path / RUN_FILE).is_file():
        if not (model := read_json(path / RUN_FILE)["model"]):
            raise UserError(f"{path} is a run that trains no model. Name a model, or one of the run's codebooks.")
        path = path / model
        if not path.is_file():
            raise UserError(f"{path} has not been written yet. Finish the run, or name one of its checkpoints.")
        return path
    if (path / MODEL_FILE).is_file():
        return path / MODEL_FILE
    return find_exported(str(path)) if path.is_dir() or means_the_hub(path) else None


def require_checkpoint(path: Path) -> Path:
    if not (found := find_checkpoint(path)):
        raise UserError(f"{path} is not a checkpoint, or a folder with a finished model.")
    return found


def is_intact(path: Path) -> bool:
    """Whether every tensor matches the checksum that torch wrote for it, but does not read."""
    status = path.stat()
    return _is_intact(path.resolve(), status.st_ino, status.st_ctime_ns)


@cache
def _is_intact(path: Path, *_version: int) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError, ValueError, NotImplementedError):
        return False


def require_intact(path: Path) -> None:
    if not is_intact(path):
        raise UserError(f"{path} is not a checkpoint, or is damaged. Restore it, or use an earlier checkpoint.")


def bare_checkpoint(description: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Any]:
    """The least that Lightning can evaluate."""
    return {SECTION: description, "state_dict": weights, "pytorch-lightning_version": version("lightning")}


def read_checkpoint(path: Path, mapped: bool = True) -> dict[str, Any]:
    """Mapped, only the tensors that are used stay in memory."""
    if path.name == CONFIG_FILE:
        description, weights = read_exported(path.parent)
        require_format(path.parent, description, "model", FORMAT_VERSION)
        if "task" not in description:
            raise UserError(
                f"{path.parent} was exported without the task that trained it. Give it to a command that takes a "
                "MODEL, or as model.init_from."
            )
        return bare_checkpoint(description, weights)
    require_intact(path)
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds pickled objects that could run code, so it was not loaded.") from None
    except (RuntimeError, EOFError):
        raise UserError(f"{path} is not a checkpoint, or is damaged.") from None
    require_format(path, checkpoint.get(SECTION, {}) if isinstance(checkpoint, dict) else {}, "model", FORMAT_VERSION)
    return checkpoint


class OurModel(Source):
    def __init__(self, path: Path, checkpoint: dict[str, Any]) -> None:
        require_format(path, checkpoint[SECTION], "model", FORMAT_VERSION)
        self.place = self.file = path
        self.checkpoint, self.description, self.weights = checkpoint, checkpoint[SECTION], checkpoint["state_dict"]

    @property
    def config(self) -> EncoderConfig:
        if self.is_autoencoder:
            raise UserError(
                f"{self.place} is a bottleneck autoencoder, and this needs a HuBERT model. "
                "For an autoencoder's units, give it to `hubert cluster --features`."
            )
        return EncoderConfig(**self.description["encoder"])

    @property
    def is_autoencoder(self) -> bool:
        return "bottleneck" in self.description["encoder"]

    @property
    def has_decoder(self) -> bool:
        return "decoder" in self.description

    def bottleneck(self) -> Bottleneck | None:
        if not self.is_autoencoder:
            return None
        return Bottleneck.from_weights(AutoencoderConfig(**self.description["encoder"]), self.encoder_weights())

    def encoder_weights(self) -> dict[str, Tensor]:
        return self._weights_under(ENCODER_PREFIX)

    @property
    def codebooks(self) -> dict[int, Tensor]:
        return self.description.get("codebooks", {})

    def teacher(self) -> Encoder:
        return Encoder.from_weights(self.config, self.encoder_weights() | self._weights_under(TEACHER_PREFIX))

    def _weights_under(self, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): tensor.clone()  # a mapped file may be pruned or replaced while in use
            for name, tensor in self.weights.items()
            if name.startswith(prefix)
        }

    def ctc_head(self) -> CtcHead | None:
        if "vocabulary" not in self.description:
            return None
        vocabulary = Vocabulary(**self.description["vocabulary"])
        return CtcHead(vocabulary, self.weights["network.head.weight"], self.weights["network.head.bias"])

    def encoder_decoder(self) -> EncoderDecoder | None:
        if not self.has_decoder:
            return None
        encoder = self.encoder()
        with without_weights():
            network = EncoderDecoder.described(encoder, self.description["decoder"])
        network.load_state_dict(self._weights_under("network."), assign=True)
        return network.eval()

"""Opening whatever the user gives as a MODEL."""

from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.interop.checkpoint import SECTION, encoder_of, find_checkpoint, read_checkpoint
from hubert_lightning.interop.hugging_face import TransformersModel
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder


def load_encoder(model: str) -> Encoder:
    if path := find_checkpoint(Path(model)):
        return encoder_of(read_checkpoint(path))
    published = _published(model)
    return published.encoder(published.weights())


def load_config(model: str) -> EncoderConfig:
    """The encoder's shape, without reading its weights."""
    if path := find_checkpoint(Path(model)):
        return EncoderConfig(**read_checkpoint(path)[SECTION]["encoder"])
    return _published(model).config


def _published(model: str) -> TransformersModel:
    path = Path(model)
    # A mistyped path must not be sent to the Hub as a name.
    if not path.exists() and (len(path.parts) != 2 or path.parent.exists() or path.suffix in (".ckpt", ".pt", ".pth")):
        raise UserError(f"{model} does not exist. Give a checkpoint, a run folder, or a Hugging Face name or folder.")
    return TransformersModel(model)

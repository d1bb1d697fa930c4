"""Opening whatever the user gives as a MODEL."""

from pathlib import Path

from hubert_lightning.errors import UserError
from hubert_lightning.interop.checkpoint import SECTION, encoder_of, find_checkpoint, read_checkpoint
from hubert_lightning.interop.hugging_face import TransformersModel
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.recognizer import Recognizer
from hubert_lightning.models.vocabulary import Vocabulary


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


def load_recognizer(model: str) -> Recognizer:
    """A model with a CTC head, in evaluation mode."""
    if not (path := find_checkpoint(Path(model))):
        raise NotImplementedError
    checkpoint = read_checkpoint(path)
    if "vocabulary" not in checkpoint[SECTION]:
        raise UserError(f"{model} has no recognition head. Give it one with `hubert finetune`.")
    recognizer = Recognizer(encoder_of(checkpoint), Vocabulary(**checkpoint[SECTION]["vocabulary"]))
    recognizer.head.load_state_dict(
        {name: checkpoint["state_dict"][f"network.head.{name}"] for name in ("weight", "bias")}
    )
    return recognizer.eval()

"""Opening whatever the user gives as a MODEL."""

from pathlib import Path

from hubert_lightning.checkpoint.exported import CONFIG_FILE, WEIGHTS_FILE, read_exported
from hubert_lightning.checkpoint.format import SECTION, OurModel, bare_checkpoint, find_checkpoint, require_intact
from hubert_lightning.checkpoint.hub import is_valid_name, means_the_hub
from hubert_lightning.checkpoint.source import Source
from hubert_lightning.errors import UserError
from hubert_lightning.interop.fairseq_files import FairseqModel, is_fairseq
from hubert_lightning.interop.hugging_face import TransformersModel
from hubert_lightning.interop.pickles import read_torch_file
from hubert_lightning.interop.state_dicts import Hints
from hubert_lightning.interop.torchaudio_files import TorchaudioModel, is_torchaudio
from hubert_lightning.models.autoencoder import Bottleneck
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.encoder_decoder import EncoderDecoder
from hubert_lightning.models.recognizer import Recognizer


def load_encoder(model: str) -> Encoder:
    return open_model(model).encoder()


def load_network(model: str) -> Encoder | Bottleneck:
    """What makes a model's features: its encoder, or an autoencoder's layers up to the bottleneck."""
    source = open_model(model)
    return source.bottleneck() or source.encoder()


def load_recognizer(model: str) -> Recognizer | EncoderDecoder:
    """A model with a CTC head or a decoder, in evaluation mode."""
    source = open_model(model)
    if (recognizer := source.recognizer() or source.encoder_decoder()) is None:
        source.encoder()  # an autoencoder has none, and says what it is good for
        raise UserError(f"{model} has no recognition head. Give it one with `hubert finetune`.")
    return recognizer


def open_model(model: str, hints: Hints | None = None) -> Source:
    """`hints` serve fairseq's and torchaudio's files only."""
    path = Path(model)
    if not path.exists() and not (is_valid_name(model) and means_the_hub(path)):
        raise UserError(f"{model} does not exist. Give a checkpoint, a run folder, or a Hugging Face name or folder.")
    if path.is_file() and path.name in (CONFIG_FILE, WEIGHTS_FILE):
        raise UserError(f"{model} is only a part of a model. Give its folder.")
    if not (file := find_checkpoint(path)):
        return TransformersModel(model)
    if file.name == CONFIG_FILE:
        return OurModel(file.parent, bare_checkpoint(*read_exported(file.parent)))
    return _open_file(file, hints or Hints())


def _open_file(path: Path, hints: Hints) -> Source:
    contents = read_torch_file(path)
    if isinstance(contents, dict):
        if SECTION in contents:
            model = OurModel(path, contents)
            require_intact(path)
            return model
        if is_fairseq(contents):
            return FairseqModel(path, contents, hints)
        if is_torchaudio(contents):
            return TorchaudioModel(path, contents, hints)
    raise UserError(
        f"{path} is not a HuBERT or wav2vec 2.0 model from hubert-lightning, fairseq or torchaudio. "
        "For a transformers model, give its folder."
    )

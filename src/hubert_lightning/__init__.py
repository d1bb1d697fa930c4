"""Learn speech representations from untranscribed audio. Each name is imported on first use: torch loads slowly."""

import importlib
import os
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from hubert_lightning.data.batch import Batch as Batch
    from hubert_lightning.data.masked import MaskedData as MaskedData
    from hubert_lightning.data.pieces import PieceData as PieceData
    from hubert_lightning.data.transcripts import TranscriptData as TranscriptData
    from hubert_lightning.data.units import UnitData as UnitData
    from hubert_lightning.errors import UserError as UserError
    from hubert_lightning.kernels.frames import Frames as Frames
    from hubert_lightning.models.clip import InputSpec as InputSpec
    from hubert_lightning.models.config import EncoderConfig as EncoderConfig
    from hubert_lightning.models.encoder import Encoder as Encoder
    from hubert_lightning.models.frontends.base import Frontend as Frontend
    from hubert_lightning.models.layers.base import Layer as Layer
    from hubert_lightning.models.layers.base import SelfAttention as SelfAttention
    from hubert_lightning.models.layers.base import UtteranceConvolution as UtteranceConvolution
    from hubert_lightning.models.pack import Pack as Pack
    from hubert_lightning.models.predictor import ObjectiveConfig as ObjectiveConfig
    from hubert_lightning.tasks.base import Task as Task
    from hubert_lightning.tasks.masked_prediction import MaskedPrediction as MaskedPrediction
    from hubert_lightning.tasks.online_clustering import OnlineClustering as OnlineClustering
    from hubert_lightning.tasks.recognition import Recognition as Recognition
    from hubert_lightning.tasks.self_supervised import SelfSupervised as SelfSupervised
    from hubert_lightning.tasks.sequence_to_sequence import SequenceToSequence as SequenceToSequence
    from hubert_lightning.training.trainer import Trainer as Trainer
    from hubert_lightning.units.features import Features as Features
    from hubert_lightning.units.quantizer import Quantizer as Quantizer

_MODULES = {
    "Batch": "data.batch",
    "Encoder": "models.encoder",
    "EncoderConfig": "models.config",
    "Features": "units.features",
    "Frames": "kernels.frames",
    "Frontend": "models.frontends.base",
    "InputSpec": "models.clip",
    "Layer": "models.layers.base",
    "MaskedData": "data.masked",
    "MaskedPrediction": "tasks.masked_prediction",
    "ObjectiveConfig": "models.predictor",
    "OnlineClustering": "tasks.online_clustering",
    "Pack": "models.pack",
    "PieceData": "data.pieces",
    "Quantizer": "units.quantizer",
    "Recognition": "tasks.recognition",
    "SelfAttention": "models.layers.base",
    "SelfSupervised": "tasks.self_supervised",
    "SequenceToSequence": "tasks.sequence_to_sequence",
    "Task": "tasks.base",
    "Trainer": "training.trainer",
    "TranscriptData": "data.transcripts",
    "UnitData": "data.units",
    "UserError": "errors",
    "UtteranceConvolution": "models.layers.base",
}
__all__ = [*_MODULES, "load"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)


def load(model: str | os.PathLike[str]) -> "Encoder":
    """The encoder of a checkpoint, a run folder, or a Hugging Face name or folder, in evaluation mode on the CPU.

    Of an autoencoder, it is the layers up to the bottleneck, which have `features` too.
    """
    from hubert_lightning.interop.loading import load_network

    return cast("Encoder", load_network(os.fspath(model)))  # a union would burden every other caller

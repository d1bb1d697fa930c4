"""What gets clustered: a vector for every frame."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any, cast

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.frames import VIDEO_RATE
from hubert_lightning.interop.loading import load_encoder
from hubert_lightning.models.clip import Clip, Intake
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.filterbank import standardize
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.precision import Precision, autocast, for_inference
from hubert_lightning.models.windows import map_frames
from hubert_lightning.units import hog
from hubert_lightning.units.mfcc import COEFFICIENTS, mfcc, neighbours

MFCC_PARTS = {"mfcc-static": 0, "mfcc-delta": 1, "mfcc-delta-delta": 2}  # the paper's product quantisation
MFCC_NAMES = ("mfcc", *MFCC_PARTS)
BUILT_IN = (*MFCC_NAMES, "hog")  # any other name is a model's

Extractor = Callable[[Iterable[Clip]], Iterator[Tensor]]


class Features(ABC):
    standardized: bool

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """With `weights`, all that `restore_features` needs."""

    @property
    def weights(self) -> dict[str, Tensor]:
        return {}

    @property
    def intake(self) -> Intake:
        return Intake()

    @abstractmethod
    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor: ...

    def extractor(self, device: torch.device, precision: Precision) -> Extractor:
        """A function from clips to their (frames, width) float32 features on the device."""
        raw = self._raw_extractor(device, precision)
        return (lambda clips: map(standardize, raw(clips))) if self.standardized else raw


@dataclass
class Mfcc(Features):
    name: str = "mfcc"
    standardized: bool = False

    @property
    def width(self) -> int:
        return 3 * COEFFICIENTS

    @property
    def settings(self) -> dict[str, Any]:
        return {"kind": self.name, "standardize": self.standardized}

    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        return lambda clips: (self._frames(clip.audio.to(device)) for clip in clips)

    def _frames(self, waveform: Tensor) -> Tensor:
        frames = mfcc(waveform)
        if self.name in MFCC_PARTS:
            frames = neighbours(frames.chunk(3, 1)[MFCC_PARTS[self.name]], 1).flatten(1)
        return frames[::2]  # the even 10 ms frames cover the same samples as the model's frames


@dataclass
class Hog(Features):
    standardized: bool = False

    @property
    def width(self) -> int:
        return hog.WIDTH

    @property
    def settings(self) -> dict[str, Any]:
        return {"kind": "hog", "standardize": self.standardized}

    @property
    def intake(self) -> Intake:
        return Intake(VIDEO_RATE, hears=False, sees=True)

    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        return lambda clips: (hog.hog(cast(Tensor, clip.video).to(device)) for clip in clips)


@dataclass
class Layer(Features):
    encoder: Encoder
    """Cut off after the layer."""
    standardized: bool = False

    @property
    def width(self) -> int:
        return self.encoder.config.width

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "kind": "layer",
            "layer": self.encoder.config.layers,
            "standardize": self.standardized,
            "model": weights_fingerprint(self.encoder),
            "encoder": asdict(self.encoder.config),
        }

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.encoder.state_dict()

    @property
    def intake(self) -> Intake:
        return self.encoder.config.intake

    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        encoder = for_inference(deepcopy(self.encoder), device, precision)

        def encode(pack: Pack) -> Tensor:
            with torch.no_grad(), autocast(device, precision):
                return encoder.layer_outputs(pack, [encoder.config.layers])[:, 0].float()

        return lambda clips: map_frames(encode, clips, device, self.intake.frame_rate)


def weights_fingerprint(encoder: Encoder) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(encoder.state_dict().items()):
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()[:16]


def open_features(features: str, layer: int | None, standardized: bool) -> Features:
    if features in BUILT_IN:
        if layer is not None:
            raise UserError(
                f"{features} features have no layers. Leave the layer out, or give a model as the features."
            )
        return Hog(standardized) if features == "hog" else Mfcc(features, standardized)
    encoder = load_encoder(features)
    if layer is None:
        raise UserError(f"Choose the model's layer to cluster with --layer, from 1 to {encoder.config.layers}.")
    return Layer(encoder.up_to(layer), standardized)


def restore_features(settings: dict[str, Any], weights: dict[str, Tensor]) -> Features:
    if settings["kind"] in BUILT_IN:
        return open_features(settings["kind"], None, settings["standardize"])
    return Layer(Encoder.from_weights(EncoderConfig(**settings["encoder"]), weights), settings["standardize"])

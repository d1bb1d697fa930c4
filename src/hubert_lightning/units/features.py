"""What gets clustered: a vector for every frame."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SHORT_RATE, VIDEO_RATE
from hubert_lightning.interop.loading import load_network
from hubert_lightning.models.autoencoder import AutoencoderConfig, Bottleneck, input_frames
from hubert_lightning.models.clip import Clip, Intake
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.filterbank import standardize
from hubert_lightning.models.gammatone import CHANNELS, gammatone
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.precision import Precision, autocast, for_inference
from hubert_lightning.models.splicing import neighbours, splice
from hubert_lightning.models.windows import map_frames
from hubert_lightning.units import hog
from hubert_lightning.units.mfcc import COEFFICIENTS, mfcc

MFCC_PARTS = {"mfcc-static": 0, "mfcc-delta": 1, "mfcc-delta-delta": 2}  # the paper's product quantisation
MFCC_NAMES = ("mfcc", *MFCC_PARTS)
BUILT_IN = (*MFCC_NAMES, "gammatone", "hog")  # any other name is a model's
MAX_CONTEXT = 100

Extractor = Callable[[Iterable[Clip]], Iterator[Tensor]]


@dataclass(kw_only=True)
class Features(ABC):
    standardized: bool = False
    context: int = 0
    """The 10 ms frames on each side that are joined to a frame."""
    has_short_frames: ClassVar[bool] = False
    """Whether there is a raw frame every 10 ms. The even ones cover the same samples as a model's frames."""

    def __post_init__(self) -> None:
        self._reach = context_reach(self.context, SHORT_RATE if self.has_short_frames else self.intake.frame_rate)

    @property
    @abstractmethod
    def _raw_width(self) -> int: ...

    @property
    @abstractmethod
    def _identity(self) -> dict[str, Any]: ...

    @abstractmethod
    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor: ...

    @property
    def width(self) -> int:
        return self._raw_width * (2 * self._reach + 1)

    @property
    def settings(self) -> dict[str, Any]:
        """With `weights`, all that `restore_features` needs."""
        return self._identity | {"standardize": self.standardized} | ({"context": self.context} if self.context else {})

    @property
    def weights(self) -> dict[str, Tensor]:
        return {}

    @property
    def intake(self) -> Intake:
        return Intake()

    def extractor(self, device: torch.device, precision: Precision) -> Extractor:
        """A function from clips to their (frames, width) float32 features on the device."""
        raw = self._raw_extractor(device, precision)
        return lambda clips: map(self._finish, raw(clips))

    @property
    def _stride(self) -> int:
        """Raw frames to a unit."""
        return 2 if self.has_short_frames else 1

    def _finish(self, frames: Tensor) -> Tensor:
        frames = splice(frames, self._reach, self._stride) if self._reach else frames[:: self._stride]
        return standardize(frames) if self.standardized else frames


def context_reach(context: int, rate: int) -> int:
    """How many frames at the given rate make up a context."""
    if not 0 <= context <= MAX_CONTEXT:
        raise UserError(f"context counts the 10 ms frames on each side, from 0 to {MAX_CONTEXT}, not {context}.")
    if context % (size := SHORT_RATE // rate):
        raise UserError(f"These features have a frame every {10 * size} ms, so context must be a multiple of {size}.")
    return context // size


@dataclass
class Mfcc(Features):
    name: str = "mfcc"
    has_short_frames = True

    @property
    def _raw_width(self) -> int:
        return 3 * COEFFICIENTS

    @property
    def _identity(self) -> dict[str, Any]:
        return {"kind": self.name}

    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        return lambda clips: (self._frames(clip.audio.to(device)) for clip in clips)

    def _frames(self, waveform: Tensor) -> Tensor:
        frames = mfcc(waveform)
        if self.name in MFCC_PARTS:
            frames = neighbours(frames.chunk(3, 1)[MFCC_PARTS[self.name]], 1).flatten(1)
        return frames


@dataclass
class Gammatone(Features):
    has_short_frames = True

    @property
    def _raw_width(self) -> int:
        return CHANNELS

    @property
    def _identity(self) -> dict[str, Any]:
        return {"kind": "gammatone"}

    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        return lambda clips: (gammatone([clip.audio.to(device)])[0] for clip in clips)


@dataclass
class Hog(Features):
    @property
    def _raw_width(self) -> int:
        return hog.WIDTH

    @property
    def _identity(self) -> dict[str, Any]:
        return {"kind": "hog"}

    @property
    def intake(self) -> Intake:
        return Intake(VIDEO_RATE, hears=False, sees=True)

    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        return lambda clips: (hog.hog(cast(Tensor, clip.video).to(device)) for clip in clips)


@dataclass
class Layer(Features):
    encoder: Encoder
    """Cut off after the layer."""

    @property
    def _raw_width(self) -> int:
        return self.encoder.config.width

    @property
    def _identity(self) -> dict[str, Any]:
        return {"kind": "layer", "layer": self.encoder.config.layers, **_describe(self.encoder)}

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


@dataclass
class BottleneckValues(Features):
    encoder: Bottleneck
    has_short_frames = True

    @property
    def _raw_width(self) -> int:
        return self.encoder.config.bottleneck

    @property
    def _identity(self) -> dict[str, Any]:
        return {"kind": "bottleneck", **_describe(self.encoder)}

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.encoder.state_dict()

    @property
    def _stride(self) -> int:
        return 2 if self.context else 1  # with no context, the odd frames are never encoded

    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        encoder = for_inference(deepcopy(self.encoder), device, precision)

        def encode(clip: Clip) -> Tensor:
            (frames,) = input_frames([clip.audio.to(device)])
            with torch.no_grad(), autocast(device, precision):
                return encoder.encode(frames, stride=2 // self._stride).float()

        return lambda clips: map(encode, clips)


def _describe(encoder: Encoder | Bottleneck) -> dict[str, Any]:
    return {"model": weights_fingerprint(encoder), "encoder": asdict(encoder.config)}


def weights_fingerprint(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(network.state_dict().items()):
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()[:16]


def open_features(features: str, layer: int | None, standardized: bool, context: int = 0) -> Features:
    return replace(_open(features, layer), standardized=standardized, context=context)


def _open(features: str, layer: int | None) -> Features:
    network = None if features in BUILT_IN else load_network(features)
    if isinstance(network, Encoder):
        if layer is None:
            raise UserError(f"Choose the model's layer to cluster with --layer, from 1 to {network.config.layers}.")
        return Layer(network.up_to(layer))
    if layer is not None:
        name = "An autoencoder's" if network else features
        raise UserError(f"{name} features have no layers. Leave the layer out, or give a HuBERT model as the features.")
    if network:
        return BottleneckValues(network)
    return {"hog": Hog(), "gammatone": Gammatone()}.get(features) or Mfcc(features)


def restore_features(settings: dict[str, Any], weights: dict[str, Tensor]) -> Features:
    if settings["kind"] in BUILT_IN:
        features = _open(settings["kind"], None)
    elif settings["kind"] == "bottleneck":
        features = BottleneckValues(Bottleneck.from_weights(AutoencoderConfig(**settings["encoder"]), weights))
    else:
        features = Layer(Encoder.from_weights(EncoderConfig(**settings["encoder"]), weights))
    return replace(features, standardized=settings["standardize"], context=settings.get("context", 0))

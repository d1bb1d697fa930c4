"""What gets clustered: a vector for every frame."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SHORT_RATE, VIDEO_RATE
from hubert_lightning.interop.loading import load_network
from hubert_lightning.kernels import switch
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models.autoencoder import AutoencoderConfig, Bottleneck, input_frames
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.frontends.filterbank import standardize
from hubert_lightning.models.frontends.gammatone import CHANNELS, gammatone
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.splicing import splice
from hubert_lightning.models.windows import Recordings, Rows, map_packs
from hubert_lightning.units import hog
from hubert_lightning.units.mfcc import COEFFICIENTS, mfcc

MFCC_PARTS = {"mfcc-static": 0, "mfcc-delta": 1, "mfcc-delta-delta": 2}  # the paper's product quantisation
MFCC_NAMES = ("mfcc", *MFCC_PARTS)
BUILT_IN = (*MFCC_NAMES, "gammatone", "hog")  # any other name is a model's
MAX_CONTEXT = 100
CPU_PACK_SECONDS = 80  # for features with little arithmetic, where making a pack costs as much as 5 s of them

Extractor = Callable[[Recordings], Iterator[Rows]]


@dataclass(kw_only=True)
class Features(ABC):
    standardized: bool = False
    context: int = 0
    """The 10 ms frames on each side that are joined to a frame."""
    has_short_frames: ClassVar[bool] = False
    """Whether there is a raw frame every 10 ms. The even ones cover the same samples as a model's frames."""

    def __post_init__(self) -> None:
        self._reach = context_reach(self.context, SHORT_RATE if self.has_short_frames else self.input_spec.frame_rate)

    @property
    @abstractmethod
    def _raw_width(self) -> int: ...

    @property
    @abstractmethod
    def _identity(self) -> dict[str, Any]: ...

    @abstractmethod
    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor: ...

    def _by_whole_utterances(self, compute: Callable[[Pack], Tensor], device: torch.device) -> Extractor:
        input_spec = self.input_spec._replace(frame_rate=SHORT_RATE) if self.has_short_frames else self.input_spec
        seconds = None if switch.is_gpu(device) else CPU_PACK_SECONDS
        return lambda clips: map_packs(compute, clips, device, input_spec, seconds, whole=True)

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
    def input_spec(self) -> InputSpec:
        return InputSpec()

    def extractor(self, device: torch.device, precision: Precision) -> Extractor:
        """A function from clips to their (frames, width) float32 features on the device, a pack at a time."""
        raw = self._raw_extractor(device, precision)
        return lambda clips: map(self._finish, raw(clips))

    @property
    def _stride(self) -> int:
        """Raw frames to a unit."""
        return 2 if self.has_short_frames else 1

    def _finish(self, raw: Rows) -> Rows:
        x, lengths = raw
        if self._reach or self._stride > 1:
            taken = Frames.of_lengths(lengths, self._stride).to(x.device)
            x, lengths = splice(x, _neighbours(taken, lengths, self._reach)), taken.lengths
        if self.standardized:
            x = standardize(x, Frames.of_lengths(lengths).to(x.device))
        return Rows(x, lengths)


def _neighbours(taken: Frames, lengths: list[int], reach: int) -> Tensor:
    """The rows around some of the frames of utterances with these lengths."""
    if not reach:
        return taken.index[:, None]
    return Frames.of_lengths(lengths).to(taken.index.device).neighbours(reach).index_select(0, taken.index)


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
        return self._by_whole_utterances(self._frames, device)

    def _frames(self, pack: Pack) -> Tensor:
        x = mfcc(pack)
        if self.name in MFCC_PARTS:
            part = x.chunk(3, 1)[MFCC_PARTS[self.name]]
            x = part[pack.frames.neighbours(1)].mT.flatten(1)  # each coefficient's three values lie side by side
        return x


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
        return self._by_whole_utterances(lambda pack: torch.cat(gammatone(pack.waveforms)), device)


@dataclass
class Hog(Features):
    @property
    def _raw_width(self) -> int:
        return hog.WIDTH

    @property
    def _identity(self) -> dict[str, Any]:
        return {"kind": "hog"}

    @property
    def input_spec(self) -> InputSpec:
        return InputSpec(VIDEO_RATE, hears=False, sees=True)

    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        def compute(pack: Pack) -> Tensor:
            if pack.mouths is None or len(pack.mouths.pixels) != len(pack.frames.index):
                raise UserError("HoG features need video for every frame.")
            return hog.hog(pack.mouths.pixels)

        return self._by_whole_utterances(compute, device)


@dataclass
class LayerOutputs(Features):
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
    def input_spec(self) -> InputSpec:
        return self.encoder.input_spec

    def _raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        encoder = for_inference(deepcopy(self.encoder), device, precision)

        def encode(pack: Pack) -> Tensor:
            with torch.no_grad(), autocast(device, precision):
                return encoder.layer_outputs(pack, [encoder.config.layers])[:, 0].float()

        return lambda clips: map_packs(encode, clips, device, self.input_spec)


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

        stride = 2 // self._stride

        def encode(inputs: Rows) -> Rows:
            taken = Frames.of_lengths(inputs.lengths, stride).to(device)
            neighbours = _neighbours(taken, inputs.lengths, encoder.config.input_context)
            with torch.no_grad(), autocast(device, precision):
                return Rows(encoder.encode(inputs.values, neighbours).float(), taken.lengths)

        inputs_of = self._by_whole_utterances(lambda pack: input_frames(pack.waveforms)[0], device)
        return lambda clips: map(encode, inputs_of(clips))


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
        return LayerOutputs(network.up_to(layer))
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
        features = LayerOutputs(Encoder.from_weights(EncoderConfig(**settings["encoder"]), weights))
    return replace(features, standardized=settings["standardize"], context=settings.get("context", 0))

"""Features that a trained model computes. A codebook stores the weights that they need."""

import hashlib
from copy import deepcopy
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models.autoencoder import Bottleneck, input_frames
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.windows import Rows, map_packs
from hubert_lightning.units.features.base import Extractor, Features, neighbours


@dataclass
class LayerOutputs(Features):
    encoder: Encoder
    """Cut off after the layer."""

    @property
    def frame_width(self) -> int:
        return self.encoder.config.width

    @property
    def identity(self) -> dict[str, Any]:
        return {"kind": "layer", "layer": self.encoder.config.layers, **_describe(self.encoder)}

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.encoder.state_dict()

    @property
    def input_spec(self) -> InputSpec:
        return self.encoder.input_spec

    def raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        encoder = for_inference(deepcopy(self.encoder), device, precision)

        def encode(pack: Pack) -> Tensor:
            with torch.no_grad(), autocast(device, precision):
                return self._encode(encoder, pack).float()

        return lambda clips: map_packs(encode, clips, device, self.input_spec)

    def _encode(self, encoder: Encoder, pack: Pack) -> Tensor:
        return encoder.layer_outputs(pack, [encoder.config.layers])[:, 0]


@dataclass
class FeedForwardOutputs(LayerOutputs):
    """What the layer's feed-forward block adds to the residual sum, which is what online clustering clusters."""

    @property
    def identity(self) -> dict[str, Any]:
        return super().identity | {"kind": "feed-forward"}

    def _encode(self, encoder: Encoder, pack: Pack) -> Tensor:
        projected = encoder.project(encoder.front_end_features(pack))
        return encoder.feed_forward_outputs(projected, pack, [encoder.config.layers])[0]


@dataclass
class BottleneckValues(Features):
    encoder: Bottleneck
    has_short_frames = True

    @property
    def frame_width(self) -> int:
        return self.encoder.config.bottleneck

    @property
    def identity(self) -> dict[str, Any]:
        return {"kind": "bottleneck", **_describe(self.encoder)}

    @property
    def weights(self) -> dict[str, Tensor]:
        return self.encoder.state_dict()

    @property
    def stride(self) -> int:
        return 2 if self.context else 1  # with no context, the odd frames are never encoded

    def raw_extractor(self, device: torch.device, precision: Precision) -> Extractor:
        encoder = for_inference(deepcopy(self.encoder), device, precision)

        stride = 2 // self.stride

        def encode(inputs: Rows) -> Rows:
            taken = Frames.of_lengths(inputs.lengths, stride).to(device)
            around = neighbours(taken, inputs.lengths, encoder.config.input_context)
            with torch.no_grad(), autocast(device, precision):
                return Rows(encoder.encode(inputs.values, around).float(), taken.lengths)

        inputs_of = self.by_whole_utterances(lambda pack: input_frames(pack.waveforms)[0], device)
        return lambda clips: map(encode, inputs_of(clips))


def _describe(encoder: Encoder | Bottleneck) -> dict[str, Any]:
    return {"model": weights_fingerprint(encoder), "encoder": asdict(encoder.config)}


def weights_fingerprint(network: nn.Module) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(network.state_dict().items()):
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()[:16]

"""What ABX compares at each frame: a model's layers, plain features, or a codebook's units."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.interop.loading import load_network
from hubert_lightning.kernels import memory
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.frontends.filterbank import standardize
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.windows import Recordings, Rows, map_packs
from hubert_lightning.system.host_memory import host_bytes
from hubert_lightning.units.codebook import Codebook, is_safetensors, units_of
from hubert_lightning.units.features import BUILT_IN, open_features

MEMORY_SHARE = 0.4  # for the features. The rest is for computing them, and for their distances.


@dataclass(frozen=True)
class Compared:
    input_spec: InputSpec
    layers: Sequence[int | None]
    """Features that come from no layer of a model count as the one layer None."""
    width: int | None
    """None for units."""
    extract: Callable[[Recordings, slice], Iterator[Rows]]
    """For some of `layers`, a pack at a time: (frames, layers, width) vectors of length 1, or (frames, 1) units.

    Features that are not finite give NaN, or the unit -1.
    """

    def passes(self, num_frames: int, device: torch.device) -> list[slice]:
        """As many layers at a time as the device can hold. Each further pass encodes the audio again."""
        available = memory.free_bytes(device) if device.type == "cuda" else host_bytes()
        needed = 4 * num_frames * (self.width or 2)
        if needed > 2 * MEMORY_SHARE * available:
            raise UserError(
                f"One layer's features for these items take {needed / 1e9:.0f} GB, and this process may use "
                f"{available / 1e9:.0f} on the {device.type}. Give phone times or items for less audio."
            )
        size = max(1, int(MEMORY_SHARE * available / needed))
        return [slice(first, first + size) for first in range(0, len(self.layers), size)]


def open_compared(
    model: str, layers: list[int] | None, standardized: bool, device: torch.device, precision: Precision
) -> Compared:
    if is_safetensors(Path(model)):
        if layers or standardized:
            raise UserError(f"The codebook {model} has its own features. Leave out --layer and --standardize.")
        return _units(Codebook.load(Path(model)), device, precision)
    network = None if model in BUILT_IN else load_network(model)
    if isinstance(network, Encoder):
        return _layers(network, layers, standardized, device, precision)
    features = open_features(model, layers[0] if layers else None, standardized)  # it refuses a layer
    features.require_precision(precision)
    extract = features.extractor(device, precision)

    def vectors(clips: Recordings, _: slice) -> Iterator[Rows]:
        for frames, lengths in extract(clips):
            yield Rows(_directions(frames[:, None]), lengths)

    return Compared(features.input_spec, [None], features.width, vectors)


def _units(book: Codebook, device: torch.device, precision: Precision) -> Compared:
    book.features.require_precision(precision)
    extract, centroids = book.features.extractor(device, precision), book.centroids.to(device)

    def units(clips: Recordings, _: slice) -> Iterator[Rows]:
        for frames, lengths in extract(clips):
            yield Rows(units_of(frames, centroids)[:, None], lengths)

    return Compared(book.features.input_spec, [book.features.settings.get("layer")], None, units)


def _layers(
    encoder: Encoder, chosen: list[int] | None, standardized: bool, device: torch.device, precision: Precision
) -> Compared:
    layers = sorted(set(chosen or range(1, encoder.config.layers + 1)))
    for layer in layers:
        encoder.config.require_layer(layer)
    encoder = for_inference(encoder, device, precision)

    def vectors(clips: Recordings, part: slice) -> Iterator[Rows]:
        def encode(pack: Pack) -> Tensor:
            with torch.no_grad(), autocast(device, precision):
                return encoder.layer_outputs(pack, layers[part]).float()

        for frames, lengths in map_packs(encode, clips, device, encoder.input_spec):
            if standardized:
                frames = standardize(frames.flatten(1), Frames.of_lengths(lengths).to(device)).view_as(frames)
            yield Rows(_directions(frames), lengths)

    return Compared(encoder.input_spec, layers, encoder.config.width, vectors)


def _directions(frames: Tensor) -> Tensor:
    return torch.nn.functional.normalize(frames, dim=-1)

"""A codebook: one safetensors file with the centroids and all that is needed to compute their features.

Only in an export may it lack its encoder, which is then taken from the model beside it.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from hubert_lightning import kernels
from hubert_lightning.checkpoint.exported import CONFIG_FILE
from hubert_lightning.checkpoint.hub import ModelFiles, means_the_hub
from hubert_lightning.errors import UserError
from hubert_lightning.interop.loading import open_model
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.models.windows import Recordings
from hubert_lightning.system.files import atomic_write, fingerprint, require_format
from hubert_lightning.system.transfer import fetch
from hubert_lightning.units.features import Features, restore_features
from hubert_lightning.units.features.of_model import weights_fingerprint

FORMAT_VERSION = 1
BESIDE_VERSION = 2  # of one without its encoder, so that earlier releases refuse it and still read all others
CODEBOOK_FILE = "codebook.safetensors"
HEADER_KEY = "hubert"
FEATURES_PREFIX = "features."
ROWS_AT_ONCE = 8192
DIVERGED = "The features hold NaN or infinity, so the model has diverged. Use an earlier checkpoint."

Labeller = Callable[[Recordings], Iterator[Tensor]]


def nearest(frames: Tensor, centroids: Tensor) -> Tensor:
    """(frames,) the closest centroid to each frame."""
    origin = centroids.mean(0)  # measured from here, the products lose fewer digits
    centroids = centroids - origin
    halves = centroids.square().sum(1) / 2
    scores = (torch.addmm(halves, chunk - origin, centroids.T, alpha=-1) for chunk in frames.split(ROWS_AT_ONCE))
    return torch.cat([kernels.argmin(each) for each in scores])


def units_of(frames: Tensor, centroids: Tensor) -> Tensor:
    """As `nearest`, but all are -1 if any frame is not finite. The host need not wait for the device to find out."""
    return nearest(frames, centroids).where(frames.sum().isfinite(), -1)


def require_finite(frames: Tensor) -> None:
    if not frames.sum().isfinite():
        raise UserError(DIVERGED)


def is_safetensors(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'  # a length, and then JSON


def find_codebook(path: Path) -> Path:
    """The file itself, or that of a folder or a Hub name."""
    if not (path.is_dir() or means_the_hub(path)):
        return path
    files = ModelFiles(str(path))
    files.find(CONFIG_FILE)  # it fixes the revision
    if not (found := files.find(CODEBOOK_FILE)):
        raise UserError(f"{path} has no {CODEBOOK_FILE}. Give a codebook's file, or a model exported with --codebook.")
    return found


def read_header(path: Path) -> dict[str, Any]:
    path = find_codebook(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {}).get(HEADER_KEY, "{}"))
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Make a codebook with `hubert cluster`.") from None
    except (safetensors.SafetensorError, OSError):
        raise UserError(f"{path} is not a codebook, or is damaged.") from None
    require_format(path, header, "codebook", BESIDE_VERSION)
    return header


@dataclass
class Codebook:
    centroids: Tensor
    features: Features
    header: dict[str, Any]

    @classmethod
    def create(cls, centroids: Tensor, features: Features, settings: dict[str, Any], fit: dict[str, Any]) -> Self:
        """`settings["features"]` is `features.settings`."""
        identity = _identity(centroids, settings)
        header = {"format": "codebook", "version": FORMAT_VERSION, "fingerprint": identity}
        return cls(centroids, features, header | {"settings": settings, "fit": fit})

    @classmethod
    def load(cls, path: Path) -> Self:
        file = find_codebook(path)
        header, tensors = read_header(file), safetensors.torch.load_file(file)
        centroids = tensors.pop("centroids")
        weights = {name.removeprefix(FEATURES_PREFIX): tensor for name, tensor in tensors.items()}
        stored = header["settings"]["features"]
        if header.pop("encoder_beside", False):
            model = path.parent if file == path else path
            if not (weights := _weights_from(model, stored)):
                raise UserError(
                    f"{file} needs the model that it was exported with, and {model} does not hold that. "
                    "Keep the exported folder together."
                )
            header["version"] = FORMAT_VERSION  # `save` writes it whole
        features = restore_features(stored, weights)
        intact = features.settings.get("model") == stored.get("model")
        if not intact or _identity(centroids, header["settings"]) != header["fingerprint"]:
            raise UserError(f"{path} is damaged: it does not match its fingerprint. Restore it, or cluster again.")
        return cls(centroids, features, header)

    def save(self, path: Path) -> None:
        self._write(path, self.header, self.features.weights)

    def save_beside_model(self, folder: Path) -> bool:
        """Into an export. Returns whether the model there computes its features, which spares storing them twice."""
        if is_shared := bool(_weights_from(folder, self.header["settings"]["features"])):
            self._write(folder / CODEBOOK_FILE, self.header | {"version": BESIDE_VERSION, "encoder_beside": True}, {})
        else:
            self.save(folder / CODEBOOK_FILE)
        return is_shared

    def _write(self, path: Path, header: dict[str, Any], weights: dict[str, Tensor]) -> None:
        tensors = {FEATURES_PREFIX + name: tensor.contiguous() for name, tensor in weights.items()}
        with atomic_write(path) as file:
            file.write(
                safetensors.torch.save({"centroids": self.centroids, **tensors}, {HEADER_KEY: json.dumps(header)})
            )

    def labeller(self, device: torch.device, precision: Precision) -> Labeller:
        """A function from clips to each one's unit ids, on the host. The features never leave the device."""
        extract, centroids = self.features.extractor(device, precision), self.centroids.to(device)

        def label(clips: Recordings) -> Iterator[Tensor]:
            # A pack's ids are read once the next pack is queued, so the device works while the host writes.
            arriving: Iterator[Tensor] = iter(())
            for frames, lengths in extract(clips):
                previous, arriving = arriving, _on_arrival(fetch(units_of(frames, centroids)), lengths)
                yield from previous
            yield from arriving

        return label


def _weights_from(export: Path, features: dict[str, Any]) -> dict[str, Tensor]:
    """The weights that a codebook's features need, if the model in a folder or on the Hub has those very ones."""
    if "model" not in features or not ModelFiles(str(export)).find(CONFIG_FILE):
        return {}
    source = open_model(str(export))
    network: nn.Module | None = source.bottleneck()
    if network is None:
        encoder = source.teacher() if features["kind"] == "feed-forward" else source.encoder()
        network = encoder.up_to(min(features.get("layer", 1), encoder.config.layers))
    return network.state_dict() if weights_fingerprint(network) == features["model"] else {}


def _identity(centroids: Tensor, settings: dict[str, Any]) -> str:
    return fingerprint([settings["features"], hashlib.sha256(centroids.numpy().tobytes()).hexdigest()])


def _on_arrival(wait: Callable[[], Tensor], lengths: list[int]) -> Iterator[Tensor]:
    units = wait()
    if units.numpy()[0] < 0:
        raise UserError(DIVERGED)
    yield from units.split(lengths)

"""What the cluster stage asks of a quantizer, and the one that takes a model's own codebook."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.settings.classes import Choice
from hubert_lightning.units.features import Features, is_model, open_features, open_learned_codebook


class Quantizer(ABC):
    """Finds centroids for frames. A frame's unit is then the nearest one, whatever found it.

    `__init__` gets `clusters`, `iterations` and `seed` if it takes them. Further arguments are its options.
    """

    is_learned_by_model: ClassVar[bool] = False
    """Whether it fits nothing, and so needs only a few frames, to be scored on."""

    @abstractmethod
    def fit(self, frames: Tensor, device: torch.device) -> Tensor:
        """(frames, width) to (clusters, width). A large sample may lie on the host, though `device` is a GPU."""

    def open_features(self, features: Choice, layer: int | None, standardize: bool, context: int) -> Features:
        return open_features(features, layer, standardize, context)

    def begin(self, device: torch.device) -> None:  # noqa: B027
        """Called before the features are computed."""

    def fitted_on(self, device: torch.device) -> str:
        return device.type

    def scores(self, held_out: Tensor, centroids: Tensor) -> dict[str, float]:
        """Any of its own, for the codebook's header."""
        return {}


class Learned(Quantizer):
    """The codebook that online clustering has learned for a layer, with the features that it was learned on."""

    is_learned_by_model = True

    def open_features(self, features: Choice, layer: int | None, standardize: bool, context: int) -> Features:
        if not is_model(features) or context:
            raise UserError("The learned quantizer takes a model as its features, and no context.")
        source, self._centroids = open_learned_codebook(str(features), layer)
        return source

    def fit(self, frames: Tensor, device: torch.device) -> Tensor:
        return self._centroids

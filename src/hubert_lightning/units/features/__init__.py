"""What gets clustered, and choosing it: by a short name, as a model, or by a class path."""

from typing import Any

from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.frames import FRAME_RATE, VIDEO_RATE
from hubert_lightning.interop.loading import load_network, open_model
from hubert_lightning.models.autoencoder import AutoencoderConfig, Bottleneck
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.settings.classes import (
    Choice,
    checked_options,
    find_class,
    is_class_path,
    name_of,
    options_of,
    with_options,
)
from hubert_lightning.units.features.base import Features as Features
from hubert_lightning.units.features.of_model import BottleneckValues, FeedForwardOutputs, LayerOutputs
from hubert_lightning.units.features.of_signal import MFCC_NAMES, Gammatone, Hog, Mfcc

BUILT_IN = (*MFCC_NAMES, "gammatone", "hog")


def is_model(features: Choice) -> bool:
    """Any name that is neither built in nor a class path is a model's."""
    return isinstance(features, str) and features not in BUILT_IN and not is_class_path(features)


def open_features(features: Choice, layer: int | None, standardized: bool, context: int = 0) -> Features:
    network = load_network(name_of(features)) if is_model(features) else None
    source: Features
    if isinstance(network, Encoder):
        if layer is None:
            raise UserError(f"Choose the model's layer to cluster with --layer, from 1 to {network.config.layers}.")
        source = LayerOutputs(network.up_to(layer))
    elif layer is not None:
        name = "An autoencoder's" if network else name_of(features)
        raise UserError(f"{name} features have no layers. Leave the layer out, or give a HuBERT model as the features.")
    else:
        source = BottleneckValues(network) if network else _without_a_model(features)
    return source.finished(standardized, context)


def open_learned_codebook(model: str, layer: int | None) -> tuple[Features, Tensor]:
    """The centroids that a model has learned for a layer, and the features that they are for."""
    source = open_model(model)
    require_learned_codebook(model, list(source.codebooks), layer)
    assert layer
    features = FeedForwardOutputs(source.teacher().up_to(layer))
    return features.finished(standardized=True, context=0), source.codebooks[layer].clone()


def require_learned_codebook(model: str, layers: list[int], layer: object) -> None:
    if not layers:
        raise UserError(f"{model} learns no codebooks, as the task `online` does. Fit k-means to its layer instead.")
    if layer not in layers:
        raise UserError(f"{model} has codebooks for layers {', '.join(map(str, layers))}. Give one as the layer.")


def restore_features(settings: dict[str, Any], weights: dict[str, Tensor]) -> Features:
    """From what a codebook stores."""
    source: Features
    match settings["kind"]:
        case "bottleneck":
            source = BottleneckValues(Bottleneck.from_weights(AutoencoderConfig(**settings["encoder"]), weights))
        case "layer":
            source = LayerOutputs(Encoder.from_weights(EncoderConfig(**settings["encoder"]), weights))
        case "feed-forward":
            source = FeedForwardOutputs(Encoder.from_weights(EncoderConfig(**settings["encoder"]), weights))
        case name:
            source = _without_a_model(with_options(name, settings.get("init_args", {})))
    return source.finished(settings["standardize"], settings.get("context", 0))


def _without_a_model(choice: Choice) -> Features:
    name = name_of(choice)
    if name in BUILT_IN:
        if options_of(choice):
            raise UserError(f"{name} features have no options. Leave out their init_args.")
        return {"hog": Hog(), "gammatone": Gammatone()}.get(name) or Mfcc(name)
    kind = find_class(choice, Features, dict.fromkeys(BUILT_IN, ""), "kind of features")  # type: ignore[type-abstract]
    options = checked_options(kind, choice)
    features = kind(**options)
    features.init_args = options
    if features.input_spec.frame_rate not in (FRAME_RATE, VIDEO_RATE):
        raise UserError(f"{name} must make {FRAME_RATE} or {VIDEO_RATE} frames a second.")
    return features

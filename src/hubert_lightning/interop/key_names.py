"""Where each of our encoder's tensors lives in transformers' models."""

import logging
from collections.abc import Mapping

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.waveform import KERNELS
from hubert_lightning.settings.classes import name_of

log = logging.getLogger(__name__)

POSITION = "encoder.pos_conv_embed.conv"
MASK_VECTOR = "masked_spec_embed"
HEADS = ("final_proj.", "label_embeddings_concat")  # some bare models, such as ContentVec, keep theirs beside
OLD_WEIGHT_NORM = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}
WAVLM_GATE = {
    "gate.weight": "gru_rel_pos_linear.weight",
    "gate.bias": "gru_rel_pos_linear.bias",
    "gate_scale": "gru_rel_pos_const",
}


def transformers_names(config: EncoderConfig) -> dict[str, list[str]]:
    """Our name, and the names of the tensors that it joins: one, or the query's, key's and value's."""
    modules = {"projection": ["feature_projection.projection"], "norm": ["encoder.layer_norm"]}
    if config.projection_norm:
        modules["projection_norm"] = ["feature_projection.layer_norm"]
    for number in range(len(KERNELS)):
        modules[f"frontend.convs.{number}"] = [f"feature_extractor.conv_layers.{number}.conv"]
        if number == 0 or config.conv_norm == "layer":
            modules[f"frontend.norms.{number}"] = [f"feature_extractor.conv_layers.{number}.layer_norm"]
    for number in range(config.layers):
        for ours, theirs in {
            "qkv": ["attention.q_proj", "attention.k_proj", "attention.v_proj"],
            "attention_out": ["attention.out_proj"],
            "attention_norm": ["layer_norm"],
            "ffn_in": ["feed_forward.intermediate_dense"],
            "ffn_out": ["feed_forward.output_dense"],
            "ffn_norm": ["final_layer_norm"],
        }.items():
            modules[f"layers.{number}.{ours}"] = [f"encoder.layers.{number}.{name}" for name in theirs]
    names = {
        f"{ours}.{kind}": [f"{name}.{kind}" for name in theirs]
        for ours, theirs in modules.items()
        for kind in ("weight", "bias")
        if kind == "weight" or config.conv_bias or not ours.startswith("frontend.convs")
    }
    if name_of(config.mixing) == "wavlm":
        names["layers.0.distance_bias.weight"] = ["encoder.layers.0.attention.rel_attn_embed.weight"]
        for number in range(config.layers):
            for ours, name in WAVLM_GATE.items():
                names[f"layers.{number}.{ours}"] = [f"encoder.layers.{number}.attention.{name}"]
    return names | {
        "mask_vector": [MASK_VECTOR],
        "position.bias": [f"{POSITION}.bias"],
        "position.gain": [f"{POSITION}.{OLD_WEIGHT_NORM['weight_g']}"],
        "position.direction": [f"{POSITION}.{OLD_WEIGHT_NORM['weight_v']}"],
    }


def from_transformers(config: EncoderConfig, weights: Mapping[str, Tensor], place: object) -> dict[str, Tensor]:
    """Rename the tensors of a bare transformers encoder. Every one must be used."""
    theirs = {name: tensor for name, tensor in weights.items() if not name.startswith(HEADS)}
    if heads := sorted(set(weights) - set(theirs)):
        log.info("%s: leaving out %s, which follow the encoder.", place, ", ".join(heads))
    for old, new in OLD_WEIGHT_NORM.items():
        if f"{POSITION}.{old}" in theirs:
            theirs[f"{POSITION}.{new}"] = theirs.pop(f"{POSITION}.{old}")
    # A model saved with masking off has no mask vector. Seeded, so that loading twice gives the same model.
    theirs.setdefault(MASK_VECTOR, torch.rand(config.width, generator=torch.Generator().manual_seed(0)))
    names = transformers_names(config)
    if odd := sorted(set(theirs) ^ {name for parts in names.values() for name in parts}):
        fault = "has the unknown tensor" if odd[0] in theirs else "lacks the tensor"
        raise UserError(f"{place} {fault} {odd[0]}, so it is not a HuBERT, wav2vec 2.0 or WavLM encoder.")
    joined = {ours: torch.cat([theirs[name] for name in parts]) for ours, parts in names.items()}
    return {name: tensor.to(torch.promote_types(tensor.dtype, torch.float32)) for name, tensor in joined.items()}


def to_transformers(config: EncoderConfig, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: part.clone()
        for ours, parts in transformers_names(config).items()
        for name, part in zip(parts, weights[ours].chunk(len(parts)), strict=True)
    }

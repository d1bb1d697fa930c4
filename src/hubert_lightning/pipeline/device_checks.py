"""Computing the same thing on a device and in float32 on the CPU."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.data.masks import span_mask
from hubert_lightning.frames import MOUTH_SIZE, SAMPLE_RATE, VIDEO_RATE, count_frames
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.precision import autocast
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.tasks.optimizers import make_optimizer
from hubert_lightning.units.features import open_features

MAX_ERROR = 0.05
UNITS = 100
TWO_LAYERS = EncoderConfig(layers=2, input_dropout=0, dropout=0, attention_dropout=0, layer_drop=0)
MODELS: dict[str, dict[str, Any]] = {
    "HuBERT": {},
    "lips": {"frontend": "audio-visual", "resnet_width": 8, "resnet_blocks": 1, "norm_first": True},
    "convolution": {"frontend": "filterbank", "frontend_width": 80, "mixing": "convolution"},
}


def check_step(device: torch.device, compiled: bool, model: str) -> str:
    """The gradient at the default precision, then steps with dropout, recomputing and Muon."""
    config, clips = replace(TWO_LAYERS, **MODELS[model]), _clips()
    reference = Predictor(Encoder(config), ObjectiveConfig(), [UNITS])
    tested = copy.deepcopy(reference).to(device)
    error = _error("the gradient", _gradient(tested, clips, compiled), _gradient(reference, clips, reference=True))
    encoder = tested.encoder.with_settings(dropout=0.1, attention_dropout=0.1).train()
    regularised = Predictor(encoder, ObjectiveConfig(), [UNITS]).to(device)
    optimizer = make_optimizer("muon", encoder, [{"params": regularised.parameters()}], 1e-6, 0.01)
    for count, encoder.recomputes in ((3, False), (2, True)):  # the second has another shape
        if not _gradient(regularised, clips[:count], compiled).isfinite().all():
            raise RuntimeError("the gradient with dropout is not finite")
        optimizer.step()
        optimizer.zero_grad()
    if not torch.nn.utils.get_total_norm(regularised.parameters()).isfinite():
        raise RuntimeError("the weights are not finite after Muon's steps")
    return f"the gradient on {device} is {error:.2%} away from float32 on the CPU"


def check_features(device: torch.device) -> str:
    errors = {}
    for name in ("mfcc", "gammatone", "hog"):
        extractors = (open_features(name, None, False).extractor(at, "auto") for at in (device, torch.device("cpu")))
        errors[name] = _error(name, *(torch.cat(list(extract(_clips()))).cpu() for extract in extractors))
    return f"{', '.join(errors)} on {device} are within {max(errors.values()):.2%} of the CPU's"


def _clips() -> list[Clip]:
    torch.manual_seed(0)
    clips = []
    for samples in (round(seconds * SAMPLE_RATE) for seconds in (0.9, 2.3, 1.5)):
        video = torch.randint(256, (count_frames(samples, VIDEO_RATE), MOUTH_SIZE, MOUTH_SIZE), dtype=torch.uint8)
        clips.append(Clip(0.1 * torch.randn(samples), video))
    return clips


def _gradient(model: Predictor, clips: list[Clip], compiled: bool = False, reference: bool = False) -> Tensor:
    device, rate, rng = (
        model.encoder.mask_vector.device,
        model.encoder.config.intake.frame_rate,
        np.random.default_rng(0),
    )
    if compiled:
        model.encoder.compile_layers()
    mask = np.concatenate([span_mask(count_frames(len(clip.audio), rate), 0.8, 10, rng) for clip in clips])
    pack, units = Pack.of(clips, mask, rate=rate), torch.from_numpy(rng.integers(UNITS, size=(1, len(mask))))
    with autocast(device, "fp32" if reference else "auto"):
        loss = model(pack.to(device), units.to(device))["loss"]
    loss.backward()
    return torch.cat([each.grad.flatten().cpu() for each in model.parameters() if each.grad is not None])


def _error(name: str, found: Tensor, expected: Tensor) -> float:
    error = float((found - expected).norm() / expected.norm())
    if not error < MAX_ERROR:
        raise RuntimeError(f"{name} is {error:.1%} away from the CPU's")
    return error

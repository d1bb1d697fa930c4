"""What a run will cost, from its arithmetic and from the rates in docs/figures.md."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hubert_lightning.data.masks import span_mask
from hubert_lightning.frames import FRAME_RATE, MOUTH_SIZE, SAMPLE_RATE, SHORT_RATE, count_frames
from hubert_lightning.models.autoencoder import Autoencoder, AutoencoderConfig
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.flops import training_flops
from hubert_lightning.models.pack import Pack
from hubert_lightning.pipeline.plan import Plan
from hubert_lightning.tasks import DEFAULT_TASK
from hubert_lightning.tasks.base import find_task
from hubert_lightning.tasks.probing import Probing
from hubert_lightning.training.checkpoints import CheckpointConfig

FLAC_BYTES_PER_SECOND = 19_000
VIDEO_BYTES_PER_SECOND = 45_000
TAR_BYTES_PER_UTTERANCE = 2_000
TYPICAL_SECONDS = 12
# Measured on an H100 with release 0.3.0.
SHORTEST_UPDATE_SECONDS = 0.044  # a small model waits for the host, however fast the card
LABELLING_RATE = 3325  # audio-seconds per second, at layer 6 of base. MFCC ran at about the same.


class Forecast(dict):
    """What --dry-run prints. A terminal has had the lines on training and the cautions already, in the log."""

    def blocks(self) -> Iterator[str | list[dict[str, Any]]]:
        yield from (f"{name}: {self[name]:.3f}" for name in ("audio_hours", "disk_gb"))
        yield [{"stage": name, "gpu_hours": hours} for name, hours in self["gpu_hours"].items()]
        yield self["basis"]
        if "would_set_aside" in self:
            yield f"These would be set aside: {', '.join(self['would_set_aside'])}"
        if "scripts" in self:
            yield f"The job scripts are in {Path(min(self['scripts'].values())).parents[1]}"


def estimate(plan: Plan, sustained_tflops: float) -> dict[str, Any]:
    inputs = [*plan.train, plan.valid]
    disk = sum(
        (FLAC_BYTES_PER_SECOND + (VIDEO_BYTES_PER_SECOND if each.preparation["video"] else 0)) * each.seconds
        + TAR_BYTES_PER_UTTERANCE * each.utterances
        for each in plan.inputs
        if each.preparation and each.is_prepared_here
    )
    by_location = {each.location: each for each in inputs}
    labelled = [by_location[call["corpus"]] for stage in plan.stages if stage.kind == "label" for call in stage.calls]
    disk += sum(2 * FRAME_RATE * each.seconds + TAR_BYTES_PER_UTTERANCE * each.utterances for each in labelled)
    gpu_hours = {}
    for stage in (stage for stage in plan.stages if stage.kind == "train"):
        config, fit, data, steps = (
            plan.models.planned[stage.name],
            stage.calls[0],
            stage.settings["data"],
            stage.settings["trainer"]["max_steps"],
        )
        with torch.device("meta"):
            network = Autoencoder(config) if isinstance(config, AutoencoderConfig) else Encoder(config)
        parameters = sum(parameter.numel() for parameter in network.parameters())
        saving = CheckpointConfig(**fit["trainer"].get("checkpoints", {}))
        saved = saving.keep + 1 + steps // saving.milestone_steps
        typical = _typical_flops(network, data, find_task(stage.task or DEFAULT_TASK).sees_masked_frames)
        task = plan.trainings[stage.name].task
        if isinstance(task, Probing):  # its encoder goes only forward, and has no optimiser state
            disk += (4 * parameters + 16 * len(task.rates) * task.shape.weights(config.width)) * (saved + 1)
            frames = TYPICAL_SECONDS * config.input_spec.frame_rate
            typical = typical / 3 + len(task.rates) * frames * task.shape.training_flops(config.width)
        else:
            disk += parameters * (12 * saved + 4 + 4)
        flops = typical / TYPICAL_SECONDS * data["batch_seconds"] * steps
        gpu_hours[stage.name] = max(flops / (sustained_tflops * 1e12), steps * SHORTEST_UPDATE_SECONDS) / 3600
    gpu_hours["labelling"] = sum(each.seconds for each in labelled) / LABELLING_RATE / 3600
    return {
        "audio_hours": sum(each.seconds for each in inputs) / 3600,
        "disk_gb": disk / 1e9,
        "gpu_hours": gpu_hours | {"total": sum(gpu_hours.values())},
        "basis": (
            f"Disk: FLAC at {FLAC_BYTES_PER_SECOND // 1000} kB/s, any video at {VIDEO_BYTES_PER_SECOND // 1000} kB/s, "
            "labels, codebooks, and 12 bytes per parameter "
            f"in each checkpoint kept. GPU-hours: the arithmetic of training on {TYPICAL_SECONDS} s utterances "
            f"at {sustained_tflops:g} TFLOP/s per GPU, and labelling at {LABELLING_RATE:,} times real time. "
            "The defaults were measured on one H100, and are assumed of your GPUs unless the site's "
            "sustained_tflops has what `hubert doctor` measures. Clustering, validation and any teacher are left out."
            + (" So are score, align, sweep and abx." if plan.recipe.measures else "")
            + (
                " The autoencoder is counted up to trainer.max_steps, and should end sooner."
                if plan.recipe.autoencoder
                else ""
            )
        ),
    }


def _typical_flops(network: Encoder | Autoencoder, data: dict[str, Any], computes_masked: bool) -> float:
    if isinstance(network, Autoencoder):
        return network.encoder.config.training_flops() * SHORT_RATE * TYPICAL_SECONDS
    config = network.config
    audio, rate, sees = torch.zeros(TYPICAL_SECONDS * SAMPLE_RATE), config.input_spec.frame_rate, config.input_spec.sees
    frames = count_frames(len(audio), rate)
    mask = span_mask(frames, data.get("mask_probability", 0), data.get("mask_span", 1), np.random.default_rng(0))
    clip = Clip(audio, torch.zeros(frames, MOUTH_SIZE, MOUTH_SIZE, dtype=torch.uint8) if sees else None)
    audio_mask = mask if data.get("masking") == "inputs" else None
    return training_flops(
        network, Pack.of([clip], mask, rate=rate, audio_mask=audio_mask, computes_masked=computes_masked)
    )

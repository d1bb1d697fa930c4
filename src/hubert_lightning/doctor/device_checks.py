"""Computing the same thing on a device, and with the reference kernels in float32 on the CPU."""

import copy
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hubert_lightning.data.masks import span_mask
from hubert_lightning.frames import MOUTH_SIZE, SAMPLE_RATE, VIDEO_RATE, count_frames
from hubert_lightning.kernels import checks, cuda, memory, switch
from hubert_lightning.kernels.frames import Room
from hubert_lightning.kernels.precision import autocast, uses_bf16
from hubert_lightning.kernels.runner import LayerRunner
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.flops import training_flops
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.training.optimizers import make_optimizer
from hubert_lightning.units.features import open_features

MAX_ERROR = 0.05
UNITS = 100
TWO_LAYERS = EncoderConfig(layers=2, input_dropout=0, dropout=0, attention_dropout=0, layer_drop=0)
MODELS: dict[str, dict[str, Any]] = {
    "HuBERT": {},
    "lips": {"frontend": "audio-visual", "resnet_width": 8, "resnet_blocks": 1, "norm_first": True},
    "convolution": {"frontend": "filterbank", "frontend_width": 80, "mixing": "convolution"},
}
TIMED_SECONDS = 14.6  # of each utterance, as in LibriSpeech's training sets
BYTES_PER_TIMED_UTTERANCE = 1 << 30  # about twice what one needs
MAX_TIMED_UTTERANCES = 48


def check_kernels(device: torch.device) -> str:
    """The checks that a GPU's kernels make on first use, at the shapes of base, large and x-large."""
    if not switch.is_gpu(device) or switch.is_plain():
        return "there are no GPU kernels in use"
    cuda.convolves_by_spectra(device, EncoderConfig.position_kernel)
    if uses_bf16(device, "auto"):
        for head_size in (64, 80):
            cuda.attention_kernel(device, torch.bfloat16, head_size)
        for head_size in (128, 192):  # the decoders'
            cuda.attention_kernel(device, torch.bfloat16, head_size)
            cuda.attends_causally_by_flash(device, head_size)
        cuda.convolves_with_cudnn(device, EncoderConfig.frontend_width)
        cuda.fuses_norm_and_gelu(device, EncoderConfig.frontend_width)
    _require_no_fault(device, known=set())
    return ", ".join(name for name, place in checks.faults if place == device)


def check_step(device: torch.device, model: str) -> str:
    """The gradient as `hubert fit` computes it there, and then steps with dropout, recomputing and Muon."""
    config, clips, known = replace(TWO_LAYERS, **MODELS[model]), _clips(), _faults(device)
    reference = Predictor(Encoder(config), ObjectiveConfig(), [UNITS])
    tested = copy.deepcopy(reference).to(device)
    tested.encoder.runner = _runner(device, Room(frames=300, utterances=4, longest=128))
    with switch.reference_kernels():
        expected = _gradient(reference, clips, "fp32")
    error = _error("the gradient", _gradient(tested, clips), expected)

    encoder = tested.encoder.with_settings(dropout=0.1, attention_dropout=0.1).train()
    encoder.runner = LayerRunner(recompute=True, compile=switch.is_gpu(device))
    regularised = Predictor(encoder, ObjectiveConfig(), [UNITS]).to(device)
    optimizer = make_optimizer("muon", [{"params": regularised.parameters()}], encoder.parameters(), 1e-3, 0.01)
    for count in (3, 2):  # the second has another shape
        if not _gradient(regularised, clips[:count]).isfinite().all():
            raise RuntimeError("the gradient with dropout is not finite")
        optimizer.step()
        optimizer.zero_grad()
    if not torch.nn.utils.get_total_norm(regularised.parameters()).isfinite():
        raise RuntimeError("the weights are not finite after Muon's steps")
    _require_no_fault(device, known)
    replayed = " with replayed layers" if tested.encoder.runner.replayed else ""
    return f"the gradient on {device}{replayed} is {error:.2%} away from float32 on the CPU"


def check_features(device: torch.device) -> str:
    def computed(name: str, place: torch.device) -> Tensor:
        extract = open_features(name, None, False).extractor(place, "auto")
        return torch.cat([rows.values for rows in extract(_clips())]).cpu()

    names = ("mfcc", "gammatone", "hog")
    errors = [_error(name, computed(name, device), computed(name, torch.device("cpu"))) for name in names]
    encoder, waveforms = Encoder(TWO_LAYERS).eval(), [clip.audio for clip in _clips()]
    with switch.reference_kernels():
        expected = torch.cat(encoder.features(waveforms))
    errors.append(
        _error("a layer", torch.cat(encoder.to(device).features(waveforms, precision="auto")).cpu(), expected)
    )
    return f"{', '.join(names)} and a model's layer on {device} are within {max(errors):.2%} of the CPU's"


def measure_rate(device: torch.device, config: EncoderConfig = EncoderConfig()) -> str:
    """Base's whole step on audio that is on the device already. A CPU takes one short utterance."""
    count, seconds, steps, known = 1, 3.0, 1, _faults(device)
    if switch.is_gpu(device):
        count = max(1, min(MAX_TIMED_UTTERANCES, memory.free_bytes(device) // BYTES_PER_TIMED_UTTERANCE - 2))
        seconds, steps = TIMED_SECONDS, 20
    model = Predictor(Encoder(config), ObjectiveConfig(), [UNITS]).to(device)
    pack, units = _masked(model, [Clip(0.1 * torch.randn(round(seconds * SAMPLE_RATE)))] * count)
    model.encoder.runner = _runner(device, Room(len(pack.frames.index), count, pack.frames.longest))
    optimizer = make_optimizer("adam", [{"params": model.parameters()}], (), 1e-3, 0.01)
    for _ in range(2):  # the first round compiles
        started = time.perf_counter()
        for _ in range(steps):
            with autocast(device, "auto"):
                sums = model(pack, units)
            (sums["loss"] / sums["count"]).backward()
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 10)
            optimizer.step()
            optimizer.zero_grad()
        if not sums["loss"].isfinite():  # this also waits for the device
            raise RuntimeError("the loss is not finite")
        duration = (time.perf_counter() - started) / steps
    _require_no_fault(device, known)
    return (
        f"base trains at {count * seconds / duration:,.0f} audio-seconds per second on {device}, "
        f"in passes of {count * seconds:.0f} s. For a site, that is sustained_tflops: "
        f"{training_flops(model.encoder, pack) / duration / 1e12:.3g}"
    )


def _runner(device: torch.device, room: Room) -> LayerRunner:
    if switch.is_gpu(device):
        torch.compiler.reset()  # after eight kinds of layer in one process, torch would compile no more
    return LayerRunner(compile=switch.is_gpu(device), room=room)


def _clips() -> list[Clip]:
    torch.manual_seed(0)
    clips = []
    for samples in (round(seconds * SAMPLE_RATE) for seconds in (0.9, 2.3, 1.5)):
        video = torch.randint(256, (count_frames(samples, VIDEO_RATE), MOUTH_SIZE, MOUTH_SIZE), dtype=torch.uint8)
        clips.append(Clip(0.1 * torch.randn(samples), video))
    return clips


def _masked(model: Predictor, clips: list[Clip]) -> tuple[Pack, Tensor]:
    """A pack and its units, on the model's device."""
    device, input_spec, rng = model.encoder.mask_vector.device, model.encoder.input_spec, np.random.default_rng(0)
    mask = np.concatenate(
        [span_mask(count_frames(len(clip.audio), input_spec.frame_rate), 0.8, 10, rng) for clip in clips]
    )
    pack = Pack.of(clips, mask, input_spec.frame_rate, tables=input_spec.tables)
    return pack.to(device), torch.from_numpy(rng.integers(UNITS, size=(1, len(mask)))).to(device)


def _gradient(model: Predictor, clips: list[Clip], precision: Any = "auto") -> Tensor:
    pack, units = _masked(model, clips)
    with autocast(units.device, precision):
        loss = model(pack, units)["loss"]
    loss.backward()
    return torch.cat([each.grad.flatten().cpu() for each in model.parameters() if each.grad is not None])


def _error(name: str, found: Tensor, expected: Tensor) -> float:
    error = checks.distance([found], [expected])
    if not error < MAX_ERROR:
        raise RuntimeError(f"{name} is {error:.1%} away from the CPU's")
    return error


def _faults(device: torch.device) -> set[str]:
    return {f"{name} gave way: {fault}" for (name, place), fault in checks.faults.items() if fault and place == device}


def _require_no_fault(device: torch.device, known: set[str]) -> None:
    if faults := _faults(device) - known:
        raise RuntimeError(f"training would be right, but slower. {'; '.join(sorted(faults))}")

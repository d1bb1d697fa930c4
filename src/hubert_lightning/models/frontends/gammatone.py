"""Gammatone filterbank energies, as Mitra, Vergyri and Franco (2016) define them on 8 kHz audio.

The filters run in the time domain, by overlap-save. Halving the sample rate is part of the same product of spectra.
"""

import math
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.frames import SAMPLE_RATE, SHORT_RATE, count_frames
from hubert_lightning.kernels import switch
from hubert_lightning.system.transfer import send

CHANNELS, LOWEST_HZ, HIGHEST_HZ = 40, 150.0, 3750.0
ORDER, ROOT = 4, 15
NARROW_RATE = SAMPLE_RATE // 2
HOP, WINDOW = NARROW_RATE // SHORT_RATE, round(0.0256 * NARROW_RATE)  # in samples at 8 kHz
CUTOFF_HZ, CUTOFF_SPREAD_HZ = 3900.0, 25.0
FLOOR = 1e-13  # under the noise of 16-bit audio in any channel, and over the rounding error of float32
# Glasberg and Moore's equivalent rectangular bandwidth is MIN_BANDWIDTH_HZ + frequency / EAR_Q.
EAR_Q, MIN_BANDWIDTH_HZ = 9.26449, 24.7

# A block yields STRIDE hops. The lowest filter rings for BEFORE hops, and the low-pass looks AFTER hops ahead.
BEFORE, STRIDE, AFTER = 9, 53, 2
BLOCK = (BEFORE + STRIDE + AFTER) * HOP
CPU_BLOCKS_AT_ONCE, GPU_BLOCKS_AT_ONCE = 2, 512  # on a CPU, few enough to stay in the cache


def centre_frequencies() -> Tensor:
    """(channels,) in hertz, evenly spaced on the ERB scale."""
    knee = EAR_Q * MIN_BANDWIDTH_HZ
    ends = math.log(LOWEST_HZ + knee), math.log(HIGHEST_HZ + knee)
    return torch.linspace(*ends, CHANNELS, dtype=torch.float64).exp() - knee


def responses(hertz: Tensor) -> Tensor:
    """(channels, frequencies) complex gains at 8 kHz. A filter is the real part of four equal one-pole filters."""
    centres = centre_frequencies()[:, None]
    bandwidths = 1.019 * (MIN_BANDWIDTH_HZ + centres / EAR_Q)
    poles = torch.exp(2 * math.pi * (1j * centres - bandwidths) / NARROW_RATE)

    def gain(at: Tensor) -> Tensor:
        delay = torch.exp(-2j * math.pi * at / NARROW_RATE)
        return (1 - poles * delay) ** -ORDER + (1 - poles.conj() * delay) ** -ORDER

    return gain(hertz) / gain(centres).abs()


@cache
@torch.inference_mode(False)
def _filters(device: torch.device, dtype: torch.dtype) -> Tensor:
    hertz = torch.fft.rfftfreq(BLOCK, 1 / NARROW_RATE, dtype=torch.float64)
    low_pass = torch.special.ndtr((CUTOFF_HZ - hertz) / CUTOFF_SPREAD_HZ)
    return send((responses(hertz) * low_pass / 2).to(dtype), device)  # the inverse transform is half as long


def _blocks(waveform: Tensor, hops: int) -> Tensor:
    count = -(-hops // STRIDE)
    padded = functional.pad(waveform, (2 * HOP * BEFORE, 2 * HOP * (count * STRIDE + AFTER) - len(waveform)))
    return padded.unfold(0, 2 * BLOCK, 2 * HOP * STRIDE)


def _hop_energies(blocks: Tensor) -> Tensor:
    """(blocks, STRIDE, channels, 2): the energy in the part of each hop that ends a window, and in the rest."""
    spectra = torch.fft.rfft(blocks)[:, None, : BLOCK // 2 + 1]
    bands = torch.fft.irfft(spectra * _filters(spectra.device, spectra.dtype), BLOCK)
    ends_window = torch.arange(HOP, device=blocks.device) < WINDOW % HOP
    parts = torch.stack([ends_window, ~ends_window]).to(bands.dtype)
    energies = parts @ bands.square_().view(-1, HOP).T
    return energies.view(2, len(blocks), CHANNELS, -1)[..., BEFORE:-AFTER].permute(1, 3, 2, 0)


def gammatone(waveforms: Sequence[Tensor]) -> list[Tensor]:
    """16 kHz (samples,) tensors to (frames, 40): the 15th root of each channel's power in 25.6 ms, every 10 ms."""
    lengths = [count_frames(len(waveform), SHORT_RATE) for waveform in waveforms]
    blocks = [_blocks(waveform, length + 2) for waveform, length in zip(waveforms, lengths, strict=True)]
    at_once = GPU_BLOCKS_AT_ONCE if switch.is_gpu(waveforms[0].device) else CPU_BLOCKS_AT_ONCE
    energies = torch.cat([_hop_energies(some) for some in torch.cat(blocks).split(at_once)]).flatten(0, 1)
    whole = energies[..., 0] + energies[..., 1]
    power = (whole[:-2] + whole[1:-1] + energies[2:, :, 0]) / WINDOW
    roots = (power.clamp_min(FLOOR).log() / ROOT).exp()
    pieces = roots.tensor_split(torch.tensor([STRIDE * len(each) for each in blocks[:-1]], dtype=torch.long).cumsum(0))
    return [piece[:length] for piece, length in zip(pieces, lengths, strict=True)]

"""AV-HuBERT's front end: stacked filterbanks beside the lips."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.frames import SAMPLE_RATE, VIDEO_RATE, WINDOW, count_frames
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.filterbank import FFT_SIZE, PREEMPHASIS, SHORT_HOP
from hubert_lightning.models.lips import LipFrontend
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.precision import no_autocast

BINS, STACKED = 26, 4
FULL_SCALE = 1 << 15


@cache
@torch.inference_mode(False)  # a cached tensor may be needed by training later
def _filters(device: torch.device, dtype: torch.dtype) -> Tensor:
    """(2 x frequencies, BINS) triangles whose corners are snapped to FFT bins, for real and imaginary parts."""
    mels = torch.linspace(0, math.log10(1 + SAMPLE_RATE / 2 / 700), BINS + 2, dtype=torch.float64)
    corners = (700 * (10**mels - 1) * (FFT_SIZE + 1) / SAMPLE_RATE).floor()
    bins, widths = torch.arange(FFT_SIZE // 2 + 1)[:, None], corners.diff()
    triangles = torch.minimum((bins - corners[:-2]) / widths[:-1], (corners[2:] - bins) / widths[1:]).clamp_min(0)
    return (triangles * FULL_SCALE**2 / FFT_SIZE).repeat_interleave(2, 0).to(device, dtype)


def log_filterbank(waveform: Tensor) -> Tensor:
    """(samples,) to (frames, BINS) every 10 ms, as python_speech_features defines it. Call it with autocast off."""
    emphasised = waveform - PREEMPHASIS * functional.pad(waveform[:-1], (1, 0))
    frames = functional.pad(emphasised, (0, (WINDOW - len(waveform)) % SHORT_HOP)).unfold(0, WINDOW, SHORT_HOP)
    power = torch.view_as_real(torch.fft.rfft(frames, FFT_SIZE)).square().flatten(1)
    energies = power @ _filters(waveform.device, waveform.dtype)
    return energies.masked_fill(energies == 0, torch.finfo(torch.float64).eps).log()


def stacked_filterbank(waveform: Tensor) -> Tensor:
    """(video frames, STACKED x BINS), with each frame standardised."""
    frames = log_filterbank(waveform)
    frames = functional.pad(frames, (0, 0, 0, STACKED * count_frames(len(waveform), VIDEO_RATE) - len(frames)))
    return functional.layer_norm(frames.view(-1, STACKED * BINS), (STACKED * BINS,))


class AudioVisualFrontend(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        self.audio_mask_vector = nn.Parameter(torch.rand(STACKED * BINS))
        self.audio_projection = nn.Linear(STACKED * BINS, config.frontend_width // 2)
        self.lips = LipFrontend(config, config.frontend_width // 2)

    def forward(self, pack: Pack) -> Tensor:
        """(computed frames, width): the audio's half, then the video's. A stream that is left out is all zeros."""
        with no_autocast(pack.audio.device):
            audio = torch.cat([stacked_filterbank(waveform) for waveform in pack.waveforms])
        audio = torch.where(pack.hidden_audio[:, None], self.audio_mask_vector, audio)[pack.computed.index]
        muted = pack.muted[pack.computed.owner, None] | (not self.config.intake.hears)
        return torch.cat([self.audio_projection(audio).masked_fill(muted, 0), self.lips(pack)], 1)

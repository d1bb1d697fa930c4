"""AV-HuBERT's front end: stacked filterbanks beside the lips."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE, VIDEO_RATE, WINDOW
from hubert_lightning.kernels.precision import no_autocast
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.base import Frontend
from hubert_lightning.models.frontends.filterbank import FFT_SIZE, PREEMPHASIS, SHORT_HOP, power_spectrum
from hubert_lightning.models.frontends.lips import LipFrontend
from hubert_lightning.models.pack import Pack
from hubert_lightning.system.transfer import send

BINS, STACKED = 26, 4
FULL_SCALE = 1 << 15


@cache
@torch.inference_mode(False)  # a cached tensor may be needed by training later
def _filters(device: torch.device, dtype: torch.dtype) -> Tensor:
    """(frequencies, BINS) triangles whose corners are snapped to FFT bins."""
    mels = torch.linspace(0, math.log10(1 + SAMPLE_RATE / 2 / 700), BINS + 2, dtype=torch.float64)
    corners = (700 * (10**mels - 1) * (FFT_SIZE + 1) / SAMPLE_RATE).floor()
    bins, widths = torch.arange(FFT_SIZE // 2 + 1)[:, None], corners.diff()
    triangles = torch.minimum((bins - corners[:-2]) / widths[:-1], (corners[2:] - bins) / widths[1:]).clamp_min(0)
    return send((triangles * FULL_SCALE**2 / FFT_SIZE).to(dtype), device)


def log_filterbank(pack: Pack) -> Tensor:
    """(video frames, STACKED, BINS) as python_speech_features defines it, and then zeros. Call it with autocast off."""
    audio, (starts, samples_left) = pack.audio, pack.short_frames(STACKED)
    emphasised = audio - PREEMPHASIS * audio.roll(1).index_fill_(0, pack.sample_bounds, 0)
    past_the_end = torch.arange(WINDOW, device=audio.device) >= samples_left[..., None]
    windows = emphasised.unfold(0, WINDOW, 1)[starts].masked_fill_(past_the_end, 0)
    energies = power_spectrum(windows) @ _filters(audio.device, audio.dtype)
    logarithms = energies.masked_fill(energies == 0, torch.finfo(torch.float64).eps).log()
    return logarithms.where(samples_left[..., None] > WINDOW - SHORT_HOP, 0)  # the last window is the first to be cut


def stacked_filterbank(pack: Pack) -> Tensor:
    """(video frames, STACKED x BINS), with each frame standardised."""
    return functional.layer_norm(log_filterbank(pack).flatten(1), (STACKED * BINS,))


class AudioVisualFrontend(Frontend):
    settings = (*LipFrontend.settings, "streams")

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        if config.frontend_width % 2:
            raise UserError("encoder.frontend_width must be a multiple of 2 for the audio-visual front end.")
        self.audio_mask_vector = nn.Parameter(torch.rand(STACKED * BINS))
        self.audio_projection = nn.Linear(STACKED * BINS, config.frontend_width // 2)
        self.lips = LipFrontend(config, config.frontend_width // 2)

    @classmethod
    def input_spec(cls, config: EncoderConfig) -> InputSpec:
        return InputSpec(VIDEO_RATE, hears=True, sees=True)

    def products(self, pack: Pack) -> float:
        return self.lips.products(pack)

    def forward(self, pack: Pack) -> Tensor:
        """(computed frames, width): the audio's half, then the video's. A stream that is left out is all zeros."""
        with no_autocast(pack.audio.device):
            audio = stacked_filterbank(pack)
        audio = torch.where(pack.hidden_audio[:, None], self.audio_mask_vector, audio).index_select(
            0, pack.computed.index
        )
        muted = pack.muted[pack.computed.owner, None] | (not self.config.input_spec.hears)
        return torch.cat([self.audio_projection(audio).masked_fill(muted, 0), self.lips(pack)], 1)

"""Kaldi's log-mel filterbank, and the front end made of it."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.frames import HOP, SAMPLE_RATE, WINDOW
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.precision import no_autocast

SHORT_HOP = HOP // 2
FFT_SIZE = 512
PREEMPHASIS = 0.97
LOWEST_HZ = 20.0


@cache
@torch.inference_mode(False)  # a cached tensor may be needed by training later
def _window_and_filters(bins: int, warp: float, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    def mel(hertz: Tensor) -> Tensor:
        return 1127 * torch.log1p(hertz / 700)

    lowest, highest = mel(torch.tensor([LOWEST_HZ, SAMPLE_RATE / 2], dtype=torch.float64))
    edges = torch.linspace(lowest, highest, bins + 2, dtype=torch.float64)
    hertz = torch.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE, dtype=torch.float64)
    mels = mel(hertz * (1 + warp * (1 - (hertz / hertz[-1]) ** 4)))  # the warp fades, so that no filter is left empty
    filters = (1 - (mels[:, None] - edges[1:-1]).abs() / (edges[1] - edges[0])).clamp_min(0)
    window = torch.hann_window(WINDOW, periodic=False, dtype=torch.float64) ** 0.85
    return window.to(device, dtype), filters.to(device, dtype)


def log_mel(waveform: Tensor, bins: int, warp: float = 0.0) -> Tensor:
    """(samples,) to (frames, bins) every 10 ms. Call it with autocast off."""
    window, filters = _window_and_filters(bins, warp, waveform.device, waveform.dtype)
    frames = waveform.unfold(0, WINDOW, SHORT_HOP)
    # Pre-emphasis is done once on the whole signal. Only a frame's first sample would differ, and the window zeroes it.
    emphasised = (waveform - PREEMPHASIS * waveform.roll(1)).unfold(0, WINDOW, SHORT_HOP)
    spectrum = torch.fft.rfft((emphasised - (1 - PREEMPHASIS) * frames.mean(1, keepdim=True)) * window, FFT_SIZE)
    power = torch.view_as_real(spectrum).square().flatten(1)  # real and imaginary parts side by side
    return (power @ filters.repeat_interleave(2, 0)).clamp_min(torch.finfo(torch.float32).eps).log()


def standardize(frames: Tensor) -> Tensor:
    """Zero mean and unit variance over time in each dimension, which removes much of the speaker and the channel."""
    centred = frames - frames.mean(0)
    return centred * (centred.square().mean(0) + 1e-5).rsqrt()


class FilterbankFrontend(nn.Module):
    """A frame joins two or four 10 ms frames, and starts where the waveform front end's would."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.width, self.joined = config.frontend_width, config.joined_frames
        self.warp = config.frequency_warp

    def forward(self, pack: Pack) -> Tensor:
        """(visible frames, width)."""
        with no_autocast(pack.audio.device):
            bins = self.width // self.joined
            joined = [self._join(standardize(log_mel(waveform, bins, self._warp()))) for waveform in pack.waveforms]
        return torch.cat(joined).index_select(0, pack.visible.index)

    def _warp(self) -> float:
        """In hundredths, so that the filters can be cached."""
        return round(self.warp * (2 * torch.rand(()).item() - 1), 2) if self.training and self.warp else 0.0

    def _join(self, frames: Tensor) -> Tensor:
        return functional.pad(frames, (0, 0, 0, -len(frames) % self.joined)).view(-1, self.width)

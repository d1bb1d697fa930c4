"""Kaldi's log-mel filterbank, and the front end made of it."""

from functools import cache

import torch
from torch import Tensor

from hubert_lightning.errors import UserError
from hubert_lightning.frames import HOP, SAMPLE_RATE, SHORT_RATE, WINDOW
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import no_autocast
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.config import MAX_WARP, EncoderConfig
from hubert_lightning.models.frontends.base import Frontend
from hubert_lightning.models.pack import Pack
from hubert_lightning.system.transfer import send

SHORT_HOP = HOP // 2
FFT_SIZE = 512
PREEMPHASIS = 0.97
LOWEST_HZ = 20.0
WARP_STEPS = round(100 * MAX_WARP)  # warps are in hundredths, so that their filters can be looked up
FRAMES_PER_PRODUCT = 32
EPSILON = 1e-5  # added to a variance


@cache
@torch.inference_mode(False)  # a cached tensor may be needed by training later
def _window_and_filters(bins: int, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The filters are (warps, frequencies, bins), with the unwarped ones in the middle."""

    def mel(hertz: Tensor) -> Tensor:
        return 1127 * torch.log1p(hertz / 700)

    lowest, highest = mel(torch.tensor([LOWEST_HZ, SAMPLE_RATE / 2], dtype=torch.float64))
    edges = torch.linspace(lowest, highest, bins + 2, dtype=torch.float64)
    hertz = torch.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE, dtype=torch.float64)
    warps = torch.arange(-WARP_STEPS, WARP_STEPS + 1, dtype=torch.float64)[:, None] / 100
    mels = mel(hertz * (1 + warps * (1 - (hertz / hertz[-1]) ** 4)))  # the warp fades, so that no filter is left empty
    filters = (1 - (mels[..., None] - edges[1:-1]).abs() / (edges[1] - edges[0])).clamp_min(0)
    window = torch.hann_window(WINDOW, periodic=False, dtype=torch.float64) ** 0.85
    return send(window.to(dtype), device), send(filters.to(dtype), device)


def power_spectrum(windows: Tensor) -> Tensor:
    spectrum = torch.fft.rfft(windows, FFT_SIZE)
    return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)


def log_mel(pack: Pack, starts: Tensor, bins: int, warps: Tensor | None = None) -> Tensor:
    """(frames, joined) first samples of 25 ms windows to (frames, joined, bins). Call it with autocast off.

    `warps` is each utterance's stretch of the spectrum, in hundredths.
    """
    window, filters = _window_and_filters(bins, pack.audio.device, pack.audio.dtype)
    samples = pack.audio.unfold(0, WINDOW, 1)[starts]
    # The window zeroes the first sample, so that is left out. Starting one later changes only the phase.
    emphasised = samples.new_zeros(*starts.shape, FFT_SIZE)
    filled = emphasised[..., : WINDOW - 1]
    if samples.requires_grad:  # autograd cannot follow `out`, which spares a copy
        filled.copy_(samples[..., 1:] - PREEMPHASIS * samples[..., :-1])
    else:
        torch.sub(samples[..., 1:], samples[..., :-1], alpha=PREEMPHASIS, out=filled)
    filled.sub_(samples.mean(-1, keepdim=True), alpha=1 - PREEMPHASIS).mul_(window[1:])
    power = power_spectrum(emphasised)
    if warps is None:
        energies = power @ filters[WARP_STEPS]
    else:
        energies = _multiply_by_utterance(power, filters.index_select(0, warps + WARP_STEPS), pack.frames)
    return energies.clamp_min(torch.finfo(torch.float32).eps).log()


def draw_warps(pack: Pack, most: float) -> Tensor | None:
    """Each utterance's stretch of the spectrum, for `log_mel`."""
    if not most:
        return None
    warps = 100 * most * (2 * pack.draw_by_utterance().double() - 1)
    return send(warps.round().long(), pack.audio.device)


def _multiply_by_utterance(x: Tensor, matrices: Tensor, frames: Frames) -> Tensor:
    """(frames, joined, in) by (utterances, in, out). Padded to whole blocks, the utterances are one batched product."""
    rows, blocks = frames.in_blocks(FRAMES_PER_PRODUCT)
    block_owner = rows.new_zeros(blocks).index_copy_(0, rows // FRAMES_PER_PRODUCT, frames.owner)
    padded = x.new_zeros(blocks * FRAMES_PER_PRODUCT, *x.shape[1:]).index_copy_(0, rows, x)
    products = padded.view(blocks, -1, x.shape[2]) @ matrices.index_select(0, block_owner)
    return products.view(len(padded), x.shape[1], -1).index_select(0, rows)


def standardize(x: Tensor, frames: Frames) -> Tensor:
    """Zero mean and unit variance over each utterance in each dimension, which removes much of speaker and channel."""
    centred = x - frames.means(x)
    return centred * (frames.means(centred.square()) + EPSILON).rsqrt()


class FilterbankFrontend(Frontend):
    """A frame joins two or four 10 ms frames, and starts where the waveform front end's would."""

    settings = ("joined_frames", "frequency_warp")

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        if config.frontend_width % config.joined_frames:
            raise UserError(f"encoder.frontend_width must be a multiple of joined_frames ({config.joined_frames}).")
        self.width, self.joined = config.frontend_width, config.joined_frames

    @classmethod
    def input_spec(cls, config: EncoderConfig) -> InputSpec:
        return InputSpec(frame_rate=SHORT_RATE // config.joined_frames)

    def forward(self, pack: Pack) -> Tensor:
        """(computed frames, width), standardised over each utterance. 10 ms frames past its end are zeros."""
        starts, samples_left = pack.short_frames(self.joined)
        real, frames = (samples_left >= WINDOW)[..., None], pack.frames
        counts = frames.totals(real.sum(1))

        def means(x: Tensor) -> Tensor:
            totals = frames.totals(x.where(real, 0).sum(1))
            return (totals / counts).to(x.dtype).index_select(0, frames.owner)[:, None]

        warps = draw_warps(pack, self.config.frequency_warp if self.training else 0)
        with no_autocast(pack.audio.device):
            x = log_mel(pack, starts, self.width // self.joined, warps)  # (frames, joined, bins)
            centred = x - means(x)
            x = centred * (means(centred.square()) + EPSILON).rsqrt()
        return x.where(real, 0).flatten(1).index_select(0, pack.computed.index)

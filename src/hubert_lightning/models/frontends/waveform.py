"""The waveform front end: seven convolutions, run channels last and only under the visible frames."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning import kernels
from hubert_lightning.kernels.precision import compute_dtype
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.base import Frontend
from hubert_lightning.models.frontends.blocks import (
    BLOCK,
    FIRST_KERNEL,
    FIRST_STRIDE,
    WINDOWS_PER_STRETCH,
    Blocks,
    Stretches,
)
from hubert_lightning.models.pack import Levels, Pack, Table

KERNELS = (FIRST_KERNEL, 3, 3, 3, 3, 2, 2)
STRIDES = (FIRST_STRIDE, 2, 2, 2, 2, 2, 2)
BLOCK_LAYERS = 5  # these run on blocks; the rest never look outside their own frame
PADDED_TAPS = 16  # a window, a constant and zeros: matrix units want a multiple of 8


class WaveformFrontend(Frontend):
    settings = ("frontend_grad_scale", "conv_norm", "conv_bias", "standardize_audio", "standardize_eps")

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__(config)
        width = config.frontend_width
        self.convs = nn.ModuleList(
            nn.Conv1d(width if layer else 1, width, kernel, stride, bias=config.conv_bias)
            for layer, (kernel, stride) in enumerate(zip(KERNELS, STRIDES, strict=True))
        )
        for conv in self.convs:
            nn.init.kaiming_normal_(conv.get_parameter("weight"))
        # The modules hold the parameters in their usual shapes. GroupNorm is applied by `_first_layer`.
        grouped = config.conv_norm == "group"
        self.norms = nn.ModuleList([nn.GroupNorm(width, width)] if grouped else [nn.LayerNorm(width) for _ in KERNELS])
        self.tables: list[type[Table]] = [Blocks]
        if grouped:
            self.tables.append(Stretches)
        if config.standardize_audio:
            self.tables.append(Levels)

    def products(self, pack: Pack) -> float:
        taps = 3 * (8 + 4 + 2 + 1) * pack.table(Blocks).count + 2 * (2 + 1) * len(pack.computed.index)
        return taps * self.config.frontend_width**2

    def forward(self, pack: Pack) -> Tensor:
        """(computed frames, width)."""
        x = self._first_layer(pack)
        for layer, conv in enumerate(self.convs):
            if layer == BLOCK_LAYERS:  # this drops the last output of each visible run, which mixes in the next run
                x = x.index_select(0, pack.table(Blocks).frame_blocks)
            if layer > 0:
                x = _stride_two(x, conv.weight, conv.bias)  # type: ignore[arg-type]
            if self.config.conv_norm == "layer":
                x = kernels.norm_gelu(x, self.norms[layer].weight, self.norms[layer].bias)  # type: ignore[arg-type]
            else:
                x = functional.gelu(x)
        return x

    def _first_layer(self, pack: Pack) -> Tensor:
        """(16 x blocks, width). Standardisation and GroupNorm fold into each utterance's weights."""
        conv, blocks = self.convs[0], pack.table(Blocks)
        taps = conv.get_parameter("weight")
        weight = taps.flatten(1).double().expand(len(pack.num_samples), -1, -1)  # (utterances, width, 10)
        bias = weight.new_zeros(weight.shape[:2])
        if self.config.conv_bias:
            bias = bias + conv.get_parameter("bias")
        if self.config.standardize_audio:
            mean, variance = pack.table(Levels).moments.unbind(1)
            weight = weight * (variance + self.config.standardize_eps).rsqrt()[:, None, None]
            bias = bias - mean[:, None] * weight.sum(2)
        if self.config.conv_norm == "group":
            weight, bias = self._fold_group_norm(pack, weight, bias)

        # A constant input carries the bias, which spares a pass over the largest tensor of the step.
        windows = _windows(pack.audio, blocks.starts, BLOCK // FIRST_STRIDE, compute_dtype(taps), PADDED_TAPS)
        zeros = bias.new_zeros(*bias.shape, PADDED_TAPS - FIRST_KERNEL - 1)
        weights = torch.cat([weight, bias[..., None], zeros], 2).to(taps.dtype)
        # Chosen before they are rounded to bf16, so that the chunks' gradients add up in float32.
        weights = weights.index_select(0, blocks.chunk_owner).to(windows.dtype)
        return torch.bmm(windows.flatten(1, 2), weights.mT).flatten(0, 1)

    def _fold_group_norm(self, pack: Pack, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """A channel's mean and variance over time follow from those of the 10-sample windows."""
        means, covariances = _window_statistics(pack)
        variance = (weight @ covariances * weight).sum(2)
        centre = bias + (weight * means[:, None]).sum(2)
        norm = self.norms[0]
        scale = norm.get_parameter("weight") * (variance + 1e-5).rsqrt()
        return weight * scale[..., None], (bias - centre) * scale + norm.get_parameter("bias")


def _windows(audio: Tensor, starts: Tensor, count: int, dtype: torch.dtype, size: int) -> Tensor:
    """(*starts.shape, count, size): successive 10-sample windows from each start, each followed by ones."""
    samples = audio.unfold(0, FIRST_STRIDE * (count - 1) + FIRST_KERNEL, 1)[starts]
    windows = samples.new_ones(*starts.shape, count, size, dtype=dtype)
    windows[..., :FIRST_KERNEL] = samples.unfold(-1, FIRST_KERNEL, FIRST_STRIDE)
    return windows


def _window_statistics(pack: Pack) -> tuple[Tensor, Tensor]:
    """Each utterance's (10,) mean window and (10, 10) covariance, in float64, since speech makes it near singular."""
    stretches, size = pack.table(Stretches), FIRST_KERNEL + 1
    windows = _windows(pack.audio, stretches.starts, WINDOWS_PER_STRETCH, torch.float64, size)
    outside = torch.arange(WINDOWS_PER_STRETCH, device=windows.device) >= stretches.windows_left[:, None]
    windows.masked_fill_(outside[..., None], 0)
    # The constant makes the last row the sum of the windows, and its last entry their number.
    sums = windows.new_zeros(len(pack.num_samples), size, size).index_add_(0, stretches.owner, windows.mT @ windows)
    moments = sums / sums[:, -1:, -1:]
    means = moments[:, -1, :-1]
    return means, moments[:, :-1, :-1] - means[:, None] * means[..., None]


def _stride_two(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.shape[2] == 2:  # seen as pairs of rows, it is a linear layer
        return kernels.linear(x.view(-1, 2 * x.shape[1]), weight.mT.flatten(1), bias)
    return kernels.convolve_three_taps(x, weight, bias)

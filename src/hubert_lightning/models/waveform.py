"""The waveform front end: seven convolutions, run channels last and only under the visible frames."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.linear import convolve, convolves_faster, linear
from hubert_lightning.models.pack import BLOCK, BLOCK_OVERHANG, Pack
from hubert_lightning.models.precision import compute_dtype

KERNELS = (10, 3, 3, 3, 3, 2, 2)
STRIDES = (5, 2, 2, 2, 2, 2, 2)
BLOCK_LAYERS = 5  # these run on blocks; the rest never look outside their own frame
SPARE_ROWS = 15  # each layer of three taps then has 2n + 1 rows to make n of


class WaveformFrontend(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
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

    def forward(self, pack: Pack) -> Tensor:
        """(visible frames, width)."""
        return self._later_layers(self._first_layer(pack), pack.frame_blocks)

    def _first_layer(self, pack: Pack) -> Tensor:
        """(16 x blocks + SPARE_ROWS, width). Standardisation and GroupNorm fold into each utterance's weights."""
        conv, dtype = self.convs[0], compute_dtype(self.convs[0].get_parameter("weight"))
        weight = conv.get_parameter("weight")[:, 0].double().expand(len(pack.num_samples), -1, -1)
        bias = weight.new_zeros(weight.shape[:2]) + (conv.get_parameter("bias") if self.config.conv_bias else 0)
        if self.config.standardize_audio:
            mean, variance = pack.moments.unbind(1)
            weight = weight * (variance + self.config.standardize_eps).rsqrt()[:, None, None]
            bias = bias - mean[:, None] * weight.sum(2)
        if self.config.conv_norm == "group":
            weight, bias = self._fold_group_norm(pack, weight, bias)

        blocks = pack.audio.unfold(0, BLOCK + BLOCK_OVERHANG, 1)[pack.block_starts].to(dtype)
        # A constant input carries the bias, which spares a pass over the largest tensor of the step.
        windows = functional.pad(blocks.unfold(1, KERNELS[0], STRIDES[0]), (0, 1), value=1.0)
        weights = torch.cat([weight, bias[..., None]], 2).to(dtype)
        shares = zip(windows.split(pack.blocks_per_utterance), weights, strict=True)
        rows = [functional.linear(share.flatten(0, 1), weight) for share, weight in shares]
        return torch.cat([*rows, rows[0].new_zeros(SPARE_ROWS, weights.shape[1])])

    def _fold_group_norm(self, pack: Pack, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """A channel's mean and variance over time follow from those of the 10-sample windows, given float64."""
        windows = [waveform.double().unfold(0, KERNELS[0], STRIDES[0]).contiguous() for waveform in pack.waveforms]
        means = torch.stack([each.new_ones(len(each)) @ each / len(each) for each in windows])
        covariances = torch.stack([each.T @ each / len(each) for each in windows]) - means[:, None] * means[..., None]
        variance = (weight @ covariances * weight).sum(2)
        centre = bias + (weight * means[:, None]).sum(2)
        norm = self.norms[0]
        scale = norm.get_parameter("weight") * (variance + 1e-5).rsqrt()
        return weight * scale[..., None], (bias - centre) * scale + norm.get_parameter("bias")

    def _later_layers(self, x: Tensor, frame_blocks: Tensor) -> Tensor:
        for layer, conv in enumerate(self.convs):
            if layer == BLOCK_LAYERS:
                x = x.index_select(0, frame_blocks)
            if layer > 0:
                x = _stride_two(x, conv.weight, conv.bias)  # type: ignore[arg-type]
            if self.config.conv_norm == "layer":
                x = self.norms[layer](x)
            x = functional.gelu(x)
        return x


def _stride_two(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(length, width) to (length // 2, width). Seen as pairs of rows, the first two taps are one linear layer."""
    if weight.shape[2] == 2:
        return linear(x.view(-1, 2 * x.shape[1]), weight.mT.flatten(1), bias)
    if convolves_faster(x[1:], weight):
        return convolve(x, weight.mT, bias, stride=2)
    dtype = compute_dtype(weight)
    y = _ThreeTaps.apply(x.to(dtype), *weight.to(dtype).mT.flatten(1).split(2 * x.shape[1], 1))
    return y if bias is None else y + bias.to(dtype)


class _ThreeTaps(torch.autograd.Function):
    """The third tap reads the first half of the next pair. Autograd would copy both tensors to add the two products.

    The last output of each visible run mixes in the next run, and is never used.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, first_two: Tensor, third: Tensor) -> Tensor:
        ctx.save_for_backward(x, first_two, third)
        return (_pairs(x) @ first_two.T).addmm_(x[2::2], third.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, first_two, third = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        x_grad[-1] = 0
        torch.mm(grad, first_two, out=_pairs(x_grad))
        x_grad[2::2] += grad @ third
        return x_grad, grad.T @ _pairs(x), grad.T @ x[2::2]


def _pairs(x: Tensor) -> Tensor:
    return x[:-1].view(-1, 2 * x.shape[1])

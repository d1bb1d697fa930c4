"""The waveform front end: seven convolutions, run as matrix products and only under the visible frames."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.pack import BLOCK, BLOCK_OVERHANG, Pack
from hubert_lightning.models.precision import compute_dtype

KERNELS = (10, 3, 3, 3, 3, 2, 2)
STRIDES = (5, 2, 2, 2, 2, 2, 2)
BLOCK_LAYERS = 5  # these run on blocks; the rest never look outside their own frame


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
        """(16 x blocks, width). Standardisation and GroupNorm are folded into a weight and bias per utterance."""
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
        return torch.cat([functional.linear(share.flatten(0, 1), weight) for share, weight in shares])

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
    """(length, width) to (length / 2, width). Seen as pairs of rows, the first two taps are one linear layer."""
    dtype, pairs = compute_dtype(weight), x.view(-1, 2 * x.shape[1])
    taps = weight.to(dtype).mT.flatten(1)
    if weight.shape[2] == 2:
        return functional.linear(pairs, taps, bias)
    y = _ThreeTaps.apply(pairs.to(dtype), *taps.split(pairs.shape[1], 1))
    return y if bias is None else y + bias.to(dtype)


class _ThreeTaps(torch.autograd.Function):
    """The third tap reads the first half of the next pair. Autograd would copy both tensors to add the two products.

    The last output of each visible run mixes in the next run, and is never used.
    """

    @staticmethod
    def forward(ctx: Any, pairs: Tensor, first_two: Tensor, third: Tensor) -> Tensor:
        ctx.save_for_backward(pairs, first_two, third)
        y = pairs @ first_two.T
        y[:-1].addmm_(pairs[1:, : len(third)], third.T)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        pairs, first_two, third = ctx.saved_tensors
        pairs_grad = grad @ first_two
        pairs_grad[1:, : len(third)] += grad[:-1] @ third
        return pairs_grad, grad.T @ pairs, grad[:-1].T @ pairs[1:, : len(third)]

"""The kernels for a CPU."""

import torch
from torch import Tensor

from hubert_lightning.kernels import products, reference, utterance_convolution
from hubert_lightning.kernels.cpu.activation import prelu
from hubert_lightning.kernels.cpu.attention import attend
from hubert_lightning.kernels.cpu.masks import dropout
from hubert_lightning.kernels.cpu.onednn import convolve, convolves_faster, linear, with_spare_rows
from hubert_lightning.kernels.frames import Frames

__all__ = ["attend", "dropout", "linear", "prelu", "with_spare_rows"]

attend_causally, norm_gelu, residual_norm = reference.attend_causally, reference.norm_gelu, reference.residual_norm


def convolve_three_taps(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if convolves_faster(x, weight):
        return convolve(x, weight.mT, bias, stride=2)
    return products.convolve_three_taps(x, weight, bias)


def convolve_utterances(x: Tensor, frames: Frames, weight: Tensor, tap_scale: Tensor, training: bool) -> Tensor:
    if training and weight.shape[2] >= utterance_convolution.SPECTRAL_TAPS:
        return utterance_convolution.by_spectra(x, frames, weight, tap_scale)
    return utterance_convolution.directly(x, frames, weight, tap_scale)


def argmin(x: Tensor) -> Tensor:
    """NumPy's search is vectorised, and torch's is not."""
    return torch.from_numpy(x.numpy().argmin(1))

"""Restricted Boltzmann machines, for pre-training a sigmoid layer."""

import torch
from torch import Tensor, nn
from torch.nn import functional


def contrastive_divergence(
    visible: Tensor, layer: nn.Linear, visible_bias: Tensor, gaussian: bool
) -> tuple[Tensor, Tensor]:
    """A sum over (frames, width) inputs whose gradient is one-step contrastive divergence, and their reconstructions.

    Gaussian visible units have unit variance. The others are Bernoulli, as the hidden units are. Only the sum's
    gradient means anything, and being a gradient it adds up over packs and ranks like that of any loss.
    """
    drive = layer(visible)
    with torch.no_grad():
        chances = drive.float().sigmoid()
        hidden = (torch.rand_like(chances) < chances).to(drive.dtype)
        mean = functional.linear(hidden, layer.weight.T, visible_bias).to(visible.dtype)
        reconstruction = mean if gaussian else mean.sigmoid()
    dreamt = layer(reconstruction)
    # The free energy falls by a hidden unit's probability for each unit of its drive.
    hidden_part = (dreamt * dreamt.detach().sigmoid() - drive * chances.to(drive.dtype)).sum()
    return hidden_part + ((reconstruction - visible).sum(0) * visible_bias).sum(), reconstruction

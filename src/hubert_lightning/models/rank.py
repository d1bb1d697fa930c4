"""The effective rank of features (RankMe, Garrido et al. 2022), from sums that add up over packs and ranks."""

import torch
from torch import Tensor


def gram_matrix(frames: Tensor) -> Tensor:
    """(..., frames, width) to (..., width, width). In float64, since the product squares the singular values."""
    frames = frames.detach().double()
    return frames.mT @ frames


def effective_rank(gram: Tensor) -> Tensor:
    """(..., width, width) to (...): exp of the entropy of the frames' singular values, scaled to sum to 1.

    The frames are not centred. It lies between 1 and the width. It is 0 with no frames, and NaN if any is not finite.
    """
    is_finite = gram.isfinite().flatten(-2).all(-1)
    eigenvalues = torch.linalg.eigvalsh(gram.where(is_finite[..., None, None], 0))  # it would raise on NaN
    singular_values = eigenvalues.clamp_min(0).sqrt()
    total = singular_values.sum(-1)
    rank = torch.special.entr(singular_values / total[..., None]).sum(-1).exp()
    return rank.where(total > 0, 0).where(is_finite, torch.nan)

"""Muon for the encoder's matrices, and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hubert_lightning.kernels.precision import has_fast_bf16

MOMENTUM = 0.95
NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 5
ADAM_UPDATE_RMS = 0.2  # Muon's updates are scaled to this, so that one rate and one decay serve both


class MuonAndAdamW(torch.optim.AdamW):
    """torch's own Muon takes no convolutions, and cannot skip a step without waiting for a GPU."""

    muon_groups = 1
    """So many of the groups, from the first, are Muon's."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups[: self.muon_groups]:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:  # it may have been frozen since
                    by_shape[matrix.shape].append(matrix)
            for matrices in by_shape.values():
                self._update(matrices, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def _update(self, matrices: list[nn.Parameter], rate: float, weight_decay: float) -> None:
        skipped = torch.as_tensor(getattr(self, "found_inf", 0.0), device=matrices[0].device)
        gradients = torch.stack([matrix.grad.flatten(1) for matrix in matrices if matrix.grad is not None])
        gradients = gradients.div_(getattr(self, "grad_scale", 1.0)).nan_to_num_(0, 0, 0)
        taken = (1 - skipped).to(gradients.dtype)
        for matrix, gradient in zip(matrices, gradients, strict=True):
            matrix.grad = None  # hides it from AdamW
            state = self.state[matrix]
            if not state:
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(gradient))
            gradient.lerp_(state["momentum"].lerp_(gradient, (1 - MOMENTUM) * taken), MOMENTUM)  # Nesterov's
        scale = rate * ADAM_UPDATE_RMS * max(gradients.shape[1:]) ** 0.5 * taken
        for matrix, update in zip(matrices, orthogonalize(gradients), strict=True):
            matrix.mul_(1 - rate * weight_decay * taken).addcmul_(update.reshape(matrix.shape), -scale)


def orthogonalize(matrices: Tensor) -> Tensor:
    """(count, rows, columns) with every singular value brought near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_min(1e-7)
    x = (x.mT if is_tall else x).to(torch.bfloat16 if has_fast_bf16(x.device) else x.dtype).contiguous()
    a, b, c = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).to(matrices.dtype)

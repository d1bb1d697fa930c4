"""Adam for several models that train side by side, and must not affect each other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0}  # torch's defaults


class SeparateAdams(Optimizer):
    """Each group is clipped, stepped or skipped as if it had an optimiser to itself. The host never waits."""

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"fused": True})  # by which torch knows to load the step counts onto the device

    def clip_or_skip(self, losses: Tensor, divisor: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
        """Call it before each step. Returns each group's gradient norm over `divisor`, and whether it is skipped."""
        norms = [torch.nn.utils.get_total_norm([each.grad for each in group["params"]]) for group in self.param_groups]
        divided = torch.stack(norms) / divisor
        excess = (divided / limit).clamp_min(1) if limit else torch.ones_like(divided)
        skipped = ~(divided.isfinite() & losses.isfinite())
        self._divisors, self._skipped = (divisor * excess).float(), skipped.float()
        return divided, skipped

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group, divisor, skipped in zip(self.param_groups, self._divisors, self._skipped, strict=True):
            states = [self._state_of(parameter) for parameter in group["params"]]
            with torch.no_grad():
                adam(
                    params=group["params"],
                    grads=[parameter.grad for parameter in group["params"]],
                    exp_avgs=[state["exp_avg"] for state in states],
                    exp_avg_sqs=[state["exp_avg_sq"] for state in states],
                    max_exp_avg_sqs=[],
                    state_steps=[state["step"] for state in states],
                    fused=True,
                    grad_scale=divisor,
                    found_inf=skipped,
                    lr=group["lr"],
                    amsgrad=False,
                    maximize=False,
                    **ADAM_OPTIONS,
                )
        return loss

    def _state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        if not state:
            state["step"] = parameter.new_zeros((), dtype=torch.float32)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        return state

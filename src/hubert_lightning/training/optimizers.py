"""The choice of optimiser, and dividing, clipping and skipping for any of them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hubert_lightning.errors import UserError
from hubert_lightning.kernels.torch_internals import divide_all
from hubert_lightning.settings.classes import Choice, classes_in, construct, find_class, name_of, options_of
from hubert_lightning.training.muon import MuonAndAdamW

OPTIMIZERS = {"adam": "torch.optim.AdamW", "muon": "hubert_lightning.training.muon.MuonAndAdamW"}


def is_our_optimizer(choice: Choice | Callable[..., Optimizer]) -> bool:
    return not callable(choice) and name_of(choice) in OPTIMIZERS


def make_optimizer(
    choice: Choice | Callable[..., Optimizer],
    groups: Iterable[dict[str, Any]],
    encoder: Iterable[nn.Parameter],
    learning_rate: float,
    weight_decay: float,
    **adam_options: Any,
) -> Optimizer:
    """`encoder` are the parameters whose matrices Muon takes. The decay and `adam_options` are for adam and muon."""
    groups = [group | {"params": list(group["params"])} for group in groups]
    if any("lr" in group for group in groups):
        raise UserError("The schedule would overwrite a group's lr. Give it a rate_scale, which multiplies the rate.")
    if isinstance(choice, type) or (isinstance(choice, partial) and "lr" not in choice.keywords):
        optimizer = choice(groups, lr=learning_rate)
    elif callable(choice):
        optimizer = choice(groups)
    else:
        kind = find_class(choice, Optimizer, OPTIMIZERS | classes_in(torch.optim, Optimizer), "optimiser")
        defaults: dict[str, Any] = {"lr": learning_rate}
        if is_our_optimizer(choice):
            defaults |= {"weight_decay": weight_decay, "fused": True, **adam_options}
        matrices = _take_matrices(groups, encoder) if name_of(choice) == "muon" else []
        groups = [*matrices, *groups]
        optimizer = construct(kind, {"class_path": name_of(choice), "init_args": defaults | options_of(choice)}, groups)
        if isinstance(optimizer, MuonAndAdamW):
            optimizer.muon_groups = len(matrices)
    for group in optimizer.param_groups:
        if "rate_scale" in group:  # a torch scheduler starts from the groups' rates
            group["lr"] = group["lr"] * group["rate_scale"]
    return optimizer


def require_one_step_an_update(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS):
        raise UserError("LBFGS computes the loss again within its step, and an update's packs are gone by then.")


def require_optimized(module: Any, released: list[Tensor]) -> None:
    known = {each for group in module.trainer.optimizers[0].param_groups for each in group["params"]}
    encoder = module.network.encoder
    if getattr(encoder.config, "frontend_grad_scale", 1) == 0:
        known -= set(encoder.frontend.parameters())
    strays = set(released) - known
    if names := [name for name, each in module.named_parameters() if each in strays]:
        raise UserError(
            f"{names[0]} was released, but it was frozen from the start, and would not learn. Let it start "
            "unfrozen, as with model.frontend_grad_scale=1, and freeze it in `on_train_start`."
        )


def divide_or_skip(optimizer: Any, gradients: list[Tensor], divisor: Tensor, skipped: Tensor) -> None:
    """A fused optimiser does both within its step. With any other, the host has to wait and see whether to skip."""
    # Fused SGD would leave its momentum unset if it skipped its first step.
    if optimizer.defaults.get("fused") and (isinstance(optimizer, torch.optim.Adam) or optimizer.state):
        optimizer.grad_scale, optimizer.found_inf = divisor.float(), skipped.float()
    elif skipped:
        optimizer.zero_grad(set_to_none=True)  # an optimiser passes over a parameter with no gradient
    elif gradients:
        divide_all(gradients, divisor.to(gradients[0].dtype))


def _take_matrices(groups: list[dict[str, Any]], encoder: Iterable[nn.Parameter]) -> list[dict[str, Any]]:
    """Moves the encoder's matrices out of each group, into a new one with the same options."""
    chosen, taken = {each for each in encoder if each.requires_grad and each.squeeze().ndim > 1}, []
    for group in groups:
        if matrices := [each for each in group["params"] if each in chosen]:
            taken.append(group | {"params": matrices})
            group["params"] = [each for each in group["params"] if each not in chosen]
    return taken

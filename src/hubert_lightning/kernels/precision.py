"""Which floating-point type to compute in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal, TypeVar

import torch

from hubert_lightning.kernels import torch_internals

Precision = Literal["auto", "bf16", "fp32"]
Network = TypeVar("Network", bound=torch.nn.Module)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch_internals.cpu_has_bf16()


def uses_bf16(device: torch.device, precision: Precision) -> bool:
    return has_fast_bf16(device) if precision == "auto" else precision == "bf16"


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=uses_bf16(device, precision))


def no_autocast(device: torch.device) -> AbstractContextManager[object]:
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def for_inference(network: Network, device: torch.device, precision: Precision) -> Network:
    """Move a network, and round its linear layers once where `autocast` would round them for every pack."""
    for module in network.modules():
        if isinstance(module, torch.nn.Linear) and uses_bf16(device, precision):
            module.to(torch.bfloat16)
    return network.to(device).eval()


def compute_dtype(parameter: torch.Tensor) -> torch.dtype:
    """The type that a matrix product with this parameter runs in."""
    device = parameter.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return parameter.dtype


def at_least_fp32(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))

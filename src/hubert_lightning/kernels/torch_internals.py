"""Every private name of torch's that the kernels and the optimisers use. Look here first when torch changes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Function = TypeVar("Function", bound=Callable[..., Any])

# One launch for a whole list of tensors.
zero_all, multiplied_all = torch._foreach_zero_, torch._foreach_mul
divide_all, lerp_all = torch._foreach_div_, torch._foreach_lerp_

flash_attention = torch.ops.aten._flash_attention_forward  # the public wrapper offers no dropout
softmax_gradient = torch.ops.aten._softmax_backward_data
unsafe_view = torch.ops.aten._unsafe_view  # a view that autograd and the compiler take for a tensor of its own


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def onednn_has_bf16() -> bool:
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


def end_allocating_to(pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which would import the compiler. That takes as long as importing torch."""
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return (disabled if torch.compiler.is_compiling() else function)(*arguments, **options)

    return cast(Function, call)


def constant_when_compiled(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, likewise."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def compile_without_splitting_for_ddp() -> None:
    torch._dynamo.config.optimize_ddp = False


def mark_static(x: Tensor, dimension: int) -> None:
    torch._dynamo.mark_static(x, dimension)


def recompile_limit(limit: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit)

"""The kernels for a GPU. On first use each is compared with the reference, and gives way if it fails or differs."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.kernels import checks, products, reference, torch_internals, utterance_convolution
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import compute_dtype, no_autocast

TRITON_HEAD_SIZES = (16, 32, 64)
WORTH_COMPILING = 1 << 26  # values. Inference on less than this is over before the compiler would be.

linear, prelu, dropout = reference.linear, reference.prelu, reference.dropout
argmin, with_spare_rows = reference.argmin, reference.with_spare_rows


def residual_norm(x: Tensor, norm: nn.Module) -> Tensor:
    """Autocast would leave the stream in float32, and every layer would move twice the bytes."""
    return norm(x).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, queries: Frames, keys: Frames, dropout: float) -> Tensor:
    kernel = attention_kernel(q.device, q.dtype, int(q.shape[2]))
    if kernel == "triton":
        from hubert_lightning.kernels import triton_attention

        return triton_attention.attend(q, k, v, queries, keys, dropout)
    return (_flash_attend if kernel == "flash" else reference.attend)(q, k, v, queries, keys, dropout)


@torch_internals.constant_when_compiled
def attention_kernel(device: torch.device, dtype: torch.dtype, size: int) -> str:
    """The first of triton, flash and reference that covers heads of this size and passes its check."""
    if dtype != torch.bfloat16:
        return "reference"
    like = partial(torch.empty, 0, dtype=dtype, device=device)
    heads = f"attention (heads of {size})"
    if size in TRITON_HEAD_SIZES and checks.passes(f"Triton {heads}", device, lambda: _check_triton(like(), size)):
        return "triton"
    if size % 8 == 0 and checks.passes(f"flash {heads}", device, lambda: _check_attention(_flash_attend, like(), size)):
        return "flash"
    return "reference"


def attend_causally(q: Tensor, k: Tensor, v: Tensor, rows: Frames, dropout: float) -> Tensor:
    if q.dtype == torch.bfloat16 and attends_causally_by_flash(q.device, int(q.shape[2])):
        return _flash_attend(q, k, v, rows, rows, dropout, causal=True)
    return reference.attend_causally(q, k, v, rows, dropout)


def attends_causally_by_flash(device: torch.device, size: int) -> bool:
    def check() -> None:
        like, rows = torch.empty(0, dtype=torch.bfloat16, device=device), Frames.of_lengths([133, 1, 9]).to(device)
        fast = partial(_flash_attend, queries=rows, keys=rows, dropout=0.0, causal=True)
        plain = partial(reference.attend_causally, rows=rows, dropout=0.0)
        checks.compare(fast, plain, *(checks.noise((143, 2, size), like, seed) for seed in range(3)))

    return size % 8 == 0 and checks.passes(f"causal flash attention (heads of {size})", device, check)


def _flash_attend(
    q: Tensor, k: Tensor, v: Tensor, queries: Frames, keys: Frames, dropout: float, causal: bool = False
) -> Tensor:
    return torch_internals.flash_attention(
        q, k, v, queries.bounds, keys.bounds, queries.longest, keys.longest, dropout, causal, False
    )[0]


def _check_triton(like: Tensor, size: int) -> None:
    from hubert_lightning.kernels import triton_attention

    _check_attention(triton_attention.attend, like, size)
    seed = torch.tensor([1, 2, 3], dtype=torch.int32, device=like.device)
    fast, plain = (partial(each, seed=seed) for each in (triton_attention.attend, triton_attention.attend_plainly))
    _check_attention(fast, like, size, plain, dropout=0.25)


def _check_attention(
    fast: Callable[..., Tensor],
    like: Tensor,
    size: int,
    plain: Callable[..., Tensor] = reference.attend,
    dropout: float = 0.0,
) -> None:
    """On utterances that end inside a tile, one of them with no queries."""
    queries, keys = (Frames.of_lengths(lengths).to(like.device) for lengths in ([133, 0, 1], [150, 7, 3]))
    q, k, v = (checks.noise((rows, 2, size), like, seed) for seed, rows in enumerate([134, 160, 160]))
    arguments = {"queries": queries, "keys": keys, "dropout": dropout}
    checks.compare(partial(fast, **arguments), partial(plain, **arguments), q, k, v)


def convolve_three_taps(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # cuDNN would round float32 to TF32.
    if compute_dtype(weight) == torch.bfloat16 and convolves_with_cudnn(x.device, x.shape[1]):
        return _convolve_with_cudnn(x, weight, bias)
    return products.convolve_three_taps(x, weight, bias)


def convolves_with_cudnn(device: torch.device, width: int) -> bool:
    def check() -> None:
        like = torch.empty(0, dtype=torch.bfloat16, device=device)
        inputs = [checks.noise(shape, like) for shape in [(512, width), (width, width, 3), (width,)]]
        checks.compare(_convolve_with_cudnn, reference.convolve_three_taps, *inputs)

    return checks.passes(f"cuDNN's strided convolution ({width} channels)", device, check)


def _convolve_with_cudnn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The rows are a channels-last picture of height 1, so nothing is copied."""
    kernel = weight[:, :, None].to(compute_dtype(weight), memory_format=torch.channels_last)
    y = functional.conv2d(x[None, None].permute(0, 3, 1, 2), kernel, bias, stride=(1, 2))
    return y.permute(0, 2, 3, 1).flatten(0, 2)


def convolve_utterances(x: Tensor, frames: Frames, weight: Tensor, tap_scale: Tensor, training: bool) -> Tensor:
    taps = weight.shape[2]
    if taps < utterance_convolution.SPECTRAL_TAPS or not convolves_by_spectra(x.device, taps):
        return utterance_convolution.directly(x, frames, weight, tap_scale)
    convolve = utterance_convolution.by_spectra if training else utterance_convolution.by_separate_spectra
    return convolve(x, frames, weight, tap_scale)


def convolves_by_spectra(device: torch.device, taps: int) -> bool:
    def check() -> None:
        like, frames = torch.empty(0, device=device), Frames.of_lengths([taps + 9, 2, 40]).to(device)
        inputs = [checks.noise(shape, like) for shape in [(taps + 51, 16), (16, 8, taps), (taps,)]]

        def on_frames(convolve: Callable[..., Tensor], *rest: bool) -> Callable[..., Tensor]:
            return lambda x, weight, tap_scale: convolve(x, frames, weight, tap_scale, *rest)

        for fast in (utterance_convolution.by_spectra, utterance_convolution.by_separate_spectra):
            checks.compare(on_frames(fast), on_frames(reference.convolve_utterances, False), *inputs)

    return checks.passes(f"the position term by spectra ({taps} taps)", device, check)


def norm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Unfused, autocast makes two float32 copies of the largest tensors of the step."""
    pays = x.requires_grad or x.numel() >= WORTH_COMPILING
    if x.dtype == torch.bfloat16 and pays and fuses_norm_and_gelu(x.device, x.shape[1]):
        return _fused_norm_gelu(x, weight, bias)
    return reference.norm_gelu(x, weight, bias)


def fuses_norm_and_gelu(device: torch.device, width: int) -> bool:
    def check() -> None:
        like = torch.empty(0, device=device)
        x, weight, bias = (checks.noise(shape, like, n) for n, shape in enumerate([(20_011, width), [width], [width]]))
        checks.compare(_fused_norm_gelu, reference.norm_gelu, x.bfloat16(), weight, bias)

    return checks.passes(f"the fused norm and GELU ({width} channels)", device, check)


def _fused_norm_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    x = torch_internals.unsafe_view(x, x.shape)  # or it would compile again for each kind of tensor that x is a view of
    torch_internals.mark_static(x, 1)  # a row is then reduced in registers
    with no_autocast(x.device), torch_internals.recompile_limit(64):  # labelling compiles for each GPU
        return _compiled_norm_gelu()(x, weight, bias)


@cache
def _compiled_norm_gelu() -> Callable[..., Tensor]:
    def in_float32(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return reference.norm_gelu(x.float(), weight.float(), bias.float()).to(x.dtype)

    return torch.compile(in_float32, dynamic=True)

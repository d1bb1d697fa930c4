"""Moving a batch as one buffer: from a loader's worker, and to a GPU without waiting for it."""

from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

ALIGNMENT = 256  # bytes, as a GPU's allocator gives. Compiled kernels count on it.


class Tensors:
    """A dataclass that moves as a whole, with the dataclasses, lists and dictionaries inside it."""

    def to(self, device: torch.device | str) -> Self:
        device = torch.device(device)
        places = {tensor.device for tensor in _tensors(self)}
        if places == {device} and device.type != "cpu":
            return self
        if places == {torch.device("cpu")} and device.type != "cpu":
            return Parcel.of(self, lambda size: staging_buffer(size, device)).open(device)
        return _swap(_swap(self, Waveforms, Waveforms.joined), Tensor, lambda tensor: tensor.to(device))


@dataclass
class Waveforms:
    """Audio that has not been joined yet. A parcel joins it in place, and 16-bit samples travel as they are."""

    parts: list[Tensor]

    def joined(self) -> Tensor:
        return _as_float(torch.cat(self.parts))


def _as_float(audio: Tensor) -> Tensor:
    return audio if audio.is_floating_point() else audio.float().mul_(2**-15)


class _Slot(NamedTuple):
    first_byte: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_audio: bool = False

    def opened(self, data: Tensor) -> Tensor:
        return _as_float(self.within(data)) if self.is_audio else self.within(data)

    def within(self, data: Tensor) -> Tensor:
        # Not a view, or autograd and the compiler would take all of a batch's tensors for parts of one.
        first = (data.storage_offset() + self.first_byte) // self.dtype.itemsize
        return data.new_empty(0, dtype=self.dtype).set_(data.untyped_storage(), first, self.shape)  # type: ignore[call-overload]


@dataclass(frozen=True)
class Parcel:
    """A batch whose tensors lie end to end in one buffer."""

    skeleton: Any
    """The batch, with the place of each tensor where the tensor was."""
    data: Tensor
    """(bytes,) uint8."""

    @classmethod
    @torch.no_grad()
    def of(cls, batch: Any, allocate: Callable[[int], Tensor]) -> Self:
        # Waveforms count one by one here, which leaves a little room unused.
        data = allocate(sum(_aligned(tensor.nbytes) for tensor in _tensors(batch)))
        filled = 0

        def store(value: Tensor | Waveforms) -> _Slot:
            nonlocal filled
            if isinstance(value, Waveforms):
                slot = _Slot(filled, (sum(part.numel() for part in value.parts),), value.parts[0].dtype, True)
                stored = torch.cat(value.parts, out=slot.within(data))
            else:
                slot = _Slot(filled, tuple(value.shape), value.dtype)
                stored = slot.within(data).copy_(value)
            filled += _aligned(stored.nbytes)
            return slot

        return cls(_swap(batch, (Tensor, Waveforms), store), data)

    def open(self, device: torch.device) -> Any:
        """The batch on a device. The copy does not wait if the data lie in a `staging_buffer`."""
        data = self.data.to(device, non_blocking=True)
        return _swap(self.skeleton, _Slot, lambda slot: slot.opened(data))


def staging_buffer(size: int, device: torch.device) -> Tensor:
    """(size,) bytes on the host, from which a GPU can copy while the host goes on."""
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8)
    with torch.cuda.device(device):  # or another thread would open a context on the first GPU
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A host tensor on a device, without waiting for it."""
    if device.type == "cpu":
        return tensor
    return Parcel.of(tensor, lambda size: staging_buffer(size, device)).open(device)


def fetch(tensor: Tensor) -> Callable[[], Tensor]:
    """Start a copy to the host. The function returned waits for that copy alone, not for work queued after it."""
    if not tensor.is_cuda:
        return tensor.cpu
    with torch.cuda.device(tensor.device):
        copy, arrival = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        arrival.record()

    def wait() -> Tensor:
        arrival.synchronize()
        return copy

    return wait


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        parts = list(value.values())
    elif is_dataclass(value):
        parts = [getattr(value, field.name) for field in fields(value)]
    else:
        parts = value if _holds_tensors(value) else []
    return [tensor for part in parts for tensor in _tensors(part)]


def _swap(value: Any, kind: type | tuple[type, ...], function: Callable[[Any], Any]) -> Any:
    """A copy of a batch with `function` applied to everything of the given kind."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, dict):
        return {key: _swap(part, kind, function) for key, part in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _swap(getattr(value, f.name), kind, function) for f in fields(value)})
    return [_swap(part, kind, function) for part in value] if _holds_tensors(value) else value


def _holds_tensors(value: Any) -> bool:
    """Lists of ids and lengths are passed over whole."""
    return isinstance(value, list) and bool(value) and (isinstance(value[0], Tensor) or is_dataclass(value[0]))

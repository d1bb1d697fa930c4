"""The GPU's code path on a CPU: its kernels, graphs that repeat recorded operators, and a memory of limited size.

It shows that the logic is right. What only a card can show is in the tests marked `gpu`.
"""

import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from hubert_lightning.kernels import checks, compiling, cuda, graphs, memory, switch, triton_attention

aten = torch.ops.aten
READS_BACK = (aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.masked_select, aten.equal, aten._unique2)
LAUNCH_NOTHING = (
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten.set_, aten._unsafe_view, aten.lift_fresh, aten.promote_types),
)


def tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def storage_of(tensor):
    return tensor.untyped_storage()._cdata


@torch.library.custom_op("stand_in::replay", mutates_args=())
def _launch_graph(marker: torch.Tensor) -> None:
    """Stands for the one launch that replays a graph."""


class Recorder:
    """As a CUDA graph does, it repeats each operator on the same memory with the same arguments from the host."""

    def record(self, work):
        steps = []

        class Recording(TorchDispatchMode):
            def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
                if function.overloadpacket in READS_BACK:
                    raise RuntimeError("operation not permitted when stream is capturing")
                result = function(*args, **kwargs or {})
                if not function.is_view and function.overloadpacket not in LAUNCH_NOTHING:
                    steps.append((function, args, kwargs or {}, tensors_in(result)))
                return result

        with Recording():
            result = work()
        for function, _, _, outputs in steps:  # recording computes nothing
            for output in outputs if not function._schema.is_mutable else ():
                output.data.fill_(torch.nan if output.is_floating_point() else 0)

        def replay():
            _launch_graph(torch.empty(0))
            with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                for function, args, kwargs, outputs in steps:
                    for output, fresh in zip(outputs, tensors_in(function(*args, **kwargs)), strict=True):
                        if fresh is not output:
                            output.data.copy_(fresh)

        return replay, result


def launch_densely(kernel, _tiles, _row_tiles, tensors, dropout):
    """Triton's interpreter would take minutes. `test_triton_attention.py` shows that the kernels compute this."""
    ThreadPoolExecutor(1).submit(_attend_densely, kernel, tensors, dropout).result()  # a thread may use autograd


def _attend_densely(kernel, tensors, dropout):
    with torch.inference_mode(tensors[0].is_inference()):
        _write_attention(kernel, tensors, dropout)


def _write_attention(kernel, tensors, dropout):
    qkv = [x.detach().float().requires_grad_() for x in tensors[:3]]
    *_, query_bounds, key_bounds, seed = tensors
    queries, keys = (
        SimpleNamespace(owner=torch.bucketize(torch.arange(len(x)), bounds, right=True))
        for x, bounds in ((qkv[0], query_bounds), (qkv[1], key_bounds))
    )
    out = triton_attention.attend_plainly(*qkv, queries, keys, dropout, seed)
    if kernel is triton_attention._forward:
        tensors[3].data.copy_(out)[query_bounds[-1] :] = torch.nan
    elif kernel is triton_attention._query_grad:
        tensors[7].data.copy_(*torch.autograd.grad(out, qkv[0], tensors[5].float()))
    else:
        for target, gradient in zip(tensors[6:8], torch.autograd.grad(out, qkv[1:], tensors[4].float()), strict=True):
            target.data.copy_(gradient)


class Memory(TorchDispatchMode):
    """Counts the bytes of the tensors that are made and still alive, and refuses to pass a limit."""

    def __init__(self, limit):
        super().__init__()
        self.limit, self.sizes, self.held, self.peak, self.refusals = limit, {}, 0, 0, 0

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        known = {storage_of(each) for each in tensors_in(args, kwargs)}
        for tensor in tensors_in(result):
            storage = tensor.untyped_storage()
            if storage._cdata not in known and storage._cdata not in self.sizes:
                if self.held + storage.nbytes() > self.limit:
                    self.refusals += 1
                    raise torch.OutOfMemoryError("the stand-in GPU is full")
                self.sizes[storage._cdata] = storage.nbytes()
                self.held += storage.nbytes()
                self.peak = max(self.peak, self.held)
                weakref.finalize(storage, self._free, storage._cdata)
        return result

    def _free(self, key):
        self.held -= self.sizes.pop(key)

    def free_bytes(self, _device):
        gc.collect()
        return self.limit - self.held

    def peak_bytes(self, work, _device):
        before = self.peak = self.held
        work()
        return self.peak - before


class Watch(TorchDispatchMode):
    """Counts operators, those that would launch a kernel, and reads of whatever derives from the given tensors."""

    def __init__(self, on_device=()):
        super().__init__()
        self.operators, self.launches, self.waits = Counter(), Counter(), []
        self._on_device = {}
        self.add(on_device)
        watch = self

        class Reads(TorchFunctionMode):
            def __torch_function__(self, function, _types, args=(), kwargs=None):
                if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu) and watch.holds(args[0]):
                    watch.waits.append(function.__name__)
                    with _disable_current_modes():
                        return function(args[0].clone())
                return function(*args, **kwargs or {})

        self._reads = Reads()

    def add(self, tensors):
        for tensor in tensors:
            self._on_device[storage_of(tensor)] = weakref.ref(tensor.untyped_storage())

    def holds(self, tensor):
        storage = self._on_device.get(storage_of(tensor))
        return storage is not None and storage() is not None

    def __enter__(self):
        self._reads.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._reads.__exit__(*error)

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result, packet = function(*args, **kwargs or {}), function.overloadpacket
        given = tensors_in(args, kwargs)
        if any(map(self.holds, given)):
            self.add(tensors_in(result))
            by_mask = packet in (aten.index, aten.index_put_) and any(
                x.dtype == torch.bool for x in tensors_in(args[1])
            )
            if packet in READS_BACK or by_mask or packet is aten._ctc_loss:  # that one copies its lengths, and waits
                self.waits.append(packet.__name__)
        self.operators[packet.__name__] += 1
        if not function.is_view and packet not in LAUNCH_NOTHING and function.namespace != "profiler":
            self.launches[packet.__name__] += 1
        return result


@contextmanager
def stand_in_gpu(memory_bytes=None, compiles=False):
    """Without `compiles`, a compiled function is the function itself. Yields the memory, if it has a limit."""
    layer_norm, card = functional.layer_norm, Memory(memory_bytes) if memory_bytes else None

    def layer_norm_in_float32(x, *args, **kwargs):  # as autocast has it on a GPU
        return layer_norm(x.float() if torch.is_autocast_enabled("cpu") else x, *args, **kwargs)

    with ExitStack() as stack:
        for patch in (
            mock.patch.object(switch, "is_gpu", lambda device: True),
            mock.patch.object(graphs, "Recorder", Recorder),
            mock.patch.object(triton_attention, "_launch", launch_densely),
            mock.patch.object(cuda, "attends_causally_by_flash", lambda *_: False),  # which a CPU lacks
            mock.patch.object(functional, "layer_norm", layer_norm_in_float32),
            mock.patch.dict(checks.faults, clear=True),
            mock.patch.multiple(
                memory,
                total_bytes=lambda _: memory_bytes or 0,
                free_bytes=card.free_bytes if card else lambda _: 1 << 40,
                peak_bytes=card.peak_bytes if card else lambda *_: 0,
            ),
        ):
            stack.enter_context(patch)
        if not compiles:
            stack.enter_context(mock.patch.object(torch, "compile", lambda function, **_: function))
        for cached in (compiling.compiled, cuda._compiled_norm_gelu):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        yield stack.enter_context(card) if card else None

"""Replaying each layer's forward and backward pass as a CUDA graph, at one fixed number of rows.

A graph for each layer, rather than one for all, lets DDP reduce a layer's gradients while the one below is at work.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.kernels import checks, compiling, torch_internals
from hubert_lightning.kernels.frames import Frames, Room

ROW_STEP = 16  # so that every layer's share of the `kept` buffer is aligned, as compiled kernels assume

Result = TypeVar("Result")


class Recorder:
    """Graphs that share their memory, and so must be replayed in the order in which they were recorded."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()

    def record(self, work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
        """A function that repeats the work, and the tensors into which it then writes."""
        try:
            return _capture(work, self.pool)
        except Exception:
            # A failure leaves torch 2.11's allocator and generator recording, until a capture ends well.
            with suppress(RuntimeError):
                torch_internals.end_allocating_to(self.pool)
            _capture(lambda: torch.zeros(1, device="cuda"), torch.cuda.graph_pool_handle())
            raise


def _capture(work: Callable[[], Result], pool: Any) -> tuple[Callable[[], None], Result]:
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture would leave its own stream current
        torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),  # NCCL's watchdog goes on calling CUDA
    ):
        result = work()
    return graph.replay, result


class _FrameBuffers(Frames):
    """Tensors that are filled anew for each pass."""

    def __init__(self, index: Tensor, owner: Tensor, bounds: Tensor, longest: int) -> None:
        self.index, self.owner, self.bounds, self.longest = index, owner, bounds, longest

    @property
    def lengths(self) -> list[int]:  # type: ignore[override]
        raise RuntimeError("a layer reads the utterances' lengths on the host, which a graph cannot follow")


@dataclass
class _Graphs:
    """One layer's two graphs, with the buffers that they read and write."""

    x: Tensor
    y: Tensor
    forward: Callable[[], None]
    y_grad: Tensor
    gradients: tuple[Tensor, ...]
    """Of x, and then of each parameter."""
    backward: Callable[[], None]
    parameters: list[Tensor]
    replays: int = 0


class ReplayedLayers:
    def __init__(self, layers: Sequence[nn.Module], room: Room, like: Tensor) -> None:
        self.layers, self.longest = list(layers), room.longest
        self.rows = room.frames + -room.frames % ROW_STEP
        # Spare rows form utterances of their own. Outside any, attention would leave them unwritten, perhaps NaN.
        utterances = room.utterances + -(-self.rows // room.longest)
        self._spare_ends = torch.arange(1, utterances + 1, dtype=torch.int32, device=like.device) * room.longest
        index = torch.arange(self.rows, device=like.device)
        bounds = functional.pad(self._spare_ends, (1, 0)).clamp_max(self.rows)
        self.frames = _FrameBuffers(index, index // room.longest, bounds, room.longest)
        self.kept = like.new_ones(len(layers), self.rows, 1, dtype=torch.bool)
        self._modules = [module for layer in layers for module in layer.modules()]
        self._modes = [module.training for module in self._modules]
        self._graphs: list[_Graphs] = []

    def holds(self, frames: Frames) -> bool:
        """Whether a pass fits, and the layers are still as they were recorded: in the same mode, and with no hooks."""
        spare_utterances = len(self._spare_ends) - len(frames.lengths)
        if frames.longest > self.longest or not 0 <= self.rows - len(frames.index) <= spare_utterances * self.longest:
            return False
        hooked = any(map(torch_internals.has_hooks, self._modules))
        return not hooked and [module.training for module in self._modules] == self._modes

    def outputs(self, x: Tensor, frames: Frames, kept: Tensor) -> Iterator[Tensor]:
        """Each layer's output, with the spare rows. `kept` is (layers, frames, 1)."""
        x = self._load(x, frames, kept)
        for graphs in self._graphs:
            x = _Replay.apply(graphs, x, *graphs.parameters)
            yield x

    def record(self, x: Tensor, frames: Frames, kept: Tensor) -> None:
        """Compile and record the layers. Raises if, on the given pass, they then differ from the plain ones."""
        # Autocast's cached copy of a weight would be recorded as a constant. The compiler notices this setting, so it
        # must hold for the runs before the recording too.
        device = x.device.type
        with torch.autocast(device, torch.bfloat16, torch.is_autocast_enabled(device), cache_enabled=False):
            self._record_and_check(x.detach(), frames, kept)

    def _record_and_check(self, x: Tensor, frames: Frames, kept: Tensor) -> None:
        # Twins share the weights' storage but not their gradient hooks, which DDP has tied to another stream.
        twins = [_twin(layer) for layer in self.layers]
        blank_owner, blank_bounds = self.frames.owner.clone(), self.frames.bounds.clone()
        run = compiling.compiled(compiling.run_kept_rows, False)

        def unrecorded(y: Tensor) -> Tensor:
            for twin, kept_rows in zip(twins, self.kept, strict=True):
                y = run(twin, y, self.frames, kept_rows)
            return y[: len(x)]

        # These runs also compile and tune, which cannot happen while recording.
        padded = self._load(x, frames, torch.ones_like(kept))
        compiling.check_compiled(compiling.run_kept_rows, False, twins[0], padded, self.frames, self.kept[0])
        self._load(x, frames, kept)
        weights: list[Tensor] = [parameter for twin in twins for parameter in twin.parameters()]
        expected = compiling.outcome(unrecorded, padded, weights, seed=0)

        # Recorded on other utterances, so that the check shows the graphs following their buffers.
        self.frames.owner.copy_(blank_owner)
        self.frames.bounds.copy_(blank_bounds)
        with compiling.seeded(1, x.device), torch.compiler.set_stance("fail_on_recompile"):
            self._graphs = self._record(twins, run, torch.zeros_like(padded))

        def replayed(y: Tensor) -> Tensor:
            self._load(x, frames, kept)
            for graphs, twin in zip(self._graphs, twins, strict=True):
                y = _Replay.apply(graphs, y, *twin.parameters())
            return y[: len(x)]

        checks.require_close(compiling.outcome(replayed, padded, weights, seed=0), expected)

    def _record(self, twins: list[nn.Module], run: Callable[..., Tensor], x: Tensor) -> list[_Graphs]:
        recorder, passes = Recorder(), []
        for twin, kept in zip(twins, self.kept, strict=True):
            x = x.detach().requires_grad_()
            forward, y = recorder.record(partial(run, twin, x, self.frames, kept))
            passes.append((x, y, forward))
            x = y
        recorded, y_grad = [], torch.zeros_like(x)
        for layer, twin, (x, y, forward) in reversed(list(zip(self.layers, twins, passes, strict=True))):
            backward, gradients = recorder.record(partial(torch.autograd.grad, y, [x, *twin.parameters()], y_grad))
            parameters: list[Tensor] = list(layer.parameters())
            recorded.append(_Graphs(x.detach(), y.detach(), forward, y_grad, gradients, backward, parameters))
            y_grad = gradients[0]
        return recorded[::-1]

    def _load(self, x: Tensor, frames: Frames, kept: Tensor) -> Tensor:
        """Put a pass's utterances and layer drop into the buffers. Returns `x` with the spare rows."""
        spare_ends = (self._spare_ends[: len(self._spare_ends) - len(frames.lengths)] + len(x)).clamp_max(self.rows)
        torch.cat([frames.bounds, spare_ends], out=self.frames.bounds)
        self.frames.owner.copy_(functional.pad(frames.owner, (0, self.rows - len(x)), value=len(frames.lengths)))
        self.kept[:, : len(x)] = kept[: len(self.kept)]
        return functional.pad(x, (0, 0, 0, self.rows - len(x)))


def _twin(layer: nn.Module) -> nn.Module:
    """All of its parameters learn, so that the graphs still serve when a frozen one is released."""
    shared: dict[int, Any] = {id(parameter): nn.Parameter(parameter.detach()) for parameter in layer.parameters()}
    return copy.deepcopy(layer, shared | {id(buffer): buffer for buffer in layer.buffers()})


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, x: Tensor, *parameters: Tensor) -> Tensor:
        if x.data_ptr() != graphs.x.data_ptr():  # later layers read the buffer that the one before wrote
            graphs.x.copy_(x)
        graphs.forward()
        graphs.replays += 1
        ctx.graphs, ctx.replay = graphs, graphs.replays
        return graphs.y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        graphs = ctx.graphs
        if ctx.replay != graphs.replays:
            raise RuntimeError("Replayed layers take one backward pass for each forward pass. Set model.compile=false.")
        graphs.replays += 1
        if grad.data_ptr() != graphs.y_grad.data_ptr():
            graphs.y_grad.copy_(grad)
        graphs.backward()
        x_grad, *gradients = graphs.gradients
        # Autograd never keeps a tensor that we hold too, so `.grad` cannot alias a buffer. It would copy them one by
        # one, though, where this takes one launch.
        if graphs.parameters[0].grad is None:
            gradients = torch_internals.multiplied_all(gradients, 1)
        return None, x_grad, *gradients

"""Running an encoder's layers: plainly, compiled, recomputed, or replayed as CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from hubert_lightning import kernels
from hubert_lightning.kernels import checks, compiling, switch
from hubert_lightning.kernels.frames import Frames, Room
from hubert_lightning.kernels.gradients import with_zero_gradients
from hubert_lightning.kernels.graphs import ReplayedLayers
from hubert_lightning.system.transfer import send


class LayerRunner:
    """Every way gives the same result, to rounding and up to dropout's draws. Evaluation is always plain."""

    def __init__(self, recompute: bool = False, compile: bool = False, room: Room | None = None) -> None:
        """
        Args:
            recompute: Compute each layer's activations again in the backward pass, rather than keep them.
            compile: Compile the layers.
            room: Also replay them as graphs, for the bf16 passes on a GPU that fit this.
        """
        self.recompute, self.compile = recompute, compile and not switch.is_plain()
        self.room = room if self.compile and not recompute else None
        self.replayed: ReplayedLayers | None = None
        self._compiles: dict[tuple[Any, ...], bool] = {}  # whether a way of running a layer passed its check

    def __reduce__(self) -> tuple[type, tuple[bool, bool]]:
        """A copy of an encoder has other weights than the graphs read."""
        return LayerRunner, (self.recompute, self.compile)

    def outputs(
        self, layers: Sequence[nn.Module], x: Tensor, frames: Frames, wanted: Frames | None, kept: Tensor | None
    ) -> Iterator[Tensor]:
        """Each layer's output in turn: at all frames, and for the last layer at the `wanted` ones.

        `kept` is (layers, utterances) on the host, False where layer drop skips. It is None in evaluation.
        """
        layers, num_frames, done = list(layers), len(x), 0
        has_spare_rows = all(layer.takes_spare_rows for layer in layers)
        if not has_spare_rows:  # a graph has a fixed number of rows
            self.room = None
        recompute, compile = self.recompute, self.compile and kept is not None and torch.is_grad_enabled()
        kept_rows = None  # (layers, frames, 1) on the device, where layer drop goes by row
        if kept is not None and (self.room or self.replayed or not kept.all()):
            kept_rows = send(kept, x.device).index_select(1, frames.owner)[..., None]

        whole_layers = layers[:-1] if wanted else layers  # a graph cannot follow the number of wanted frames
        # With no gradient it may be a target, which the next replay would overwrite.
        if kept_rows is not None and self.room and torch.is_grad_enabled():
            self._record(self.room, whole_layers, x, frames, kept_rows)
        if kept_rows is not None and self.replayed and torch.is_grad_enabled():
            if len(whole_layers) >= len(self.replayed.layers) and self.replayed.holds(frames):
                for padded in self.replayed.outputs(x, frames, kept_rows):
                    x, done = padded[:num_frames], done + 1
                    yield x
            else:
                recompute, compile = True, False  # the graphs keep their memory, so little is left for this pass

        if has_spare_rows:
            x = kernels.with_spare_rows(x)
        for number, layer in enumerate(layers[done:], done):
            subset = wanted if number == len(layers) - 1 else None
            # After replayed layers it goes by row whatever was drawn, so that every pass launches the same work.
            all_keep = kept is None or (not done and bool(kept[number].all()))
            if kept is None or done or kept[number].any():
                run = self._compiled(compiling.run_layer, layer, x, frames, subset) if compile else compiling.run_layer
                if recompute and torch.is_grad_enabled():
                    run = partial(checkpoint, run, use_reentrant=False)
                y = run(layer, x, frames, subset)
                x = y if kept_rows is None or all_keep else _where_kept(kept_rows[number], y, x, subset)
            else:
                x = with_zero_gradients(kernels.rows_at(x, subset) if subset else x, layer.parameters())
            yield x[: len((subset or frames).index)]

    def feed_forward_outputs(self, layers: Sequence[nn.Module], x: Tensor, frames: Frames) -> list[Tensor]:
        """What each layer's feed-forward block gives. A graph has one output, so these layers are never replayed."""
        num_frames, branches, run = len(x), [], compiling.run_with_feed_forward
        if all(layer.takes_spare_rows for layer in layers):
            x = kernels.with_spare_rows(x)
        if layers[0].training and torch.is_grad_enabled():
            run = self._compiled(run, layers[0], x, frames) if self.compile else run
            run = partial(checkpoint, run, use_reentrant=False) if self.recompute else run
        for layer in layers:
            x, branch = run(layer, x, frames)
            branches.append(branch[:num_frames])
        return branches

    def _record(self, room: Room, layers: list[nn.Module], x: Tensor, frames: Frames, kept: Tensor) -> None:
        """On the first pass that fits."""
        if not (layers and switch.is_gpu(x.device) and x.dtype == torch.bfloat16):
            self.room = None
        elif (replayed := ReplayedLayers(layers, room, x)).holds(frames):
            if checks.attempt("CUDA graphs", x.device, partial(replayed.record, x, frames, kept)):
                self.replayed = replayed
            self.room = None

    def _compiled(self, run: Callable[..., Any], layer: nn.Module, x: Tensor, *rest: Frames | None) -> Any:
        way = (run, rest[-1] is None)  # with `wanted` frames it is compiled again
        if way not in self._compiles:
            check = partial(compiling.check_compiled, run, True, layer, x, *rest)
            self._compiles[way] = checks.attempt("compiled layers", x.device, check)
        return compiling.compiled(run, True) if self._compiles[way] else run


def _where_kept(kept: Tensor, output: Tensor, x: Tensor, wanted: Frames | None) -> Tensor:
    """A layer's output for the packs that keep it, and its input for those that drop it."""
    if len(kept) < len(x):
        kept = kernels.with_spare_rows(kept)
    if wanted:
        kept, x = kernels.rows_at(kept, wanted), kernels.rows_at(x, wanted)
    return torch.where(kept, output, x)

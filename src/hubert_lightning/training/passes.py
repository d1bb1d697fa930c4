"""Choosing how many packs a device takes in one pass.

On a GPU this is measured before the first update, since ranks could not recover from one that ran out of memory.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from hubert_lightning.errors import UserError
from hubert_lightning.kernels import memory, switch
from hubert_lightning.system.workers import own_cores
from hubert_lightning.training.launch import cores_of_rank
from hubert_lightning.training.optimizers import require_one_step_an_update
from hubert_lightning.training.schedules import count_schedulers_in_updates

log = logging.getLogger(__name__)

SPARE_SHARE = 0.1  # of the card: for fragmentation, NCCL's and cuDNN's buffers, and the batches on their way
GRAPH_SHARE = 0.9  # of what plain layers could take. Graphs keep their memory while the front end needs its own.
OPTIMISER_COPIES = 2  # of the weights, as Adam keeps


def plan_passes(trainer: Any, task: Any, data: Any) -> None:
    """Sets the data's `pass_sizes`, and how the task runs its layers. Every rank must call it."""
    data.spare_cores = cores_of_rank(own_cores(), trainer.world_size) - 1
    if trainer.state.fn == "predict":
        return
    fitting, device = trainer.state.fn == "fit", trainer.strategy.root_device
    split, limit = (
        ("test", trainer.limit_test_batches) if trainer.state.fn == "test" else ("valid", trainer.limit_val_batches)
    )
    # A limit counts batches, and what it scores must not depend on the memory.
    evaluates_all = isinstance(limit, float) and limit == 1
    if not evaluates_all:
        data.pass_sizes[split] = 1
    if not switch.is_gpu(device):
        if fitting:
            task.prepare_layers(None)
        return

    trials = _Trials(trainer, task, data)
    with _leaving_no_trace(task):
        if fitting:
            share = data.packs_per_rank(trainer.world_size)
            data.pass_sizes["train"] = size = trials.for_training(share)
            log.info("Each GPU takes its %d packs of an update %d at a time (data.packs_at_once)", share, size)
        if evaluates_all and data.corpora[split] and not data.packs_at_once:
            data.pass_sizes[split] = trials.for_evaluation(split, data.evaluation_share(split, trainer.world_size))


def count_in_passes(trainer: Any, task: Any, data: Any, validation_steps: int) -> None:
    """Lightning counts batches, of which a rank takes one for each pass of an update."""
    passes = math.ceil(data.packs_per_rank(trainer.world_size) / data.pass_sizes["train"])
    trainer.accumulate_grad_batches = passes
    trainer.val_check_interval = min(task.epoch_steps or validation_steps, trainer.max_steps) * passes
    if trainer.fast_dev_run:
        trainer.limit_train_batches = trainer.max_steps * passes
    if len(trainer.optimizers) != 1:
        raise UserError("configure_optimizers must return one optimiser. Give it a group for each part.")
    require_one_step_an_update(trainer.optimizers[0])
    count_schedulers_in_updates(trainer)


def pass_size(share: int, most: int) -> int:
    """For the fewest passes, or one more if that makes them equal: a graph works on its spare rows too."""
    passes = math.ceil(share / most)
    if share % passes and share % (passes + 1) == 0:
        passes += 1
    return math.ceil(share / passes)


class _Trials:
    """Passes over made-up batches, while memory is held back for what real training will need besides."""

    def __init__(self, trainer: Any, task: Any, data: Any) -> None:
        self.trainer, self.task, self.data, self.device = trainer, task, data, trainer.strategy.root_device
        self.held_back = int(SPARE_SHARE * memory.total_bytes(self.device))
        self.learning = [parameter for parameter in task.parameters() if parameter.requires_grad]
        if trainer.state.fn == "fit":
            copies = 1 if trainer.optimizers[0].state else 1 + OPTIMISER_COPIES  # one for the accumulated gradient
            self.held_back += copies * sum(parameter.nbytes for parameter in self.learning)

    def for_training(self, share: int) -> int:
        chosen = self.data.packs_at_once
        if chosen:
            size = math.ceil(share / math.ceil(share / chosen))
        else:
            self.task.prepare_layers(None, compile=False)
            size = pass_size(share, self._estimate("train", share, GRAPH_SHARE))
        while True:
            self.task.prepare_layers(self.data.sizes.usual_room(size))
            # The first pass compiles the layers and records the graphs, before there is an optimiser state.
            if self._fits("train", size, held_back=0, first_only=True) and self._fits("train", size, self.held_back):
                return size
            if chosen or size == 1:
                break
            size = pass_size(share, max(1, size * 3 // 4))
        log.warning(
            "%d packs at once leave the GPU little memory, so the layers are not replayed as graphs. If it runs out, "
            "lower data.packs_at_once or data.pack_seconds, or set model.recompute=true.",
            size,
        )
        self.task.prepare_layers(None)
        return size

    def for_evaluation(self, split: str, share: int) -> int:
        size = self._estimate(split, share)
        while size > 1 and not self._fits(split, size, self.held_back):
            size = max(1, size * 3 // 4)
        return size

    def _estimate(self, split: str, share: int, scale: float = 1.0) -> int:
        """From what one pack and two take, on the rank that has the least room."""
        most = min(share, self.data.sizes.most_at_once(split))
        if most == 1:
            return 1
        try:
            room = memory.free_bytes(self.device) - self.held_back
            one, two = (memory.peak_bytes(partial(self._run, split, packs), self.device) for packs in (1, 2))
            fitting = 1 + int(scale * (room - one) / max(1, two - one))
        except torch.OutOfMemoryError:
            fitting = 1
        return self._least(max(1, min(most, fitting)))

    def _fits(self, split: str, packs: int, held_back: int, first_only: bool = False) -> bool:
        """On every rank."""
        memory.free_bytes(self.device)  # gives back what earlier trials left
        try:
            self._run(split, packs, held_back, first_only)
            fits = True
        except torch.OutOfMemoryError:
            fits = False
        memory.free_bytes(self.device)
        return bool(self._least(fits))

    def _run(self, split: str, packs: int, held_back: int = 0, first_only: bool = False) -> None:
        _ballast = torch.empty(held_back, dtype=torch.uint8, device=self.device)
        plugin, training = self.trainer.precision_plugin, split == "train"
        self.task.train(training)
        for batch in self.data.sizes.trial_batches(split, packs):
            with torch.set_grad_enabled(training), plugin.forward_context():
                loss = self.task.trial_loss(plugin.convert_input(batch.to(self.device)))
            if training:  # `backward` would add to the real gradients, and wake DDP
                torch.autograd.grad(loss, self.learning, allow_unused=True)
            if first_only:
                return

    def _least(self, value: int) -> int:
        if self.trainer.world_size == 1:
            return value
        return int(self.trainer.strategy.all_gather(torch.tensor(int(value), device=self.device)).min())


@contextmanager
def _leaving_no_trace(task: torch.nn.Module) -> Iterator[None]:
    """Trials would change batch norm's running statistics, and the modules' modes."""
    buffers = [(buffer, buffer.clone()) for buffer in task.buffers()]
    modes = [(module, module.training) for module in task.modules()]
    try:
        yield
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
        for module, training in modes:
            module.training = training

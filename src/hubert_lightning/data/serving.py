"""The loader that each of a Trainer's loops gets: this rank's passes, and the workers that read them."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from hubert_lightning.corpus.storage import is_url
from hubert_lightning.data.dealing import TrainingPasses, evaluation_passes
from hubert_lightning.data.loaders import PackLoader
from hubert_lightning.kernels import switch
from hubert_lightning.models.windows import GPU_PACK_SECONDS

if TYPE_CHECKING:
    from hubert_lightning.data.packed import PackedData


def training_loader(data: "PackedData", trainer: Any) -> PackLoader:
    passes = TrainingPasses(
        trainer.global_step, data.packs_per_update, trainer.global_rank, trainer.world_size, data.pass_sizes["train"]
    )
    return _loader(data, trainer, data.training_packs(), passes)


def evaluation_loader(data: "PackedData", trainer: Any, split: str) -> PackLoader:
    packs = data.evaluation_packs(split)
    passes = evaluation_passes(len(packs), trainer.global_rank, trainer.world_size, data.pass_sizes[split])
    return _loader(data, trainer, partial(data.evaluation_batch, split, packs), passes)


def prediction_loader(data: "PackedData", trainer: Any) -> PackLoader:
    packs, at_once = data.evaluation_packs("test"), data.packs_at_once or 1
    if trainer.limit_predict_batches != 1 or isinstance(trainer.limit_predict_batches, int):
        at_once = 1  # the limit counts packs
    elif not data.packs_at_once and switch.is_gpu(trainer.strategy.root_device):
        at_once = math.ceil(GPU_PACK_SECONDS / data.pack_seconds)  # these are packed again, to that size
    passes = evaluation_passes(len(packs), trainer.global_rank, trainer.world_size, at_once)
    return _loader(data, trainer, partial(data.whole_utterances, packs), passes, on_device=False)


def _loader(
    data: "PackedData", trainer: Any, read: Callable[..., Any], passes: Iterable[range], on_device: bool = True
) -> PackLoader:
    device, workers = trainer.strategy.root_device, data.workers
    if workers is None and switch.is_gpu(device):
        workers = data.workers_for_gpu
    elif workers is None:  # the step keeps every core busy, so only a wait for the network can overlap
        workers = 2 if any(is_url(shards.location) for shards in data.shard_sets) else 0
    return PackLoader(read, passes, workers, device if on_device else torch.device("cpu"))

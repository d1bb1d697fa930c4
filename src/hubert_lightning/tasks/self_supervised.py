"""The base of every pre-training objective."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

from torch import nn

from hubert_lightning.data.batch import Batch
from hubert_lightning.data.masked import MaskedData, require_masking
from hubert_lightning.data.packed import PackedData
from hubert_lightning.models.config import TRAINING_SETTINGS, EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.rank import effective_rank, gram_matrix
from hubert_lightning.settings.classes import Choice
from hubert_lightning.tasks.encoder_task import EncoderTask
from hubert_lightning.training.schedules import rise_and_fall
from hubert_lightning.training.totals import Sums

SMOKE_STEPS = 100  # a shorter run only tries the machinery, and need not learn
PATIENCE_STEPS = 5000  # a healthy model may predict one unit at first


class SelfSupervised(EncoderTask, ABC):
    """Trains an encoder on cropped and masked audio. A new objective provides `make_network` and `sums`."""

    data_class: ClassVar[type[PackedData]] = MaskedData

    def __init__(
        self,
        encoder: EncoderConfig = EncoderConfig(),
        init_from: str | None = None,
        optimizer: Choice = "adam",
        scheduler: Choice | None = None,
        learning_rate: float = 5e-4,
        warmup_share: float = 0.08,
        weight_decay: float = 0.01,
        clip_norm: float | None = 10.0,
        compile: bool | None = None,
        recompute: bool = False,
    ) -> None:
        """The defaults are HuBERT base's.

        Args:
            encoder: The encoder's shape.
            init_from: A model whose encoder to start from. Of `encoder`, only the dropout rates, the warp and the
                gradient scale may then differ from that model's. Heads and optimiser start afresh.
            optimizer: adam (AdamW), muon (Muon for the encoder's matrices and AdamW for the rest), or any torch
                optimiser, by its name or class path.
            scheduler: A torch scheduler, stepped after each update, in place of the task's own schedule.
            learning_rate: The peak rate.
            warmup_share: The share of the updates over which the rate rises.
            weight_decay: The decay of adam and muon.
            clip_norm: The largest gradient norm.
            compile: Whether to compile the layers, and on a GPU replay them as graphs. By default, only on a GPU.
            recompute: Keep only each layer's input for the backward pass, which saves memory and takes longer.
        """
        super().__init__(
            encoder, init_from, optimizer, scheduler, learning_rate, weight_decay, clip_norm, compile, recompute
        )
        self.warmup_share = warmup_share

    @abstractmethod
    def make_network(self, encoder: Encoder) -> nn.Module:
        """The encoder, under the name `encoder`, with all else that is to be saved: heads, a teacher, codebooks."""

    def encoder_shape(self, start: EncoderConfig | None) -> EncoderConfig:
        rates = {name: getattr(self.encoder_config, name) for name in TRAINING_SETTINGS}
        return replace(start, **rates) if start else self.encoder_config

    def check(self, encoder: EncoderConfig, data: dict[str, Any], label_sets: int, max_steps: int) -> None:
        super().check(encoder, data, label_sets, max_steps)
        require_masking(data.get("masking", "features"), encoder.input_spec)

    def build(self) -> None:
        self.network = self.make_network(self.first_encoder())

    def rebuild(self, stored: dict[str, Any]) -> None:
        if self.network is None:
            self.network = self.make_network(Encoder(EncoderConfig(**stored["encoder"])))

    def learning_rate_at(self, step: int) -> float:
        return self.learning_rate * rise_and_fall(step, self.trainer.max_steps, self.warmup_share)

    @property
    def should_have_learned(self) -> bool:
        """Whether it is late enough to judge that training has failed."""
        total = self.trainer.max_steps
        return self.global_step >= max(SMOKE_STEPS, min(total, max(PATIENCE_STEPS, self.warmup_share * total)))

    def evaluation_sums(self, batch: Batch) -> Sums:
        encoder = self.network.encoder
        last = encoder.layer_outputs(batch.pack, [encoder.config.layers])[:, 0]
        return {"gram": gram_matrix(last.index_select(0, batch.pack.visible.index))}

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        """The rank of the last layer's unmasked frames. It falls as a model collapses, whatever the objective."""
        return {"effective_rank": float(effective_rank(sums["gram"]))}

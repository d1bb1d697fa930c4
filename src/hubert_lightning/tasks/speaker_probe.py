"""SUPERB's probe for speaker identification."""

from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn import functional

from hubert_lightning.data.batch import Batch
from hubert_lightning.data.schedule import require_crop
from hubert_lightning.data.speakers import UNKNOWN, SpeakerData
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.tasks.probing import Probing, Scores
from hubert_lightning.training.totals import Sums


class SpeakerProbe(Probing):
    """Tells which of the training speakers said an utterance, from the mean of a frozen encoder's frames."""

    data_class = SpeakerData
    speakers: list[str]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.shape = replace(self.shape, by_utterance=True)

    @property
    def labels(self) -> list[str]:
        return self.speakers

    def take_labels(self, stored: list[str] | None) -> int:
        self.speakers = stored or self.data.training_speakers()
        return len(self.speakers)

    def serve_data(self) -> None:
        super().serve_data()
        self.data.use_speakers(self.speakers)

    def check(self, encoder: EncoderConfig, data: dict[str, Any], label_sets: int, max_steps: int) -> None:
        require_crop(data["crop_seconds"])

    def sums(self, batch: Batch) -> Sums:
        log_probabilities = self.log_probabilities(batch)  # (rates, utterances, speakers)
        targets = batch.targets.expand(len(log_probabilities), -1)
        losses = functional.nll_loss(log_probabilities.transpose(1, 2), targets, ignore_index=UNKNOWN, reduction="none")
        return {
            "loss": losses.sum(),
            "losses": losses.sum(1),
            "correct": (log_probabilities.argmax(-1) == targets).sum(1),
            "count": (batch.targets != UNKNOWN).sum(),
        }

    def scores(self, sums: Sums) -> dict[str, Tensor]:
        return {"accuracy": sums["correct"] / sums["count"]}

    def errors(self, scores: Scores) -> tuple[float, ...]:
        return (1 - scores["accuracy"],)

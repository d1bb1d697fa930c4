"""SUPERB's probes for phones and for speech recognition."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.data.batch import Batch
from hubert_lightning.data.probe_transcripts import ProbeTranscripts
from hubert_lightning.errors import UserError
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.orthography import tidy
from hubert_lightning.models.padded import pad_frames
from hubert_lightning.models.spec_augment import SpecAugment
from hubert_lightning.models.vocabulary import BLANK, Vocabulary
from hubert_lightning.system.transfer import send
from hubert_lightning.tasks.probing import Probing, Scores
from hubert_lightning.tasks.recognition import count_errors
from hubert_lightning.training.totals import Sums

NO_AUGMENTATION = SpecAugment()
USELESS_WER = 0.9  # above it, writing nothing would beat spelling most words nearly right


class CtcProbe(Probing):
    """Reads the transcripts' phones or characters from a frozen encoder, with a linear head or with LSTMs."""

    data_class = ProbeTranscripts
    stored_settings = (*Probing.stored_settings, "lstm_layers", "lstm_width", "dropout")  # type: ignore[assignment]
    vocabulary: Vocabulary

    def __init__(
        self,
        lstm_layers: int = 0,
        lstm_width: int = 1024,
        dropout: float = 0.2,
        augment: SpecAugment = NO_AUGMENTATION,
        **kwargs: Any,
    ) -> None:
        """The defaults are SUPERB's head for phones.

        Args:
            lstm_layers: Bidirectional LSTMs between the projection and the output.
            lstm_width: Their width in each direction.
            dropout: After each of them.
            augment: SpecAugment on the weighted sum, in training.
        """
        super().__init__(**kwargs)
        self.shape = replace(self.shape, lstm_layers=lstm_layers, lstm_width=lstm_width, dropout=dropout)
        self.augment = augment

    @property
    def labels(self) -> dict[str, Any]:
        return asdict(self.vocabulary)

    def take_labels(self, stored: dict[str, Any] | None) -> int:
        self.vocabulary = Vocabulary(**stored) if stored else self.data.vocabulary
        return len(self.vocabulary.symbols)

    def serve_data(self) -> None:
        super().serve_data()
        self.data.vocabulary = self.vocabulary

    def check(self, encoder: EncoderConfig, data: dict[str, Any], label_sets: int, max_steps: int) -> None:
        if data["lexicon"] and data["symbols"] != "phones":
            raise UserError("A lexicon turns words into phones, and data.symbols is characters. Leave it out.")

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings()
        if not self.shape.lstm_layers:
            idle |= dict.fromkeys(("lstm_width", "dropout"), "model.lstm_layers is 0")
        if not self.augment.time_masks:
            idle["augment.time_mask_frames"] = "model.augment.time_masks is 0"
        if not self.augment.channel_masks:
            idle["augment.channel_mask_width"] = "model.augment.channel_masks is 0"
        return idle

    def sums(self, batch: Batch) -> Sums:
        log_probabilities = self.log_probabilities(batch, self.augment)
        losses = ctc_losses(log_probabilities, batch)
        scored = [number for number, text in enumerate(batch.texts) if text is not None]
        sums = {"loss": losses.sum(), "losses": losses, "count": losses.new_full((), len(scored))}
        if self.training:
            return sums
        references, counts = [batch.texts[number] or "" for number in scored], []
        for path in log_probabilities.argmax(-1).cpu():
            paths = path.split(batch.pack.frames.lengths)
            counts.append(count_errors(references, [tidy(self.vocabulary.decode(paths[n].tolist())) for n in scored]))
        return sums | {name: losses.new_tensor([each[name] for each in counts]) for name in counts[0]}

    def scores(self, sums: Sums) -> dict[str, Tensor]:
        if "words" not in sums:
            return {}
        if self.vocabulary.kind == "phones":
            return {"per": sums["word_errors"] / sums["words"]}
        return {"wer": sums["word_errors"] / sums["words"], "cer": sums["character_errors"] / sums["characters"]}

    def errors(self, scores: Scores) -> tuple[float, ...]:
        if "wer" in scores:
            return min(scores["wer"], USELESS_WER), scores["cer"]
        return (scores.get("per", 0),)


def ctc_losses(log_probabilities: Tensor, batch: Batch) -> Tensor:
    """(rates,) totals over the transcribed utterances, of each one's loss per symbol."""
    rates, frames = len(log_probabilities), batch.pack.frames
    padded = pad_frames(log_probabilities, frames).flatten(0, 1).transpose(0, 1)  # (time, rates x utterances, symbols)
    lengths = frames.lengths * rates, batch.target_lengths * rates
    losses = functional.ctc_loss(padded, batch.targets.repeat(rates), *lengths, BLANK, "none", zero_infinity=True)  # type: ignore[arg-type]
    sizes = zip(batch.texts, batch.target_lengths, strict=True)
    shares = torch.tensor([0 if text is None else 1 / max(1, size) for text, size in sizes], dtype=losses.dtype)
    return (losses.view(rates, -1) * send(shares, losses.device)).sum(1)

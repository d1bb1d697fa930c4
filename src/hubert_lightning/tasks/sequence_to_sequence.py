"""Fine-tuning for recognition with an attention decoder."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.data.batch import Batch, Recordings
from hubert_lightning.data.pieces import USUAL_PIECES, PieceData
from hubert_lightning.errors import UserError
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.decoder import DecoderConfig
from hubert_lightning.models.decoder_search import MAX_BEAM, SearchConfig
from hubert_lightning.models.encoder_decoder import EncoderDecoder
from hubert_lightning.models.padded import pad_frames
from hubert_lightning.models.pauses import LEAST_WHOLE_SECONDS
from hubert_lightning.models.pieces import END
from hubert_lightning.models.windows import WHOLE_SECONDS
from hubert_lightning.system.transfer import send
from hubert_lightning.tasks.recognition import Recognition
from hubert_lightning.training.totals import Sums

log = logging.getLogger(__name__)

LONGER_THAN_USUAL = 1.5  # a recording of up to so many times the usual training length is transcribed whole


class SequenceToSequence(Recognition):
    """Fine-tunes an encoder with a transformer decoder, over pieces that are learned from the training transcripts."""

    data_class = PieceData
    evaluation_settings = (*Recognition.evaluation_settings, "search")
    stored_settings = (*Recognition.stored_settings, "decoder", "ctc_weight")

    def __init__(
        self,
        decoder: DecoderConfig = DecoderConfig(),
        label_smoothing: float = 0.1,
        ctc_weight: float = 0.0,
        search: SearchConfig = SearchConfig(),
        validation_beam: int = 1,
        learning_rate: float = 1e-3,
        warmup_share: float = 1 / 3,
        hold_share: float = 0.0,
        channel_mask_probability: float = 0.0,
        **kwargs: Any,
    ) -> None:
        """Train a new decoder, and then the encoder too. The decoder is the head. The defaults are AV-HuBERT base's.

        Args:
            decoder: Its shape and dropout.
            label_smoothing: The share of each target that is spread over all the pieces.
            ctc_weight: Above 0, a CTC head over the same pieces has this share of the loss.
            search: How `hubert test` and `predict` decode, and by default `hubert transcribe` and `score`.
            validation_beam: The beam of the validations during training.
            learning_rate: The peak rate.
            warmup_share: The share of the updates over which the rate rises.
            hold_share: The share for which it then stays at its peak, before it decays.
            channel_mask_probability: The share of channels that would be zeroed if spans never overlapped.
        """
        super().__init__(
            learning_rate=learning_rate,
            warmup_share=warmup_share,
            hold_share=hold_share,
            channel_mask_probability=channel_mask_probability,
            **kwargs,
        )
        if not (0 <= label_smoothing < 1 and 0 <= ctc_weight < 1):
            raise UserError("model.label_smoothing and model.ctc_weight must be at least 0 and below 1.")
        if not 1 <= validation_beam <= MAX_BEAM:
            raise UserError(f"model.validation_beam must be from 1 to {MAX_BEAM}.")
        if search.ctc_weight and not ctc_weight:
            raise UserError("model.search.ctc_weight needs a CTC head, and the model's own ctc_weight is 0.")
        self.decoder_config, self.label_smoothing, self.ctc_weight = decoder, label_smoothing, ctc_weight
        self.search, self.validation_search = search, replace(search, beam=validation_beam)

    @property
    def description(self) -> dict[str, Any]:
        return {"decoder": self.network.description}

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings()
        if self.search.beam == self.validation_search.beam == 1:
            idle["search.length_penalty"] = "a beam of 1 has no choice of lengths"
        return idle

    def build(self) -> None:
        pieces = self.trainer.strategy.broadcast(self.data.learn_pieces())  # so that the ranks cannot disagree
        log.info("The decoder writes %d pieces, learned from the training transcripts", len(pieces))
        seconds = min(WHOLE_SECONDS, max(LEAST_WHOLE_SECONDS, LONGER_THAN_USUAL * self.data.usual_seconds()))
        self.network = EncoderDecoder(
            self.first_encoder(),
            self.decoder_config,
            self.data.vocabulary,
            pieces,
            self.ctc_weight,
            self.search,
            seconds,
        )

    def rebuild(self, stored: dict[str, Any]) -> None:
        if "decoder" not in stored:
            raise UserError("That checkpoint has no decoder. To train one on its encoder, give it as model.init_from.")
        if self.is_attached and self.data.num_pieces not in (USUAL_PIECES, stored["batches"]["pieces"]):
            raise UserError("data.pieces would do nothing, since the checkpoint has its own. Leave it out.")
        if self.network is None:
            self.network = EncoderDecoder.described(self.stored_encoder(stored), stored["decoder"])
        elif self.network.description["pieces"] != stored["decoder"]["pieces"]:
            raise UserError("That checkpoint has other pieces than this task's decoder. Load it into a new task.")
        self.network.search = self.search

    def serve_data(self) -> None:
        super().serve_data()
        self.data.pieces = self.network.pieces

    def matrices(self) -> Iterable[nn.Parameter]:
        return [*super().matrices(), *self.network.decoder.layers.parameters()]

    def work(self, batch: Batch) -> tuple[float, float]:
        seconds, flops = super().work(batch)
        return seconds, flops + 6 * self.network.decoder.products(len(batch.targets), len(batch.pack.frames.index))

    def sums(self, batch: Batch) -> Sums:
        encoded, sums = self._sums(batch, frozen=self.training and self.global_step < self.frozen_steps)
        if self.training:
            return sums
        config = self.validation_search if self.trainer.state.fn == "fit" else self.search
        written = self.network.write(encoded, batch.pack.frames, config)
        return sums | self.errors(batch, [each.text for each in written])

    def trial_loss(self, batch: Batch) -> Tensor:
        return self._sums(batch, frozen=self.training and self.frozen_steps >= self.trainer.max_steps)[1]["loss"]

    def metrics(self, sums: Sums) -> dict[str, float]:
        metrics = super().metrics(sums) | {"accuracy": float(sums["right_pieces"] / sums["pieces"])}
        return metrics | ({"ctc_loss": float(sums["ctc_loss"] / sums["count"])} if "ctc_loss" in sums else {})

    def predict_step(self, batch: Recordings, batch_idx: int) -> dict[str, str]:
        written = self.network.transcribe(([clip] for clip in batch.clips), are_spoken=True)
        return {name: each.text for name, each in zip(batch.ids, written, strict=True)}

    def _sums(self, batch: Batch, frozen: bool) -> tuple[Tensor, Sums]:
        """The encoded frames, and totals over the utterances that have a transcript."""
        frames, targets, device = batch.pack.frames, batch.targets, batch.targets.device
        rows = Frames.of_lengths(batch.target_lengths).to(device)
        scored = send(torch.tensor([text is not None for text in batch.texts]), device)
        encoded = self.network(batch.pack, batch.hidden_channels if self.training else None, frozen)
        # Each transcript closes with END, so one step to the right puts an END before each.
        logits, counted = self.network.decoder(targets.roll(1), rows, encoded, frames), scored[rows.owner]
        losses = functional.cross_entropy(logits, targets, reduction="none", label_smoothing=self.label_smoothing)
        sums = {
            "loss": (losses * counted).sum(),
            "count": scored.sum(),
            "pieces": counted.sum(),
            "right_pieces": ((logits.argmax(1) == targets) & counted).sum(),
        }
        if weight := self.network.ctc_weight:
            heard = pad_frames(self.network.ctc_log_probabilities(encoded), frames).transpose(0, 1)
            padded, lengths = pad_frames(targets[:, None], rows)[..., 0], [length - 1 for length in rows.lengths]
            losses = functional.ctc_loss(heard, padded, frames.lengths, lengths, END, "none", zero_infinity=True)  # type: ignore[arg-type]
            sums["ctc_loss"] = (losses * scored).sum()
            sums["loss"] = (1 - weight) * sums["loss"] + weight * sums["ctc_loss"]
        return encoded, sums

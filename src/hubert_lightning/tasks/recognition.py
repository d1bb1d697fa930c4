"""Fine-tuning for recognition with CTC."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any

import jiwer
import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.data.batch import Batch, Recordings
from hubert_lightning.errors import UserError
from hubert_lightning.interop.loading import load_encoder
from hubert_lightning.models.config import EncoderConfig, Streams
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.orthography import tidy
from hubert_lightning.models.recognizer import Recognizer
from hubert_lightning.models.vocabulary import Vocabulary
from hubert_lightning.models.windows import map_frames
from hubert_lightning.tasks.base import Task
from hubert_lightning.training.optimizers import Optimizer, make_optimizer
from hubert_lightning.training.schedules import three_stages
from hubert_lightning.training.totals import Sums

log = logging.getLogger(__name__)

EXAMPLES = 5
USUAL_FROZEN_STEPS = 10_000


@dataclass(frozen=True)
class Regularisation:
    """These replace the pre-trained encoder's own rates."""

    input_dropout: float = 0.0
    dropout: float = 0.0
    attention_dropout: float = 0.0
    ffn_dropout: float = 0.1
    layer_drop: float = 0.1
    frequency_warp: float = 0.0


class Recognition(Task):
    name = "ctc"

    def __init__(
        self,
        init_from: str | None = None,
        encoder: EncoderConfig = EncoderConfig(),
        streams: Streams | None = None,
        frontend_grad_scale: float | None = None,
        regularisation: Regularisation = Regularisation(),
        channel_mask_probability: float = 0.5,
        channel_mask_span: int = 64,
        freeze_steps: int | None = None,
        optimizer: Optimizer = "adam",
        learning_rate: float = 5e-5,
        head_rate_scale: float = 1.0,
        warmup_share: float = 0.1,
        hold_share: float = 0.4,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        compile: bool | None = None,
        recompute: bool = False,
        freeze_share: float | None = None,
    ) -> None:
        """Train a new linear head, and then the transformer too. The defaults are for 10 hours of transcripts.

        Args:
            init_from: The model whose encoder is fine-tuned.
            encoder: Without `init_from`, the shape of an encoder to train from scratch.
            streams: What an audio-visual model is trained or tested on. By default, all that it has used so far.
            frontend_grad_scale: Multiplies the gradient into a pre-trained front end. By default 0, which freezes
                it, and 1 for one with a ResNet.
            regularisation: Dropout and layer drop.
            channel_mask_probability: The share of channels that would be zeroed if spans never overlapped.
            channel_mask_span: Channels in a zeroed span.
            freeze_steps: Updates in which only the head learns. It takes the place of freeze_share.
            optimizer: AdamW, or Muon for the encoder's matrices and AdamW for the rest.
            learning_rate: The peak rate.
            head_rate_scale: Multiplies it for the head. In a short run, a head that learns slowly lets the encoder
                collapse to blanks.
            warmup_share: The share of the updates over which the rate rises.
            hold_share: The share for which it then stays at its peak, before it decays.
            weight_decay: AdamW's decay.
            clip_norm: The largest gradient norm.
            compile: Whether to compile the layers, and on a GPU replay them as graphs. By default, only on a GPU.
            recompute: Keep only each layer's input for the backward pass, which saves memory and takes longer.
            freeze_share: The share of the updates in which only the head learns. By default half, up to 10,000.
        """
        super().__init__(clip_norm, compile, recompute)
        if not 0 <= (freeze_share or 0) <= 1 or (freeze_steps or 0) < 0:
            raise UserError("model.freeze_share must be from 0 to 1, and model.freeze_steps at least 0.")
        self.optimizer_kind, self.freeze_share = optimizer, freeze_share
        self.frozen_steps = freeze_steps or 0
        """Worked out when the run's length is known."""
        self.init_from, self.encoder_config, self.regularisation = init_from, encoder, regularisation
        self.channel_masks, self.freeze_steps = (channel_mask_probability, channel_mask_span), freeze_steps
        self.learning_rate, self.stage_shares = learning_rate, (warmup_share, hold_share)
        self.head_rate_scale, self.weight_decay = head_rate_scale, weight_decay
        self.streams, self.frontend_grad_scale = streams, frontend_grad_scale
        self._examples: list[list[str]] = []
        self.save_hyperparameters()
        self.hparams.update(encoder=asdict(encoder), regularisation=asdict(regularisation))

    @property
    def description(self) -> dict[str, Any]:
        return {"vocabulary": asdict(self.network.vocabulary)}

    def plan_epochs(self, trainer: Any, data: Any) -> None:
        steps = None if trainer.fast_dev_run else self.freeze_steps
        self.frozen_steps = frozen_steps(steps, self.freeze_share, trainer.max_steps)
        if self.frozen_steps:
            log.info("Only the head learns in the first %d of %d updates", self.frozen_steps, trainer.max_steps)

    def encoder_shape(self, start: EncoderConfig | None) -> EncoderConfig:
        shape, scale = start or self.encoder_config, self.frontend_grad_scale
        if scale is None:
            scale = int(start.has_resnet) if start else shape.frontend_grad_scale
        streams = shape.narrowed_to(self.streams)
        return replace(shape, frontend_grad_scale=scale, streams=streams, **asdict(self.regularisation))

    def build(self) -> None:
        if self.init_from:
            start = load_encoder(self.init_from)
            encoder = Encoder.from_weights(self.encoder_shape(start.config), start.state_dict()).train()
            log.info("Starting from the encoder of %s. The head, optimiser and step are new.", self.init_from)
        else:
            encoder = Encoder(self.encoder_shape(None))
        self.network = Recognizer(encoder, self.data.vocabulary)

    def rebuild(self, stored: dict[str, Any]) -> None:
        vocabulary = Vocabulary(**stored["vocabulary"])
        if self._trainer is not None:
            self.data.vocabulary = vocabulary
        if self.network is None:
            self.network = Recognizer(self._new_encoder(EncoderConfig(**stored["encoder"])), vocabulary)

    def _new_encoder(self, config: EncoderConfig) -> Encoder:
        return Encoder(replace(config, streams=config.narrowed_to(self.streams))).train()

    def serve_data(self) -> None:
        super().serve_data()
        self.data.channel_masks = (self.network.encoder.config.width, *self.channel_masks)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [
            {"params": [parameter for parameter in self.network.encoder.parameters() if parameter.requires_grad]},
            {"params": self.network.head.parameters(), "rate_scale": self.head_rate_scale},
        ]
        return make_optimizer(self.optimizer_kind, self.network.encoder, groups, 1e-8, self.weight_decay)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups[:-1]:  # a frozen encoder must not decay
            group["weight_decay"] = self.weight_decay * (self.global_step >= self.frozen_steps)

    def learning_rate_at(self, step: int) -> float:
        return self.learning_rate * three_stages(step, self.trainer.max_steps, *self.stage_shares)

    def sums(self, batch: Batch) -> Sums:
        lengths = batch.pack.frames.lengths
        log_probabilities, losses = self._losses(batch, frozen=self.training and self.global_step < self.frozen_steps)
        if self.training:
            return {"loss": losses.sum(), "count": losses.new_full((), len(losses))}
        scored = [number for number, text in enumerate(batch.texts) if text is not None]
        paths = log_probabilities.argmax(1).cpu().split(lengths)
        rows = [[batch.ids[n], batch.texts[n] or "", self.network.vocabulary.decode(paths[n].tolist())] for n in scored]
        self._examples += rows[: EXAMPLES - len(self._examples)]
        counts = {"count": len(rows)} | count_errors([row[1] for row in rows], [tidy(row[2]) for row in rows])
        return {"loss": losses[scored].sum()} | {name: losses.new_tensor(count) for name, count in counts.items()}

    def trial_loss(self, batch: Batch) -> Tensor:
        return self._losses(batch, frozen=self.training and self.frozen_steps >= self.trainer.max_steps)[1].sum()

    def metrics(self, sums: Sums) -> dict[str, float]:
        metrics = {"loss": sums["loss"] / sums["count"], "utterances": sums["count"]}
        if "words" in sums:
            metrics |= {
                "wer": sums["word_errors"] / sums["words"],
                "cer": sums["character_errors"] / sums["characters"],
            }
        return {name: float(value) for name, value in metrics.items()}

    def on_validation_end(self) -> None:
        examples, self._examples = self._examples, []
        for name, reference, hypothesis in examples[:1]:
            log.info("%s: %r for %r", name, hypothesis, reference)
        if tracker := self.tracker:
            tracker.log_table("valid/transcripts", ["id", "reference", "hypothesis"], examples, self.global_step)

    def predict_step(self, batch: Recordings, batch_idx: int) -> dict[str, str]:
        paths = map_frames(lambda pack: self.network(pack).argmax(1).cpu(), batch.clips, self.device, self.input_spec)
        return {
            name: self.network.vocabulary.decode(path.tolist()) for name, path in zip(batch.ids, paths, strict=True)
        }

    def _losses(self, batch: Batch, frozen: bool) -> tuple[Tensor, Tensor]:
        """The (frames, symbols) log probabilities, and each utterance's loss."""
        frames, utterances = batch.pack.frames, len(batch.ids)
        log_probabilities = self.network(batch.pack, batch.hidden_channels if self.training else None, frozen)
        padded = log_probabilities.new_zeros(frames.longest * utterances, log_probabilities.shape[1])
        padded.index_copy_(0, frames.owner.add(frames.places(), alpha=utterances), log_probabilities)
        padded = padded.view(frames.longest, utterances, -1)
        # Training has left out what cannot be aligned. In validation it still counts towards the error rates.
        losses = functional.ctc_loss(padded, batch.targets, frames.lengths, batch.target_lengths, 0, "none", True)  # type: ignore[arg-type]
        return log_probabilities, losses


def frozen_steps(steps: int | None, share: float | None, max_steps: int) -> int:
    if steps is None:
        return min(USUAL_FROZEN_STEPS, max_steps // 2) if share is None else int(share * max_steps + 1e-3)
    if steps > max_steps:
        raise UserError(
            f"model.freeze_steps is {steps} and trainer.max_steps {max_steps}, so the encoder would never learn. "
            f"Lower the first, or if that is what you want, set it to {max_steps}."
        )
    return steps


def count_errors(references: list[str], hypotheses: list[str]) -> dict[str, int]:
    counts = {}
    for unit, compare in (("word", jiwer.process_words), ("character", jiwer.process_characters)):
        edits: Any = compare(references or [""], hypotheses or [""])
        counts[f"{unit}_errors"] = edits.substitutions + edits.deletions + edits.insertions
        counts[f"{unit}s"] = edits.substitutions + edits.deletions + edits.hits
    return counts

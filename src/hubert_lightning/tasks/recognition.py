"""Fine-tuning for recognition with CTC."""

import logging
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar

import jiwer
import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.data.batch import Batch, Recordings
from hubert_lightning.data.transcripts import TranscriptData
from hubert_lightning.errors import UserError
from hubert_lightning.models.config import TRAINING_SETTINGS, EncoderConfig, Streams
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.orthography import tidy
from hubert_lightning.models.recognizer import Recognizer
from hubert_lightning.models.vocabulary import Vocabulary
from hubert_lightning.models.windows import map_frames
from hubert_lightning.settings.classes import Choice
from hubert_lightning.tasks.encoder_task import EncoderTask
from hubert_lightning.training.optimizers import is_our_optimizer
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


class Recognition(EncoderTask):
    """Fine-tunes an encoder with a CTC head, over the characters or phones of the training transcripts."""

    data_class: ClassVar[type[TranscriptData]] = TranscriptData
    evaluation_settings: ClassVar[tuple[str, ...]] = ("streams",)
    stored_settings = (*EncoderTask.stored_settings, "regularisation", "frontend_grad_scale", "head_rate_scale")
    adam_options = {"betas": (0.9, 0.98), "eps": 1e-8}  # noqa: RUF012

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
        optimizer: Choice = "adam",
        scheduler: Choice | None = None,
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
            optimizer: adam (AdamW), muon (Muon for the encoder's matrices and AdamW for the rest), or any torch
                optimiser, by its name or class path.
            scheduler: A torch scheduler, stepped after each update, in place of the three stages.
            learning_rate: The peak rate.
            head_rate_scale: Multiplies it for the head. In a short run, a head that learns slowly lets the encoder
                collapse to blanks.
            warmup_share: The share of the updates over which the rate rises.
            hold_share: The share for which it then stays at its peak, before it decays.
            weight_decay: The decay of adam and muon.
            clip_norm: The largest gradient norm.
            compile: Whether to compile the layers, and on a GPU replay them as graphs. By default, only on a GPU.
            recompute: Keep only each layer's input for the backward pass, which saves memory and takes longer.
            freeze_share: The share of the updates in which only the head learns. By default half, up to 10,000.
        """
        super().__init__(
            encoder, init_from, optimizer, scheduler, learning_rate, weight_decay, clip_norm, compile, recompute
        )
        if not 0 <= (freeze_share or 0) <= 1 or (freeze_steps or 0) < 0:
            raise UserError("model.freeze_share must be from 0 to 1, and model.freeze_steps at least 0.")
        self.regularisation, self.freeze_share = regularisation, freeze_share
        self.frozen_steps = freeze_steps or 0
        """Worked out when the run's length is known."""
        self.channel_masks, self.freeze_steps = (channel_mask_probability, channel_mask_span), freeze_steps
        self.stage_shares, self.head_rate_scale = (warmup_share, hold_share), head_rate_scale
        self.streams, self.frontend_grad_scale = streams, frontend_grad_scale
        self._examples: list[list[str]] = []

    @property
    def description(self) -> dict[str, Any]:
        return {"vocabulary": asdict(self.network.vocabulary)}

    def check(self, encoder: EncoderConfig, data: dict[str, Any], label_sets: int, max_steps: int) -> None:
        super().check(encoder, data, label_sets, max_steps)
        if not self.is_attached:  # a Trainer has asked already, and may be making a trial run
            frozen_steps(self.freeze_steps, self.freeze_share, max_steps)

    def idle_settings(self) -> dict[str, str]:
        idle = super().idle_settings()
        if self.channel_masks[0] == 0:
            idle["channel_mask_span"] = "model.channel_mask_probability is 0"
        if self.freeze_steps is not None:
            idle["freeze_share"] = "model.freeze_steps takes its place"
        return idle

    def why_overruled(self, name: str, value: Any) -> str:
        if name not in (*TRAINING_SETTINGS, "streams"):
            return super().why_overruled(name, value)
        own = f"regularisation.{name}" if hasattr(self.regularisation, name) else name
        return f"fine-tuning uses model.{own}"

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
        self.network = Recognizer(self.first_encoder(), self.data.vocabulary)

    def rebuild(self, stored: dict[str, Any]) -> None:
        if "vocabulary" not in stored:
            raise UserError("That checkpoint has no CTC head. To train one on its encoder, give it as model.init_from.")
        vocabulary = Vocabulary(**stored["vocabulary"])
        if self.network is None:
            self.network = Recognizer(self.stored_encoder(stored), vocabulary)
        self.network.vocabulary = vocabulary

    def stored_encoder(self, stored: dict[str, Any]) -> Encoder:
        config = EncoderConfig(**stored["encoder"])
        return Encoder(replace(config, streams=config.narrowed_to(self.streams)))

    def serve_data(self) -> None:
        super().serve_data()
        self.data.vocabulary = self.network.vocabulary
        self.data.channel_masks = (self.network.encoder.config.width, *self.channel_masks)

    def parameter_groups(self) -> list[dict[str, Any]]:
        head = [parameter for name, parameter in self.network.named_parameters() if not name.startswith("encoder.")]
        return [
            {"params": [parameter for parameter in self.network.encoder.parameters() if parameter.requires_grad]},
            {"params": head, "rate_scale": self.head_rate_scale},
        ]

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """A frozen encoder has gradients of zero, but must not decay either."""
        is_frozen = self.global_step < self.frozen_steps
        if optimizer is self.scheduled and is_our_optimizer(self.optimizer_choice):
            frozen = set(self.network.encoder.parameters()) if is_frozen else set()
            for group in optimizer.param_groups:
                group["weight_decay"] = (
                    optimizer.defaults["weight_decay"] if frozen.isdisjoint(group["params"]) else 0.0
                )
        elif is_frozen:
            self.network.encoder.zero_grad(set_to_none=True)

    def learning_rate_at(self, step: int) -> float:
        return self.learning_rate * three_stages(step, self.trainer.max_steps, *self.stage_shares)

    def sums(self, batch: Batch) -> Sums:
        lengths = batch.pack.frames.lengths
        log_probabilities, losses = self._losses(batch, frozen=self.training and self.global_step < self.frozen_steps)
        if self.training:
            return {"loss": losses.sum(), "count": losses.new_full((), len(losses))}
        scored = [number for number, text in enumerate(batch.texts) if text is not None]
        paths = log_probabilities.argmax(1).cpu().split(lengths)
        hypotheses = [tidy(self.network.vocabulary.decode(path.tolist())) for path in paths]
        return {"loss": losses[scored].sum(), "count": losses.new_tensor(len(scored))} | self.errors(batch, hypotheses)

    def errors(self, batch: Batch, hypotheses: list[str]) -> Sums:
        """Totals over the utterances that have a transcript. The first few are kept, to be logged."""
        rows = [
            [name, text, own]
            for name, text, own in zip(batch.ids, batch.texts, hypotheses, strict=True)
            if text is not None
        ]
        self._examples += rows[: EXAMPLES - len(self._examples)]
        counts = count_errors([row[1] for row in rows], [row[2] for row in rows])
        return {name: torch.tensor(count, device=self.device) for name, count in counts.items()}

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

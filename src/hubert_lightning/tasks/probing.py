"""What SUPERB's probes share: a frozen encoder, several learning rates side by side, and the best of each."""

import math
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from hubert_lightning.data.batch import Batch
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.interop.loading import load_encoder
from hubert_lightning.kernels.frames import Room
from hubert_lightning.models.config import TRAINING_SETTINGS, EncoderConfig, Streams
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.flops import training_flops
from hubert_lightning.models.probes import ProbedEncoder, ProbeShape
from hubert_lightning.models.spec_augment import SpecAugment
from hubert_lightning.settings.resume_guard import require_same_settings
from hubert_lightning.system.files import write_json
from hubert_lightning.tasks.base import Task
from hubert_lightning.training.logged import PROBES_FILE, name_at
from hubert_lightning.training.separate_adams import SeparateAdams
from hubert_lightning.training.totals import Sums
from hubert_lightning.training.trainer import Trainer

USUAL_RATES = [1e-1, 1e-2, 1e-3, 1e-4]

Scores = dict[str, float]


class Probing(Task, ABC):
    """Trains a probe for each learning rate on one pass of a frozen encoder, and keeps each one's best weights.

    A subclass's `sums` has the `losses` of all the rates, and their total as `loss`.
    """

    stored_settings = ("encoder", "init_from", "learning_rates", "projection_width", "normalize_layers")
    evaluation_settings = ("streams",)
    network: ProbedEncoder

    def __init__(
        self,
        init_from: str | None = None,
        encoder: EncoderConfig = EncoderConfig(),
        streams: Streams | None = None,
        learning_rates: list[float] = USUAL_RATES,
        projection_width: int = 256,
        normalize_layers: bool = False,
        clip_norm: float | None = 1.0,
    ) -> None:
        """Adam at constant rates, on a learned weighted sum of the layers.

        Args:
            init_from: The model whose encoder is probed.
            encoder: Without `init_from`, the shape of an untrained encoder to probe, as a baseline.
            streams: What an audio-visual model is given. By default, all that it has used so far.
            learning_rates: A probe is trained at each.
            projection_width: What the weighted sum is projected to.
            normalize_layers: Give each layer's frames zero mean and unit variance before the sum.
            clip_norm: The largest gradient norm of each probe.
        """
        super().__init__(clip_norm, compile=False)
        names = {name_at("", rate) for rate in learning_rates}
        if not names or len(names) < len(learning_rates) or not all(0 < rate < math.inf for rate in learning_rates):
            raise UserError("model.learning_rates must be different numbers above 0, such as [1e-2,1e-3].")
        self.init_from, self.encoder_config, self.streams = init_from, encoder, streams
        self.rates, self.shape = list(learning_rates), ProbeShape(projection_width, normalize_layers)
        self.kept: dict[int, dict[str, Any]] = {}
        """By a rate's number, the `step` and the validation `scores` of its best weights."""

    @property
    @abstractmethod
    def labels(self) -> Any:
        """What the outputs stand for, in plain types."""

    @abstractmethod
    def take_labels(self, stored: Any | None) -> int:
        """Take those that a checkpoint has stored, or else the data's. Returns the number of outputs."""

    @abstractmethod
    def scores(self, sums: Sums) -> dict[str, Tensor]:
        """Whichever (rates,) scores follow from these totals, beside the loss."""

    @abstractmethod
    def errors(self, scores: Scores) -> tuple[float, ...]:
        """By which probes are ranked, the least first. The loss settles ties."""

    @property
    def description(self) -> dict[str, Any]:
        probes = {"shape": asdict(self.shape), "rates": self.rates, "labels": self.labels, "kept": self.kept}
        return {"probes": probes | self._validated_on()}

    @property
    def results(self) -> list[dict[str, Any]]:
        """A row for each rate, from its best validation. A probe that never gave a finite loss has no scores."""
        rows, chosen, skips = [], self._chosen(), self.network.skips.tolist()
        for number, rate in enumerate(self.rates):
            row: dict[str, Any] = {"learning_rate": rate}
            if kept := self.kept.get(number):
                row |= (
                    kept["scores"]
                    | {"step": kept["step"]}
                    | ({"unscored": kept["unscored"]} if kept["unscored"] else {})
                )
                row["layer_weights"] = self.network.best[number].layer_weights.tolist()  # type: ignore[operator]
            rows.append(row | {"skipped_updates": skips[number], "best": number == chosen})
        return rows

    def encoder_shape(self, start: EncoderConfig | None) -> EncoderConfig:
        shape = start or self.encoder_config
        return replace(shape, streams=shape.narrowed_to(self.streams))

    def idle_settings(self) -> dict[str, str]:
        return {f"encoder.{name}": "a probe's encoder is frozen" for name in TRAINING_SETTINGS}

    def build(self) -> None:
        if self.init_from:
            start = load_encoder(str(self.init_from))
            encoder = Encoder.from_weights(self.encoder_shape(start.config), start.state_dict())
        else:
            encoder = Encoder(self.encoder_shape(None))
        self.network = ProbedEncoder(encoder, self.shape, self.take_labels(None), len(self.rates))

    def rebuild(self, stored: dict[str, Any]) -> None:
        probes = stored["probes"]
        if self._is_fitting and probes["kept"]:  # scores on other audio could not be compared with those kept
            require_same_settings(self.trainer.default_root_dir, {"valid": probes["valid"]}, self._validated_on())
        self.shape, self.rates, self.kept = ProbeShape(**probes["shape"]), probes["rates"], probes["kept"]
        encoder, outputs = self.encoder_shape(EncoderConfig(**stored["encoder"])), self.take_labels(probes["labels"])
        if self.network is None:
            self.network = ProbedEncoder(Encoder(encoder), self.shape, outputs, len(self.rates))

    def prepare_layers(self, room: Room | None, compile: bool = True) -> None:
        """A frozen encoder's layers always run plainly."""

    def work(self, batch: Batch) -> tuple[float, float]:
        encoder, pack = self.network.encoder, batch.pack
        probes = len(self.rates) * len(pack.frames.index) * self.shape.training_flops(encoder.config.width)
        return sum(pack.num_samples) / SAMPLE_RATE, training_flops(encoder, pack) / 3 + probes  # it only goes forward

    def log_probabilities(self, batch: Batch, augment: SpecAugment | None = None) -> Tensor:
        """(rates, rows, outputs). Once training is over, they are those of each rate's best weights."""
        return self.network(batch.pack, best=bool(self.kept) and not self._is_fitting, augment=augment)

    def configure_optimizers(self) -> SeparateAdams:
        probes = zip(self.network.probes, self.rates, strict=True)
        return SeparateAdams([{"params": probe.parameters(), "lr": rate} for probe, rate in probes])

    def learning_rate_at(self, step: int) -> float:
        raise NotImplementedError("Each probe's group keeps its own rate.")

    def take_training_metrics(self) -> dict[str, float]:
        metrics = super().take_training_metrics()
        del metrics["train/learning_rate"]  # it would be the first probe's
        return metrics

    def clip_or_skip(self, optimizer: Any, totals: Sums, divisor: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
        """The update counts as skipped only if every probe skips it. The norm is the largest of those that do not."""
        norms, skipped = optimizer.clip_or_skip(totals["losses"], divisor, limit)
        self.network.skips += skipped
        return norms.masked_fill(skipped, 0).max(), skipped.all()

    def metrics(self, sums: Sums) -> dict[str, float]:
        """Each rate's, and under the plain names the leader's. In a test, that is the one that validation chose."""
        by_rate = self._by_rate(sums)
        leader = None if self._is_fitting else self._chosen()
        metrics = dict(min(by_rate, key=self._rank) if leader is None else by_rate[leader])
        for rate, scores in zip(self.rates, by_rate, strict=True):
            metrics |= {name_at(name, rate): value for name, value in scores.items()}
        return metrics

    def evaluation_metrics(self, sums: Sums) -> dict[str, float]:
        if self._is_fitting and not self.trainer.sanity_checking:
            utterances = sum(map(len, self.data.corpora["valid"]))
            self._keep_best(self._by_rate(sums), unscored=utterances - int(sums["count"]))
        return {}

    def on_validation_end(self) -> None:
        if not (self._is_fitting and isinstance(self.trainer, Trainer) and self.trainer.is_global_zero):
            return
        rows = self.results
        write_json(self.trainer.folder / PROBES_FILE, rows)
        if tracker := self.tracker:
            weights = []
            for row in rows:
                weights += [[row["learning_rate"], *each] for each in enumerate(row.get("layer_weights", ()))]
            tracker.log_table("valid/layer_weights", ["learning_rate", "layer", "weight"], weights, self.global_step)

    @property
    def _is_fitting(self) -> bool:
        return self.is_attached and self.trainer.state.fn == "fit"

    def _validated_on(self) -> dict[str, list[str]]:
        return {"valid": [corpus.fingerprint for corpus in self.data.corpora["valid"]]}

    def _by_rate(self, sums: Sums) -> list[Scores]:
        columns = self.scores(sums) | {"loss": sums["losses"] / sums["count"]}
        return [{name: float(values[number]) for name, values in columns.items()} for number in range(len(self.rates))]

    def _rank(self, scores: Scores) -> tuple[float, ...]:
        return (*self.errors(scores), scores["loss"]) if math.isfinite(scores["loss"]) else (math.inf,)

    def _chosen(self) -> int | None:
        return min(self.kept, key=lambda number: self._rank(self.kept[number]["scores"]), default=None)

    def _keep_best(self, by_rate: list[Scores], unscored: int) -> None:
        for number, scores in enumerate(by_rate):
            to_beat = self._rank(self.kept[number]["scores"]) if number in self.kept else (math.inf,)
            if self._rank(scores) < to_beat:
                self.kept[number] = {"step": self.global_step, "scores": scores, "unscored": unscored}
                self.network.best[number].load_state_dict(self.network.probes[number].state_dict())

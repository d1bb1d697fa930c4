"""What a task declares and provides."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from lightning import Callback
from torch import Tensor

from hubert_lightning.checkpoint.format import FORMAT_VERSION, SECTION, read_checkpoint, require_checkpoint
from hubert_lightning.data.packed import PackedData
from hubert_lightning.errors import UserError
from hubert_lightning.frames import SAMPLE_RATE
from hubert_lightning.kernels import switch
from hubert_lightning.kernels.frames import Room
from hubert_lightning.kernels.runner import LayerRunner
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.flops import training_flops
from hubert_lightning.settings.classes import class_path, find_class, plain, plain_arguments
from hubert_lightning.settings.deciding import TRAINER_SETTINGS, deciding
from hubert_lightning.settings.resume_guard import require_same_settings
from hubert_lightning.tasks import TASKS
from hubert_lightning.tasks.stored import default_settings, from_settings, require_as_stored, without_numpy
from hubert_lightning.training.refused import require_hooks_passed_on
from hubert_lightning.training.stock import StockTrainerRules
from hubert_lightning.training.summed_loss import SummedLossModule
from hubert_lightning.training.trainer import Trainer


def find_task(name: str) -> type["Task"]:
    if not isinstance(name, str):
        raise UserError("A task is a name or a class path. Its options are the settings under `model`.")
    return find_class(name, Task, TASKS, "task")  # type: ignore[type-abstract]


class Task(SummedLossModule, ABC):
    """A way of training. The arguments of `__init__` are its settings under `model`, and every checkpoint stores them.

    This class builds, saves and restores the network, and answers what `hubert run` asks before anything runs.
    `SummedLossModule` makes the updates. A new pre-training objective starts best from `SelfSupervised`.
    """

    data_class: ClassVar[type[PackedData]]
    """Its DataModule, which also says whether labels are needed."""
    sees_masked_frames: ClassVar[bool] = False
    """Whether the front end is to compute the masked frames too. HuBERT spares that work."""
    evaluation_settings: ClassVar[tuple[str, ...]] = ()
    """Those of its settings that `hubert validate`, `test` and `predict` accept."""
    stored_settings: ClassVar[tuple[str, ...]] = ("encoder", "init_from", "optimizer", "scheduler", "weight_decay")
    """Those that a checkpoint's network and optimiser have fixed."""
    network: Any
    """Has an `encoder`. It is built late, because its outputs depend on the data or the checkpoint."""

    def __init__(self, clip_norm: float | None, compile: bool | None, recompute: bool = False) -> None:
        super().__init__(clip_norm)
        require_hooks_passed_on(type(self))
        self.compiles, self.recomputes = compile, recompute
        self.network = None
        self.save_hyperparameters()
        self.settings = plain_arguments(self.hparams)

    @abstractmethod
    def build(self) -> None:
        """Make a fresh network for the data."""

    @abstractmethod
    def rebuild(self, stored: dict[str, Any]) -> None:
        """Make the network that a checkpoint's `description` tells of, ready for its weights."""

    @abstractmethod
    def encoder_shape(self, start: Any) -> Any:
        """The configuration of the encoder that it trains, given that of any model that it starts from."""

    @property
    def description(self) -> dict[str, Any]:
        """What a checkpoint must say, beside the settings and the encoder's shape, to need no other file."""
        return {}

    def check(self, encoder: Any, data: dict[str, Any], label_sets: int, max_steps: int) -> None:
        """Raise a UserError if its settings cannot work with these. A run calls it before its first stage."""

    def idle_settings(self) -> dict[str, str]:
        """Those of its settings that do nothing given the others, each with the reason. Their flags are refused."""
        return {}

    def why_overruled(self, name: str, value: Any) -> str:
        """Why the encoder has this value, and not the one under `model.encoder`."""
        return f"the model that training starts from has {name}={value}"

    def codebook_layers(self, encoder: Any) -> list[int]:
        """The layers for which it learns codebooks of its own."""
        return []

    def plan_epochs(self, trainer: Any, data: Any) -> None:
        """Called before fitting, to set `epoch_steps` or whatever else follows from the run's length."""

    def work(self, batch: Any) -> tuple[float, float]:
        """A training pass's seconds of audio and floating-point operations."""
        return sum(batch.pack.num_samples) / SAMPLE_RATE, training_flops(self.network.encoder, batch.pack)

    def trial_loss(self, batch: Any) -> Tensor:
        """The loss in whichever phase of training takes the most memory."""
        return self.sums(batch)["loss"]

    def predict_step(self, batch: Any, batch_idx: int) -> dict[str, str]:
        raise UserError(f"The task {self.name} predicts nothing. For units, use `hubert cluster` and `hubert units`.")

    @property
    def name(self) -> str:
        return class_path(type(self), TASKS)

    @property
    def input_spec(self) -> InputSpec:
        return self.network.encoder.input_spec._replace(computes_masked=self.sees_masked_frames)

    @property
    def data(self) -> Any:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def overruled(self, encoder: Any) -> dict[str, str]:
        """The settings under `encoder` that the real one does not have, each with the reason."""
        reasons = {}
        for name, value in self.settings["encoder"].items():
            if value != (real := getattr(encoder, name)):
                reasons[f"encoder.{name}"] = self.why_overruled(name, real)
        return reasons

    def serve_data(self) -> None:
        """Tell the DataModule what the network reads, so that no setting has to repeat it."""
        self.data.serve(self.input_spec)

    def prepare_layers(self, room: Room | None, compile: bool = True) -> None:
        """Compile and recompute as the settings say. On a GPU, the passes that fit `room` are replayed as graphs."""
        wanted = switch.is_gpu(self.device) if self.compiles is None else self.compiles
        self.network.encoder.runner = LayerRunner(self.recomputes, compile and wanted, room)

    def release_layers(self) -> None:
        """Graphs hold much memory, and read the weights from where those were when they were recorded."""
        self.network.encoder.runner = LayerRunner()

    def configure_callbacks(self) -> list[Callback]:
        return [] if isinstance(self.trainer, Trainer) else [StockTrainerRules()]

    def configure_model(self) -> None:
        if not self.is_attached:
            return
        if not isinstance(self.data, self.data_class):
            raise UserError(f"{type(self).__name__} takes its data as `datamodule={self.data_class.__name__}(...)`.")
        if self.network is None and self.trainer.state.fn == "fit" and not getattr(self.trainer, "resumes", False):
            torch.manual_seed(self.data.seed)
            self.build()
            self._require_built_as_asked()
        if self.network is not None:
            self.serve_data()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # Whatever is not plain would be pickled, and the file could not be opened safely.
        for name in {"hyper_parameters", "datamodule_hyper_parameters"} & set(checkpoint):
            checkpoint[name] = plain(checkpoint[name])
        for name in {"optimizer_states", "lr_schedulers"} & set(checkpoint):
            checkpoint[name] = without_numpy(checkpoint[name])
        checkpoint[SECTION] = {
            "format": "model",
            "version": FORMAT_VERSION,
            "task": self.name,
            "encoder": asdict(self.network.encoder.config),
            **self.description,
            "batches": self.data.batch_settings,
            "settings": self._deciding_settings(),
            "skips": self.skips.tolist(),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint[SECTION]
        continues = self.is_attached and getattr(self.trainer, "continues_folder", False)
        if fits := self.is_attached and self.trainer.state.fn == "fit":
            if "optimizer_states" not in checkpoint:
                raise UserError(
                    "That checkpoint has no optimiser state. To start from its weights, use model.init_from."
                )
            self.skips = torch.tensor(stored["skips"])
        if continues:
            self._require_unchanged(stored)
        else:
            require_as_stored(self, stored, restores_optimizer=fits)
        self.rebuild(stored)
        if self.is_attached:
            self.serve_data()
            if self.trainer.precision == "64-true":  # Lightning would convert only after loading into float32
                self.double()

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, strict: bool = True, **settings: Any
    ) -> Self:
        """The task with its trained network, on the CPU by default. The path may be a fit's or a run's folder too.

        Lightning's own would import whatever the file names.
        """
        checkpoint = read_checkpoint(require_checkpoint(Path(checkpoint_path)), mapped=False)
        stored, kind = checkpoint[SECTION], cls
        if stored["task"] != class_path(cls, TASKS):
            trained_by = find_task(stored["task"])
            if not (issubclass(trained_by, cls) or issubclass(cls, trained_by)):
                raise UserError(f"{checkpoint_path} was trained by {trained_by.__name__}. Load it with that class.")
            kind = trained_by if issubclass(trained_by, cls) else cls
        task = from_settings(kind, stored["settings"]["model"], settings)
        task.on_load_checkpoint(checkpoint)
        task.load_state_dict(checkpoint["state_dict"], strict=strict, assign=True)
        return task.to(map_location or "cpu")

    def _require_built_as_asked(self) -> None:
        """Whatever is not at its default was asked for, be it in a file."""
        encoder = self.network.encoder.config
        asked, usual = self.settings["encoder"], default_settings(type(self)).get("encoder", self.settings["encoder"])
        for name, reason in self.overruled(encoder).items():
            if asked[name.removeprefix("encoder.")] != usual[name.removeprefix("encoder.")]:
                raise UserError(f"model.{name} would do nothing, since {reason}. Leave it out.")
        self.check(encoder, self.data.batch_settings, self.data.label_sets, self.trainer.max_steps)

    def _require_unchanged(self, stored: dict[str, Any]) -> None:
        then = {"task": stored["task"]} | stored["settings"]
        now: dict[str, Any] = {"task": self.name, **self._deciding_settings()}
        if stored["encoder"].items() <= now["model"]["encoder"].items():  # as config.yaml has it
            now["model"]["encoder"] = now["model"]["encoder"] | then["model"]["encoder"]
        require_same_settings(self.trainer.default_root_dir, then, now)

    def _deciding_settings(self) -> dict[str, Any]:
        trainer = {name: getattr(self.trainer, name) for name in TRAINER_SETTINGS}
        return {"model": deciding("model", self.settings), "data": self.data.settings, "trainer": trainer}

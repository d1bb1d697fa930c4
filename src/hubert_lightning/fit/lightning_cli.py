"""`hubert fit`, `validate`, `test` and `predict`."""

import copy
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning import Callback
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback

from hubert_lightning.errors import UserError
from hubert_lightning.fit.arguments import Arguments, read_arguments
from hubert_lightning.fit.idle import idle_settings, refuse_idle
from hubert_lightning.settings.reading import one_line_errors
from hubert_lightning.system.files import write_text
from hubert_lightning.tasks import DEFAULT_TASK, TASKS
from hubert_lightning.tasks.base import find_task
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.training.predictions import PredictionWriter
from hubert_lightning.training.trainer import DEFAULT_FOLDER, Trainer
from hubert_lightning.training.wandb_run import trial_id
from hubert_lightning.training.wandb_trial import Trial, trial_folder

EPILOG = (
    "--optimizer and --lr_scheduler stand for --model.optimizer and --model.scheduler, as in --optimizer=SGD "
    "--optimizer.momentum=0.9. --import MODULE or FILE.py allows a checkpoint to name the classes there."
)
# Lightning's advice on these does not apply: worker counts and lengths are chosen, and the weights are ours.
NOISE = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*infer the batch indices",
    ".*`srun` command is available",
    r"Found \d+ module\(s\) in eval mode",  # a frozen ResNet
    "Grad strides do not match bucket view",
)


def run_lightning(command: str, arguments: list[str]) -> None:
    _run(command, read_arguments(command, arguments))


def fit(settings: dict[str, Any]) -> None:
    """As `hubert fit` with a file of these settings."""
    _run("fit", Arguments({"task": DEFAULT_TASK} | settings, words=[], flags=[]))


def _run(command: str, arguments: Arguments) -> None:
    for message in NOISE:
        warnings.filterwarnings("ignore", message)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with one_line_errors():
        _Cli(command, arguments)


class _SaveConfig(SaveConfigCallback):
    """Written once the checkpoint has accepted the settings. Lightning's own refuses every restart."""

    def setup(self, *_: Any, **__: Any) -> None:
        pass

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            ran = self.config.clone()
            ran.trainer.precision = trainer.precision
            if "encoder" in ran.model:  # `init_from` may have decided it
                ran.model.encoder = Namespace(**asdict(pl_module.network.encoder.config))
            write_text(trainer.folder / self.config_filename, self.parser.dump(ran))


class _RefuseIdleFlags(Callback):
    """Once the network is known. A file may hold settings for other models too, but a flag is meant for this one."""

    def __init__(self, flags: list[str], command: str, settings: dict[str, Any]) -> None:
        self.flags, self.command, self.settings = flags, command, settings

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.continues_folder:
            refuse_idle(
                self.flags, idle_settings(self.command, self.settings, pl_module, pl_module.network.encoder.config)
            )

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self.on_fit_start(trainer, pl_module)

    on_validation_start = on_predict_start = on_test_start


class _Cli(LightningCLI):
    """It overrides two of Lightning's private methods, which is one reason why its version is pinned."""

    def __init__(self, command: str, arguments: Arguments) -> None:
        self.command, self.arguments = command, arguments
        self.flags, self.as_json = arguments.flags, arguments.as_json
        task = find_task(arguments.settings["task"])
        super().__init__(
            task,
            task.data_class,
            args=[command, *arguments.words],
            trainer_class=Trainer,
            trainer_defaults={"callbacks": [PredictionWriter(arguments.as_json)]},
            save_config_callback=_SaveConfig,
            seed_everything_default=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": "hubert", "exit_on_error": False},
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """A parser takes a tenth of a second to build, so the other commands get none."""
        return {self.command: LightningCLI.subcommands()[self.command]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--task", default=DEFAULT_TASK, help=f"What to train: {', '.join(TASKS)}, or a class path.")
        parser.epilog = EPILOG

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        settings = {"subcommand": self.command, self.command: copy.deepcopy(self.arguments.settings)}
        self.config = parser.parse_args(args, namespace=parser.parse_object(settings))

    def before_instantiate_classes(self) -> None:
        config = self.config[self.config.subcommand]
        if config.seed_everything is not False:
            if "data.seed" in self.flags and config.data.seed != config.seed_everything:
                raise UserError("--seed_everything would take the place of --data.seed. Give one of them.")
            config.data.seed = config.seed_everything
        if self.subcommand == "fit" and trial_id() and Trial.prefix is None:  # a run's stage is there already
            config.trainer.default_root_dir = str(trial_folder(Path(config.trainer.default_root_dir)))
        if self.subcommand != "fit" and config.trainer.default_root_dir == DEFAULT_FOLDER and not config.trainer.logger:
            config.trainer.logger = False  # that folder's metrics belong to whatever was trained there

    def _run_subcommand(self, subcommand: str) -> None:
        config = self.config[subcommand]
        self.trainer.callbacks.append(_RefuseIdleFlags(self.flags, subcommand, config.as_dict()))  # type: ignore[attr-defined]
        if self.as_json and "verbose" in config:
            self.config_init[subcommand].verbose = False
        super()._run_subcommand(subcommand)
        if self.as_json and self.trainer.is_global_zero and subcommand != "predict":
            scores = {name: float(value) for name, value in self.trainer.callback_metrics.items()}
            rows = read_metrics(Path(self.trainer.default_root_dir)) if subcommand == "fit" else []
            print(json.dumps({name: value for row in rows for name, value in row.items()} | scores))

    def _parse_ckpt_path(self) -> None:
        """Lightning would let the checkpoint's settings override the command line."""

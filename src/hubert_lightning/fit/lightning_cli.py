"""`hubert fit`, `validate`, `test` and `predict`."""

import argparse
import copy
import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from lightning import Callback
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, SaveConfigCallback

from hubert_lightning.checkpoint.format import SECTION, find_checkpoint, read_checkpoint
from hubert_lightning.data.packed import PackedData
from hubert_lightning.data.shuffled import FrameData
from hubert_lightning.data.transcripts import TranscriptData
from hubert_lightning.data.units import UnitData
from hubert_lightning.errors import UserError
from hubert_lightning.settings.reading import find_settings, one_line_errors, read_settings
from hubert_lightning.system.files import write_text
from hubert_lightning.tasks.autoencoding import Autoencoding
from hubert_lightning.tasks.base import Task
from hubert_lightning.tasks.idle import idle_settings, refuse_idle
from hubert_lightning.tasks.masked_prediction import MaskedPrediction
from hubert_lightning.tasks.recognition import Recognition
from hubert_lightning.training.predictions import PredictionWriter
from hubert_lightning.training.tracking import read_metrics
from hubert_lightning.training.trainer import DEFAULT_FOLDER, Trainer

TASKS: dict[str, tuple[type[Task], type[PackedData]]] = {
    MaskedPrediction.name: (MaskedPrediction, UnitData),
    Recognition.name: (Recognition, TranscriptData),
    Autoencoding.name: (Autoencoding, FrameData),
}

# Lightning's advice on these does not apply: worker counts and lengths are chosen, and the weights are ours.
NOISE = (
    ".*does not have many workers",
    ".*LeafSpec",
    ".*infer the batch indices",
    ".*args parameter is intended",
    ".*`srun` command is available",
    r"Found \d+ module\(s\) in eval mode",  # a frozen ResNet
    "Grad strides do not match bucket view",
)


def run_lightning(command: str, arguments: list[str]) -> None:
    for message in NOISE:
        warnings.filterwarnings("ignore", message)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # The task decides which options exist, so it is found first: in the arguments, a config or the checkpoint.
    scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    scout.add_argument("--task")
    scout.add_argument("--ckpt_path")
    scout.add_argument("-c", "--config", action="append", default=[])
    found, _ = scout.parse_known_args(arguments)
    as_json, arguments = "--json" in arguments, [word for word in arguments if word != "--json"]
    flags = [word[2:].partition("=")[0].rstrip("+") for word in arguments if word.startswith("--")]
    configs = {name: _read_config(name) for name in found.config}
    chosen = {name: config[name] for config in configs.values() for name in ("task", "ckpt_path") if config.get(name)}
    chosen |= {name: value for name, value in vars(found).items() if value}
    arguments = [
        _with_config_read(before, word, configs) for before, word in zip(["", *arguments], arguments, strict=False)
    ]

    if chosen.get("ckpt_path", "last") != "last":
        if not (path := find_checkpoint(Path(chosen["ckpt_path"]))):
            raise UserError(
                f"--ckpt_path: {chosen['ckpt_path']} is not a checkpoint, or a folder with a finished model."
            )
        stored = read_checkpoint(path)[SECTION]
        chosen.setdefault("task", stored["task"])
        # The checkpoint's settings come first, so that the command line still has the last word.
        inherited = {"model": stored["settings"]["model"], "data": stored["batches"]}
        arguments = [f"--config={json.dumps(inherited)}", *arguments, f"--ckpt_path={path}"]
    elif command != "fit" and not any(
        word in ("-h", "--help") or word.startswith("--print_config") for word in arguments
    ):
        raise UserError(f"Name the model to {command} with --ckpt_path: a checkpoint, or the folder of a run or a fit.")
    task = chosen.get("task", MaskedPrediction.name)
    with one_line_errors():
        _Cli(task, [command, *arguments], flags, as_json)


def _read_config(given: str) -> dict[str, Any]:
    """JSON, a YAML file, or the name of a model size or a fine-tuning preset."""
    return json.loads(given) if given[:1] == "{" else read_settings(find_settings(given, ("models", "finetune")))


def _with_config_read(before: str, word: str, configs: dict[str, Any]) -> str:
    """Hand a config over as JSON, so that every YAML file goes through the one reader."""
    if before in ("-c", "--config"):
        return json.dumps(configs[word])
    return f"--config={json.dumps(configs[word[9:]])}" if word.startswith("--config=") else word


def task_classes(task: str) -> tuple[type[Task], type[PackedData]]:
    if task not in TASKS:
        raise UserError(f"There is no task {task}. Choose from: {', '.join(TASKS)}.")
    return TASKS[task]


def parse_fit_settings(settings: dict[str, Any], place: object) -> Namespace:
    """Check names and types, and fill in the defaults, without opening any data."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--task", default=MaskedPrediction.name)
    model, data = task_classes(settings.get("task", MaskedPrediction.name))
    for key, kind in {"model": model, "data": data, "trainer": Trainer}.items():
        parser.add_class_arguments(kind, key)
    with one_line_errors(place):
        parsed = parser.parse_object(copy.deepcopy(settings))
    task_of(parsed)  # lets its settings check their own ranges
    return parsed


def task_of(parsed: Namespace) -> Task:
    """With no network yet."""
    alone = ArgumentParser()
    alone.add_class_arguments(task_classes(parsed.task)[0], "model")
    return alone.instantiate_classes(Namespace(model=parsed.model.clone())).model


class _SaveConfig(SaveConfigCallback):
    """Written once the checkpoint has accepted the settings. Lightning's own refuses every restart."""

    def setup(self, *_: Any, **__: Any) -> None:
        pass

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.is_global_zero:
            ran = self.config.clone()
            ran.trainer.precision = trainer.precision
            ran.model.encoder = Namespace(**asdict(pl_module.network.encoder.config))  # `init_from` may have decided it
            write_text(trainer.folder / self.config_filename, self.parser.dump(ran))


class _RefuseIdleFlags(Callback):
    """Once the network is known. A file may hold settings for other models too, but a flag is meant for this one."""

    def __init__(self, flags: list[str], command: str, settings: dict[str, Any]) -> None:
        self.flags, self.command, self.settings = flags, command, settings

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not trainer.continues_folder:
            refuse_idle(self.flags, idle_settings(self.command, self.settings, pl_module.network.encoder.config))

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self.on_fit_start(trainer, pl_module)

    on_validation_start = on_predict_start = on_test_start


class _Cli(LightningCLI):
    def __init__(self, task: str, arguments: list[str], flags: list[str], as_json: bool) -> None:
        self.task, self.flags, self.as_json = task, flags, as_json
        super().__init__(
            *task_classes(task),
            args=arguments,
            trainer_class=Trainer,
            trainer_defaults={"callbacks": [PredictionWriter(as_json)]},
            save_config_callback=_SaveConfig,
            seed_everything_default=False,
            auto_configure_optimizers=False,
            parser_kwargs={"prog": "hubert", "exit_on_error": False},
        )

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--task", default=self.task, choices=list(TASKS), help="What to train.")

    def before_instantiate_classes(self) -> None:
        config = self.config[self.config.subcommand]
        if config.seed_everything is not False:
            if "data.seed" in self.flags and config.data.seed != config.seed_everything:
                raise UserError("--seed_everything would take the place of --data.seed. Give one of them.")
            config.data.seed = config.seed_everything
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

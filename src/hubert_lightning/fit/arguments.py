"""What `hubert fit` must know before LightningCLI can parse the rest: the task decides which options exist."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubert_lightning.checkpoint.format import SECTION, find_checkpoint, read_checkpoint
from hubert_lightning.errors import UserError
from hubert_lightning.fit.parsing import size_for_task
from hubert_lightning.settings.classes import import_named
from hubert_lightning.settings.reading import SHIPPED, find_settings, merged, parse_overrides, read_settings
from hubert_lightning.tasks import DEFAULT_TASK
from hubert_lightning.tasks.base import find_task
from hubert_lightning.tasks.stored import usable_settings

# LightningCLI's own names for these, as flags or at the top of a file.
ALIASES = {"optimizer": "model.optimizer", "lr_scheduler": "model.scheduler"}
# Each may have options, and jsonargparse would not join a flag for those to the class that a file has chosen.
CHOICES = ("model.encoder.frontend", "model.encoder.mixing", *ALIASES.values())


@dataclass(frozen=True)
class Arguments:
    settings: dict[str, Any]
    """The checkpoint's, then each file's in turn. They name the task."""
    words: list[str]
    """The flags that are left for LightningCLI. They have the last word."""
    flags: list[str]
    """The dotted names of all that were given."""
    as_json: bool = False


def read_arguments(command: str, arguments: list[str]) -> Arguments:
    scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    scout.add_argument("--task")
    scout.add_argument("--ckpt_path")
    scout.add_argument("--json", action="store_true")
    scout.add_argument("-c", "--config", action="append", default=[])
    found, words = scout.parse_known_args(arguments)
    words = [_spelled_out(word) for word in words]
    flags = [word[2:].partition("=")[0].rstrip("+") for word in words if word.startswith("--")]
    choices, words = _choices_apart(words)
    own = {name: value for name, value in (("task", found.task), ("ckpt_path", found.ckpt_path)) if value}
    import_named([own, choices])
    configs = {given: _read_config(given) for given in found.config}
    task = merged({"task": DEFAULT_TASK}, *configs.values(), own)["task"]
    for given in configs:
        if given in _shipped_sizes() and not Path(given).is_file():
            configs[given] = size_for_task(configs[given], task)
    settings = merged(*(configs[given] for given in found.config), own)

    if (settings.get("ckpt_path") or "last") != "last":
        settings = _on_checkpoint(settings)
    elif command != "fit" and not any(word in ("-h", "--help") or word.startswith("--print_config") for word in words):
        raise UserError(f"Name the model to {command} with --ckpt_path: a checkpoint, or the folder of a run or a fit.")
    return Arguments(merged({"task": DEFAULT_TASK}, settings, choices), words, flags, found.json)


def _read_config(given: str) -> dict[str, Any]:
    """JSON, a YAML file, or the name of a model size or a fine-tuning preset."""
    path = None if given.startswith("{") else find_settings(given, ("models", "finetune"))
    settings = read_settings(path) if path else json.loads(given)
    for alias, name in ALIASES.items():
        if alias in settings:
            settings = merged(settings, {"model": {name.removeprefix("model."): settings[alias]}})
            del settings[alias]
    import_named(settings, path.parent if path else Path())
    return settings


def _shipped_sizes() -> list[str]:
    return [path.stem for path in SHIPPED.glob("models/*.yaml")]


def _spelled_out(word: str) -> str:
    """`--optimizer.lr=0.1` is `--model.optimizer.init_args.lr=0.1`."""
    name, equals, value = word[2:].partition("=")
    first, dot, rest = name.partition(".")
    name = ALIASES.get(first, first) + dot + rest
    for choice in CHOICES:
        option = name.removeprefix(f"{choice}.")
        if option != name and option.partition(".")[0] not in ("class_path", "init_args"):
            name = f"{choice}.init_args.{option}"
    return f"--{name}{equals}{value}" if word.startswith("--") else word


def _choices_apart(words: list[str]) -> tuple[dict[str, Any], list[str]]:
    chosen, others, remaining = [], [], iter(words)
    for word in remaining:
        name = word.partition("=")[0]
        if any(f"{name}.".startswith(f"--{choice}.") for choice in CHOICES):
            chosen += [word] if "=" in word else [word, next(remaining, "--")]
        else:
            others.append(word)
    return parse_overrides(chosen), others


def _on_checkpoint(settings: dict[str, Any]) -> dict[str, Any]:
    """Its settings serve as the defaults. The classes that it names must have been imported by the user."""
    if not (path := find_checkpoint(Path(settings["ckpt_path"]))):
        raise UserError(f"--ckpt_path: {settings['ckpt_path']} is not a checkpoint, or a folder with a finished model.")
    stored = read_checkpoint(path)[SECTION]
    task = settings.get("task") or stored["task"]
    kind = find_task(task)
    model, data = (
        usable_settings(kind, stored["settings"]["model"]),
        usable_settings(kind.data_class, stored["batches"]),
    )
    return merged({"model": model, "data": data}, settings, {"task": task, "ckpt_path": str(path)})

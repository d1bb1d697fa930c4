"""From the settings that a checkpoint stores back to a task."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import numpy as np
from jsonargparse import ArgumentParser

from hubert_lightning.errors import UserError
from hubert_lightning.settings.classes import name_of, plain, require_no_class_within, require_plain_choice
from hubert_lightning.settings.reading import leaves, merged, one_line_errors

Kind = TypeVar("Kind")

CHOICES = ("optimizer", "scheduler", "encoder.frontend", "encoder.mixing")
OPTIMIZER_SETTINGS = ("optimizer", "scheduler", "weight_decay")


def default_settings(kind: type) -> dict[str, Any]:
    return plain(_parser(kind).get_defaults().model.as_dict())


def usable_settings(kind: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that a task or a DataModule takes, since it may fix some of its parent's. None can cause an import."""
    defaults = default_settings(kind)
    settings = {name: value for name, value in stored.items() if name in defaults}
    _require_harmless(settings, defaults, "")
    return settings


def _require_harmless(settings: Mapping[str, Any], defaults: Mapping[str, Any], prefix: str) -> None:
    require_no_class_within(dict.fromkeys(settings), f"The checkpoint's {prefix.rstrip('.') or 'model'}")
    for key, value in settings.items():
        name, place = f"{prefix}{key}", f"The checkpoint's {prefix}{key}"
        if value is None or name == "init_from":
            continue
        if name in CHOICES:
            require_plain_choice(value, place)
        elif isinstance(defaults.get(key), dict):
            if not isinstance(value, dict) or "class_path" in value:  # jsonargparse would take text for a file's name
                require_no_class_within(value, place)
                raise UserError(f"{place} should hold settings. The file is damaged.")
            _require_harmless(value, defaults[key], f"{name}.")
        else:
            require_no_class_within(value, place)


def from_settings(kind: type[Kind], stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Kind:
    parser = _parser(kind)  # type: ignore[arg-type]
    with one_line_errors():
        parsed = parser.parse_object({"model": merged(usable_settings(kind, stored), plain(changes))})
        return parser.instantiate_classes(parsed).model


def require_as_stored(task: Any, checkpoint: Mapping[str, Any], restores_optimizer: bool) -> None:
    """A task may repeat what a checkpoint's section has fixed, or leave it at the default."""
    fixed = [name for name in task.stored_settings if restores_optimizer or name not in OPTIMIZER_SETTINGS]
    for name in ("optimizer", "scheduler") if restores_optimizer else ():
        then, now = checkpoint["settings"]["model"].get(name), task.settings.get(name)
        if then and _bare_name(then) != _bare_name(now or "none"):
            raise UserError(
                f"model.{name} must be {name_of(then)}, since the checkpoint has its own. "
                "To train with another, give the checkpoint as model.init_from."
            )
    stored, real = leaves(checkpoint["settings"]["model"]), leaves(checkpoint["encoder"], "encoder.")
    usual = leaves(default_settings(type(task)))
    for name, value in leaves(task.settings).items():
        is_fixed = any(name == each or name.startswith(f"{each}.") for each in fixed)
        if is_fixed and value not in (usual.get(name), stored.get(name), real.get(name)):
            raise UserError(
                f"model.{name} would do nothing, since the checkpoint has its own. Leave it out, "
                "or to train with it, give the checkpoint as model.init_from."
            )


def without_numpy(state: Any) -> Any:
    """A rate that NumPy has computed is one of its objects, and stays one through an optimiser and a scheduler."""
    if type(state) is dict:
        return {name: without_numpy(value) for name, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(without_numpy, state))
    return state.item() if isinstance(state, np.generic) else state


def _bare_name(choice: Any) -> str:
    return name_of(choice).rpartition(".")[2]


@cache
def _parser(kind: type) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "model", fail_untyped=False)
    return parser

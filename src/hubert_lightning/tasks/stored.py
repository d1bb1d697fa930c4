"""From the settings that a checkpoint stores back to a task."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from jsonargparse import ArgumentParser

from hubert_lightning.errors import UserError
from hubert_lightning.settings.classes import class_paths, plain, require_imported
from hubert_lightning.settings.reading import leaves, merged, one_line_errors

Kind = TypeVar("Kind")


def default_settings(kind: type) -> dict[str, Any]:
    return plain(_parser(kind).get_defaults().model.as_dict())


def usable_settings(kind: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the class takes, since it may fix some of its parent's. jsonargparse would import any class named."""
    known = default_settings(kind)
    settings = {name: value for name, value in stored.items() if name in known}
    for path in class_paths(
        {name: value for name, value in settings.items() if name not in ("optimizer", "scheduler")}
    ):
        require_imported(path)
    return settings


def from_settings(kind: type[Kind], stored: Mapping[str, Any], changes: Mapping[str, Any]) -> Kind:
    parser = _parser(kind)  # type: ignore[arg-type]
    with one_line_errors():
        parsed = parser.parse_object({"model": merged(usable_settings(kind, stored), plain(changes))})
        return parser.instantiate_classes(parsed).model


def require_as_stored(task: Any, checkpoint: Mapping[str, Any]) -> None:
    """A task may repeat what a checkpoint's section has fixed, or leave it at the default."""
    stored, real = leaves(checkpoint["settings"]["model"]), leaves(checkpoint["encoder"], "encoder.")
    usual = leaves(default_settings(type(task)))
    for name, value in leaves(task.settings).items():
        is_fixed = any(name == each or name.startswith(f"{each}.") for each in task.stored_settings)
        if is_fixed and value not in (usual.get(name), stored.get(name), real.get(name)):
            raise UserError(
                f"model.{name} would do nothing, since the checkpoint has its own. Leave it out, "
                "or to train with it, give the checkpoint as model.init_from."
            )


@cache
def _parser(kind: type) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "model", fail_untyped=False)
    return parser

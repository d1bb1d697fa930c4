"""Choosing a class by a short name or a class path, at every seam: tasks, layers, front ends, features and so on.

Importing a module runs its code. So `find_class` imports nothing from outside this package, whatever a checkpoint or a
codebook names. Only `import_code` does, and it is given nothing but the user's own words.
"""

import dataclasses
import importlib
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import yaml
from jsonargparse import ArgumentParser

from hubert_lightning.errors import UserError
from hubert_lightning.settings.reading import one_line_errors

Choice = str | dict[str, Any]
"""A short name, a class path such as `mine.Mine`, or `{class_path: either of those, init_args: its options}`."""

CHOICE_SETTINGS = ("task", "mixing", "frontend", "optimizer", "scheduler", "features", "quantizer")
FILE_SUFFIXES = ("ckpt", "pt", "pth", "bin", "safetensors")
# Ranks, stages and SLURM jobs learn from these what the user has had imported, and from which folders.
MODULES_VARIABLE, FOLDERS_VARIABLE = "HUBERT_IMPORT", "HUBERT_IMPORT_PATH"

Base = TypeVar("Base")


def name_of(choice: Choice) -> str:
    if isinstance(choice, str):
        return choice
    is_choice = isinstance(choice, dict) and set(choice) <= {"class_path", "init_args"}
    if not (is_choice and isinstance(choice.get("class_path"), str) and isinstance(choice.get("init_args", {}), dict)):
        raise UserError(f"{choice} names no class. Give a name, or a class_path with its options under init_args.")
    return choice["class_path"]


def options_of(choice: Choice) -> dict[str, Any]:
    return {} if isinstance(choice, str) else dict(choice.get("init_args", {}))


def is_class_path(name: str) -> bool:
    """`mine.Mine` is one. A short name, a file and `model.ckpt` are not."""
    parts = name.split(".")
    looks_like_one = len(parts) > 1 and all(part.isidentifier() for part in parts)
    return looks_like_one and parts[-1] not in FILE_SUFFIXES and not Path(name).exists()


def class_path(kind: type, built_in: Mapping[str, str] | None = None) -> str:
    """Its short name, if it has one."""
    path = f"{kind.__module__}.{kind.__qualname__}"
    return next((name for name, own in (built_in or {}).items() if own == path), path)


def find_class(choice: Choice, base: type[Base], built_in: Mapping[str, str], seam: str) -> type[Base]:
    """`built_in` has our own classes' paths by their short names, and `seam` says in messages what is chosen."""
    name = name_of(choice)
    if name in built_in:
        return pkgutil.resolve_name(built_in[name])
    module, _, attribute = name.rpartition(".")
    if not module:
        raise UserError(f"There is no {seam} {name}. Choose from {', '.join(built_in)}, or give a class path.")
    require_imported(name)
    homes = [module, *_listed(MODULES_VARIABLE)] if module == "__main__" else [module]
    members = [vars(sys.modules[home]) for home in homes if home in sys.modules]  # `getattr` may import, if lazy
    found = next((each[attribute] for each in members if attribute in each), None)
    if found is None and module == "__main__":
        raise UserError(
            f"This needs the class {attribute} of the script that trained the model. Add `--import SCRIPT.py`, which "
            f"runs all that is not under `if __name__ == '__main__'`. From Python, import {attribute} by name first."
        )
    if found is None:
        raise UserError(f"{module} has no class {attribute}. Check the name of the {seam}.")
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{name} cannot be the {seam}, as it is not a subclass of {base.__name__}.")
    return found


def require_imported(path: str) -> None:
    module = path.rpartition(".")[0]
    if module not in sys.modules:
        raise UserError(
            f"This needs the class {path} from outside hubert-lightning, and importing that would run its code. "
            f"If you trust it, add `--import {module}` or `--import FILE.py`. From Python, import {module} first."
        )


def require_no_class_within(value: Any, place: str) -> None:
    """jsonargparse builds any class that it finds in a setting, also in text that it can read as YAML."""
    if isinstance(value, str):
        with suppress(yaml.YAMLError):
            if isinstance(yaml.safe_load(value), dict | list):
                raise UserError(f"{place} holds settings written as text, which could name a class. It is not used.")
    elif isinstance(value, Mapping):
        if any("class_path" in str(key) for key in value):
            raise UserError(f"{place} names the class {value.get('class_path')}, where only plain values may stand.")
        require_no_class_within(list(value.values()), place)
    elif isinstance(value, list | tuple):
        for each in value:
            require_no_class_within(each, place)


def require_plain_choice(choice: Choice, place: str) -> None:
    """Of one that a file stores. jsonargparse would read a name that is a file, too."""
    if not re.fullmatch(r"[\w.<>-]+", name_of(choice)) or Path(name_of(choice)).is_file():
        raise UserError(f"{place} is {name_of(choice)}, which is a file or is not a name. It is not used.")
    require_no_class_within(options_of(choice), place)


def classes_in(module: ModuleType, base: type) -> dict[str, str]:
    """A library's classes by their bare names, as `built_in`."""
    names = [name for name, each in vars(module).items() if isinstance(each, type) and issubclass(each, base)]
    return {name: f"{module.__name__}.{name}" for name in names if name != base.__name__ and name[0] != "_"}


def construct(kind: type[Base], choice: Choice, *arguments: Any) -> Base:
    """For a library's class, which checks its own options."""
    try:
        return kind(*arguments, **options_of(choice))
    except (TypeError, ValueError) as error:
        raise UserError(f"{name_of(choice)} refuses its options: {error}") from None


def checked_options(kind: type, choice: Choice, given: tuple[str, ...] = ()) -> dict[str, Any]:
    """A choice's options with the defaults filled in, refusing unknown names and wrong types. We pass `given`.

    Options are stored, so an argument whose default is not plain data is no option.
    """
    parameters = inspect.signature(kind).parameters
    fixed = {
        name for name, each in parameters.items() if each.default is not each.empty and not _is_plain(each.default)
    }
    fixed |= {*given, *(name for name in parameters if name.startswith("_"))}
    if not options_of(choice) and set(parameters) <= fixed:
        return {}
    require_no_class_within(options_of(choice), f"An option of {name_of(choice)}")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, skip=fixed & set(parameters), fail_untyped=False)
    with one_line_errors(f"The options of {name_of(choice)}"):
        options = parser.parse_object(options_of(choice)).as_dict()
    if not _is_plain(options):
        raise UserError(
            f"The options of {name_of(choice)} are stored, so they must be numbers, text or lists of those."
        )
    return plain(options)


def plain_arguments(hparams: MutableMapping[str, Any]) -> dict[str, Any]:
    """What Lightning's `save_hyperparameters` has gathered, made plain in place too, as checkpoints hold that."""
    hparams.update(plain(dict(hparams)))
    return {name: value for name, value in hparams.items() if not name.startswith("_")}


def with_options(name: str, options: Mapping[str, Any]) -> Choice:
    return {"class_path": name, "init_args": dict(options)} if options else name


def plain(value: Any) -> Any:
    """A setting as a checkpoint stores it, so that loading needs no pickle."""
    if isinstance(value, type):
        return class_path(value)
    if isinstance(value, partial) and isinstance(value.func, type) and not value.args:
        return with_options(class_path(value.func), plain(value.keywords))
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {name: plain(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Enum):
        return value.name
    if getattr(value, "shape", None) == ():  # a number of NumPy's or torch's
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    return f"<{getattr(value, '__name__', type(value).__name__)}>"  # it says what was given, and cannot be made again


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, bool | int | float | str)


def class_paths(settings: Any, name: str = "", within: str = "") -> Iterator[tuple[str, bool]]:
    """Every class path among nested settings, and whether it is chosen at a seam, as a callback is not."""
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            yield from class_paths(value, key, name)
    elif isinstance(settings, list):
        for value in settings:
            yield from class_paths(value, name, within)
    elif name in (*CHOICE_SETTINGS, "class_path") and isinstance(settings, str) and is_class_path(settings):
        yield settings, name != "class_path" or within in CHOICE_SETTINGS


def import_named(settings: Any, beside: Path = Path()) -> None:
    """Import the classes that the user's own settings name. `beside` is the folder of their file."""
    for path, is_at_seam in class_paths(settings):
        if is_at_seam:
            import_code(path.rpartition(".")[0], beside)
        else:  # jsonargparse imports it, in the one stage that needs it
            _search_for(path, beside)


def import_code(name: str, beside: Path = Path()) -> None:
    """Import a module or a .py file. A module that is not installed is sought in `beside` and the working directory."""
    if name.endswith(".py"):
        if not Path(name).is_file():
            raise UserError(f"{name} does not exist, so it cannot be imported.")
        name, beside = Path(name).stem, Path(name).parent
        wanted: Path | None = (beside / f"{name}.py").resolve()
    else:
        wanted = None
    _search_for(name, beside)
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # the user's module lacks one of its own imports
            raise
        raise UserError(
            f"There is no module {name}. Install it, run this in its folder, or add `--import FILE.py`."
        ) from None
    if wanted and Path(module.__file__ or "").resolve() != wanted:
        raise UserError(f"{wanted} has the name of another module, {module.__file__}. Rename the file.")
    _note(MODULES_VARIABLE, name)


def import_inherited() -> None:
    """What the process that started this one had imported, or what the user has put in the environment."""
    for folder in _listed(FOLDERS_VARIABLE):
        _search_in(folder)
    for name in _listed(MODULES_VARIABLE):
        import_code(name)


def import_variables() -> dict[str, str]:
    """For a job's script, since a site may pass no environment on."""
    return {name: os.environ[name] for name in (MODULES_VARIABLE, FOLDERS_VARIABLE) if name in os.environ}


def imported_files() -> list[Path]:
    modules = [sys.modules.get(name) for name in _listed(MODULES_VARIABLE)]
    return [Path(module.__file__) for module in modules if module and module.__file__]


def _search_for(module: str, beside: Path) -> None:
    """A job may not inherit PYTHONPATH, so a folder of that is noted too."""
    top = module.partition(".")[0]
    for folder in (beside, Path(), *map(Path, _listed("PYTHONPATH"))):
        if (folder / f"{top}.py").exists() or (folder / top).is_dir():
            _search_in(str(folder.resolve()))
            return


def _search_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that nothing there hides an installed package
        importlib.invalidate_caches()
    _note(FOLDERS_VARIABLE, folder)


def _listed(variable: str) -> list[str]:
    return [each for each in os.environ.get(variable, "").split(os.pathsep) if each]


def _note(variable: str, entry: str) -> None:
    if entry not in _listed(variable):
        os.environ[variable] = os.pathsep.join([*_listed(variable), entry])

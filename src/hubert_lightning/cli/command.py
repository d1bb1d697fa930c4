"""Calling a typed function from the command line, and printing what it returns."""

import argparse
import inspect
import json
import math
import types
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, NoReturn

import docstring_parser

from hubert_lightning.cli.output import show
from hubert_lightning.errors import UserError
from hubert_lightning.settings.classes import Choice, import_named
from hubert_lightning.settings.reading import build, merged, parse_overrides

HIDDEN = ("part", "overrides")
# A recipe's, which are given as its others are.
UNDOTTED_SETTINGS = ("--size", "--task", "--finetune", "--score", "--align", "--sweep", "--abx", "--probe")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def call(name: str, function: Callable[..., Any], positionals: int, arguments: list[str]) -> None:
    """Values are taken as typed, never as YAML, so a path such as `007` or `a: b` stays what it is."""
    parameters = inspect.signature(function).parameters
    docstring = docstring_parser.parse(function.__doc__)
    helps = {entry.arg_name: entry.description or "" for entry in docstring.params}
    parser = _Parser(f"hubert {name}", description=docstring.description, allow_abbrev=False)
    groups = [key for key, parameter in parameters.items() if is_dataclass(parameter.annotation)]
    for number, (key, parameter) in enumerate(parameters.items()):
        if key in groups:
            fields = ", ".join(f"--{key}.{field}" for field in parameter.annotation.__dataclass_fields__)
            parser.epilog = f"{fields}: {helps[key]}"
        elif key not in HIDDEN:
            _add_argument(parser, parameter, helps[key], is_positional=number < positionals)
    parser.add_argument("--import", metavar="MODULE", help="Allow files to name the classes of a module or a .py file.")
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")

    # Dotted options are settings. They are taken out first, or argparse would read their values as positionals.
    undotted = UNDOTTED_SETTINGS if "recipe" in parameters else ()
    names = [word.partition("=")[0] for word in arguments]
    dotted = {number for number, name in enumerate(names) if (name[:2] == "--" and "." in name) or name in undotted}
    dotted |= {number + 1 for number in dotted if "=" not in arguments[number]}
    values = vars(parser.parse_args([word for number, word in enumerate(arguments) if number not in dotted]))
    overrides = parse_overrides([word for number, word in enumerate(arguments) if number in dotted])
    values |= {
        key: build(parameters[key].annotation, overrides.pop(key), f"--{key}") for key in groups if key in overrides
    }
    for key, parameter in parameters.items():
        if parameter.annotation in (Choice, Choice | None):
            chosen = {key: values.get(key, parameter.default)}
            values |= merged(chosen, {key: overrides.pop(key)}) if key in overrides else chosen
            import_named({key: values[key]})
    if "overrides" in parameters:
        values["overrides"] = overrides
    elif overrides:
        parser.error(f"there are no options under --{next(iter(overrides))}")
    del values["import"]  # it has been acted on
    as_json = values.pop("json")
    show(function(**values), json.dumps if as_json else None)


def _add_argument(parser: _Parser, parameter: inspect.Parameter, text: str, is_positional: bool) -> None:
    kinds, is_list = _alternatives(parameter.annotation)
    required = parameter.default is parameter.empty
    if not required and parameter.default not in (None, False):
        text += f" Default: {parameter.default}."
    options: dict[str, Any] = {"help": text.replace("%", "%%")}
    if kinds == [bool]:
        options["action"] = argparse.BooleanOptionalAction
    else:
        options |= {"type": _converter(kinds), "nargs": "+" if is_list else None}
    if is_positional:
        parser.add_argument(parameter.name, metavar=parameter.name.upper(), **options)
    else:
        spellings = dict.fromkeys(f"--{name}" for name in (parameter.name.replace("_", "-"), parameter.name))
        options["action"] = "extend" if is_list else options.get("action")
        parser.add_argument(*spellings, required=required, default=argparse.SUPPRESS, **options)


def _alternatives(annotation: Any) -> tuple[list[Any], bool]:
    """The types and literal words that a value may be, and whether several values may be given."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return list(members), False
    if origin is dict:  # a class's options come as dotted settings
        return [], False
    if origin in (types.UnionType, typing.Union, list):
        found = [_alternatives(member) for member in members if member is not types.NoneType]
        return [kind for kinds, _ in found for kind in kinds], origin is list or any(many for _, many in found)
    return [annotation], False


def _converter(kinds: list[Any]) -> Callable[[str], Any]:
    def convert(text: str) -> Any:
        if not text:  # such as a shell variable that is not set
            raise argparse.ArgumentTypeError("it is empty")
        if text in kinds:
            return text
        for kind in filter(callable, kinds):
            with suppress(ValueError):
                value = kind(text)
                if not (isinstance(value, float) and math.isnan(value)):  # NaN passes every check of a range
                    return value
        words = {int: "a whole number", float: "a number", Path: "a path"}
        raise argparse.ArgumentTypeError(f"{text} is not {' or '.join(words.get(kind, kind) for kind in kinds)}")

    return convert

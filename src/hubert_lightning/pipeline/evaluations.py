"""A recipe's sections `score`, `align`, `sweep`, `abx` and `probe`. Each holds one entry, or several by name."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args

from jsonargparse import ArgumentParser

from hubert_lightning.errors import UserError
from hubert_lightning.settings.reading import build, merged, one_line_errors

PROBE = "probe"
# Each command's function, and those of its options that a recipe has in a form of its own.
MEASURES = {
    "score": ("evaluation.score:score", ("model", "source")),
    "align": ("inference.align:align", ("model", "source", "format")),
    "sweep": ("evaluation.layers:sweep", ("model", "source", "phones")),
    "abx": ("evaluation.abx:abx", ("model", "source", "phones", "units")),
}
SET_BY_THE_RUN = ("corpus", "out", "errors", "device")
LISTS = ("layer", "lm_weights", "word_scores")  # for which a single value may stand

ProbeTask = Literal["phones", "asr", "speaker"]
Settings = dict[str, Any]


@dataclass(frozen=True)
class Measure:
    """One call of a command that trains nothing."""

    command: str
    place: str
    """Of its settings in the recipe."""
    options: dict[str, Any] = field(default_factory=dict)
    """The command's other options, with their defaults."""
    model: str | None = None
    """A round, `finetune`, `teacher` or any model. By default, the last that suits the command."""
    source: str | None = None
    """By default, the validation audio."""
    phones: str | None = None
    """By default the run's, for the validation audio."""
    units: str | None = None
    """In place of a model, the scored units or the round whose codebook is compared."""
    format: Literal["ctm", "textgrid"] = "ctm"


@dataclass(frozen=True)
class Probe:
    task: ProbeTask
    place: str
    preset: str = "superb"
    """A name in conf/probes, or a file."""
    train: str | list[str] | None = None
    """Its own sources. By default the run's."""
    valid: str | None = None
    lexicon: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)


def function_of(command: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(f"hubert_lightning.{MEASURES[command][0]}")


def asks_for(section: str, written: Settings, overrides: Settings) -> bool:
    """In a file, a section or an entry with nothing in it asks for the defaults. An override of null removes it."""
    if section in overrides and overrides[section] is None:
        if section not in written:
            raise UserError(f"The recipe has no {section} to remove.")
        return False
    return section in written or section in overrides


def read_measures(written: Settings, overrides: Settings) -> dict[str, Measure]:
    """By the names of their stages."""
    measures = {}
    for command in (command for command in MEASURES if asks_for(command, written, overrides)):
        function, own = function_of(command), MEASURES[command][1]
        skipped = {*own, *SET_BY_THE_RUN}
        others = [name for name in inspect.signature(function).parameters if name not in skipped]
        for name, place, layers in _entries(command, [*own, *others], written, overrides):
            settings = merged(*layers)
            options = _options(function, skipped, {key: settings.pop(key) for key in others if key in settings}, place)
            measure = build(Measure, settings | {"command": command, "place": place}, place)
            measures[name] = replace(measure, options=options)
    return measures


def probe_settings(written: Settings, overrides: Settings, inherited: list[Settings]) -> dict[str, Settings]:
    """By the names of their folders. `inherited` are the file's and the overrides' settings for the whole run."""
    probes = {}
    options = [each.name for each in fields(Probe) if each.name != "place"]
    for name, place, layers in _entries(PROBE, options, written, overrides):
        word = place.rpartition(".")[2]
        own = merged({"task": word} if word in get_args(ProbeTask) else {}, layers[1])
        settings = merged(inherited[0], layers[0], own, inherited[1], *layers[2:], {"place": place})
        if settings.get("task") not in get_args(ProbeTask):
            raise UserError(f"{place} needs a `task`: {', '.join(get_args(ProbeTask))}.")
        probes[name] = settings
    return probes


def _entries(
    section: str, options: Collection[str], written: Settings, overrides: Settings
) -> Iterator[tuple[str, str, list[Settings]]]:
    """Each entry's name, its place, and its settings: the file's for all and its own, and the overrides' likewise."""
    sides = [_settings(side.get(section), section) for side in (written, overrides)]
    shared = [{key: value for key, value in side.items() if key in options} for side in sides]
    named = [{key: value for key, value in side.items() if key not in options} for side in sides]
    if not named[0] and (section in written or not named[1]):
        yield section, section, [shared[0], {}, shared[1], {}]
        shared[0] = {}  # the file's settings are that entry's own, and not for any that an override adds
    for name in named[0] | named[1]:
        place = f"{section}.{name}"
        if any(not isinstance(side.get(name), dict | None) for side in named):
            raise UserError(f"{section} has the unknown setting {name}. Choose from: {', '.join(options)}.")
        if name in named[1] and named[1][name] is None:
            if name not in named[0]:
                raise UserError(f"The recipe has no {place} to remove.")
            continue
        own = [side.get(name) or {} for side in named]
        if unknown := [key for side in own for key in side if key not in options]:
            raise UserError(f"{place} has the unknown setting {unknown[0]}. Choose from: {', '.join(options)}.")
        yield f"{section}-{name}", place, [shared[0], own[0], shared[1], own[1]]


def _settings(value: Any, place: str) -> Settings:
    if not isinstance(value, dict | None):
        raise UserError(f"{place} must hold settings, as `name: value`, or {{}} for the defaults, not {value!r}.")
    return value or {}


def _options(function: Callable[..., Any], skipped: set[str], given: Settings, place: str) -> Settings:
    """Checked against the function's own signature."""
    parser = ArgumentParser(exit_on_error=False)
    parser.add_function_arguments(function, skip=set(skipped))
    listed = {name: [given[name]] for name in LISTS if isinstance(given.get(name), int | float)}
    with one_line_errors(place):
        parsed = parser.parse_object(given | listed).as_dict()
    return {name: str(value) if isinstance(value, Path) else value for name, value in parsed.items()}

"""A recipe: any autoencoder, rounds of clustering and training, units to score, fine-tuning and evaluations."""

import itertools
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from hubert_lightning.corpus.mixture import Sampling
from hubert_lightning.errors import UserError
from hubert_lightning.fit.parsing import size_for_task
from hubert_lightning.kernels.precision import Precision
from hubert_lightning.pipeline.evaluations import (
    MEASURES,
    PROBE,
    Measure,
    Probe,
    asks_for,
    probe_settings,
    read_measures,
)
from hubert_lightning.prepare.prepare import MAX_REJECT_SHARE, require_options
from hubert_lightning.runs.stages import AUTOENCODER
from hubert_lightning.settings.classes import Choice, import_named
from hubert_lightning.settings.reading import build, find_settings, leaves, merged, read_settings
from hubert_lightning.tasks import DEFAULT_TASK
from hubert_lightning.tasks.base import find_task
from hubert_lightning.units.choosing import choose_quantizer
from hubert_lightning.units.cluster import require_sample
from hubert_lightning.units.features import BUILT_IN
from hubert_lightning.units.quantizer import Quantizer

TEACHER = "teacher"
FIT_SECTIONS = ("model", "data", "trainer")
RESERVED_NAMES = (TEACHER, AUTOENCODER, "corpus", "stages", "set-aside", "finetune", *BUILT_IN)
SWEPT = {"clusters": "k{}", "lattice": "{}", "context": "context{}"}  # and how each shows in a name


@dataclass(frozen=True)
class Units:
    """The settings of `hubert cluster`."""

    features: Choice = "mfcc"
    """mfcc, gammatone, hog, `teacher`, `autoencoder`, the name of an earlier round, any model, or a class path."""
    layer: int | Literal["best"] | None = None
    clusters: int | None = None
    sample: float | Literal["all"] = 10.0
    standardize: bool = False
    iterations: int = 25
    seed: int = 0
    precision: Precision = "auto"
    lattice: str | None = None
    radius: float | None = None
    context: int = 0
    quantizer: Choice | None = None

    def __post_init__(self) -> None:
        require_sample(self.sample)
        self.choose_quantizer()

    def choose_quantizer(self) -> tuple[Quantizer, dict[str, Any]]:
        return choose_quantizer(self.quantizer, self.clusters, self.lattice, self.radius, self.iterations, self.seed)

    @property
    def arguments(self) -> dict[str, Any]:
        """With the quantizer's defaults filled in."""
        return asdict(self) | self.choose_quantizer()[1]


@dataclass(frozen=True)
class Preparation:
    """The settings of `hubert prepare`."""

    workers: int | None = None
    language: str | None = None
    transcripts: bool = True
    max_seconds: float = 40.0
    video: bool | None = None
    """By default, whether any stage reads it."""
    max_reject_share: float = MAX_REJECT_SHARE
    speech_only: bool = False

    def __post_init__(self) -> None:
        require_options(self.workers, self.max_seconds, self.max_reject_share)


@dataclass(frozen=True)
class Round:
    targets: list[Units | str] | str
    """Each is settings, or the path of units that were made elsewhere. A name alone is that of an earlier round, whose
    units it shares. There are none if its task needs no labels."""
    fit: dict[str, Any]
    """The settings of `hubert fit`."""

    @property
    def clusterings(self) -> list[Units]:
        """The targets that it makes itself."""
        return [each for each in self.targets if isinstance(each, Units)]


@dataclass(frozen=True)
class Finetuning:
    preset: str = "auto"
    """A name in conf/finetune or a file. `auto` and `auto-decoder` go by the hours and the model's size."""
    task: str | None = None
    """By default the preset's, which is ctc unless it says otherwise."""
    train: str | None = None
    """The transcribed source. By default the run's own."""
    valid: str | None = None
    model: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class AutoencoderTraining:
    train: str | list[str] | None = None
    """Its own sources. By default the run's."""
    valid: str | None = None
    sampling: Sampling = Sampling()
    """How its own sources are balanced."""
    model: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    trainer: dict[str, Any] = field(default_factory=dict)


Section = TypeVar("Section", Finetuning, AutoencoderTraining, Probe)


@dataclass(frozen=True)
class Recipe:
    """A recipe's file with the overrides applied, and its names and types checked."""

    autoencoder: AutoencoderTraining | None
    rounds: dict[str, Round]
    scored: dict[str, Units]
    """Units that are only scored, on the validation corpus."""
    finetune: Finetuning | None
    measures: dict[str, Measure]
    """The entries of `score`, `align`, `sweep` and `abx`, by the names of their stages."""
    probes: dict[str, Probe]
    prepare: Preparation
    sampling: Sampling
    shared: dict[str, Any]
    """The `model`, `data` and `trainer` settings given for the whole run."""
    written: list[str]
    """The dotted names of the settings in its file."""
    overridden: list[str]


def read_recipe(name: str, overrides: dict[str, Any], targets: list[str] | None = None) -> Recipe:
    """A round's settings are the size's, then the recipe's, then its own, and then the overrides in the same order.

    `targets` take the place of the first round's.
    """
    path = find_settings(name, ["recipes"])
    written = read_settings(path)
    if targets:
        overrides = _with_first_targets(written, overrides, targets)
    known = ("size", "task", AUTOENCODER, "rounds", "scored", "finetune", *MEASURES, PROBE)
    known += ("prepare", "sampling", *FIT_SECTIONS)
    _require_known(written, known, path)
    _require_known(overrides, known, "The command line")
    both = merged(written, overrides)
    import_named(both, path.parent)
    written_rounds, round_overrides = _section(written, "rounds"), _section(overrides, "rounds")
    if unknown := set(round_overrides) - set(written_rounds):
        raise UserError(f"{name} has no round {unknown.pop()}. Its rounds are: {', '.join(written_rounds)}.")
    rounds: dict[str, Round] = {}
    removed = [key for key, value in round_overrides.items() if value is None]
    for setting in ("size", "task"):
        if setting in both and not written_rounds:
            raise UserError(f"`{setting}` is for rounds, and {name} has none. Remove it.")
    for key in (key for key in written_rounds if key not in removed):
        own, changes = _section(written_rounds, key), _section(round_overrides, key)
        for settings in (own, changes):
            _require_known(settings, ("size", "task", "targets", *FIT_SECTIONS), f"rounds.{key}")
        size = _read_size(changes.get("size", own.get("size", both.get("size", "base"))), path.parent)
        task = merged({"task": DEFAULT_TASK}, size, written, own, overrides, changes)["task"]
        layers = (size_for_task(size, task), written, own, overrides, changes)
        fit = {section: merged(*(_section(layer, section) for layer in layers)) for section in FIT_SECTIONS}
        if task != DEFAULT_TASK:
            fit["task"] = task
        if find_task(task).data_class.needs_labels:
            labelled = [earlier for earlier, each in rounds.items() if each.targets]
            rounds[key] = Round(_targets(key, own.get("targets", {}), changes.get("targets", {}), labelled), fit)
        elif changes.get("targets", own.get("targets")):
            raise UserError(f"rounds.{key} has targets, and {task} needs no labels. Add --rounds.{key}.targets=null.")
        else:
            rounds[key] = Round([], fit)
    _require_removable(written, overrides)
    scored = _scored(_section(both, "scored"), rounds)
    # With no round to apply to, the whole run's settings are the autoencoder's, or fine-tuning's, or else the probes'.
    parts = {part: _section(both, part) for part in (AUTOENCODER, "finetune") if both.get(part) is not None}
    common = [
        {key: _section(each, key) for key in FIT_SECTIONS} for each in ({} if written_rounds else written, overrides)
    ]
    probes = {}
    if asks_for(PROBE, written, overrides):
        probes = probe_settings(written, overrides, [{}, {}] if rounds or parts else common)
    measures = read_measures(written, overrides)
    _require_new_words([*rounds, *scored], [*measures, *probes])
    if parts and not rounds:
        heir = next(iter(parts))
        parts[heir] = merged(common[0], _section(written, heir), common[1], _section(overrides, heir))
    elif not (rounds or probes):
        _require_no_training_settings(merged(*common))
    recipe = Recipe(
        autoencoder=_training(AutoencoderTraining, parts[AUTOENCODER], AUTOENCODER) if AUTOENCODER in parts else None,
        rounds=rounds,
        scored=scored,
        finetune=_training(Finetuning, parts["finetune"], "finetune") if "finetune" in parts else None,
        measures=measures,
        probes={name: _training(Probe, settings, settings["place"]) for name, settings in probes.items()},
        prepare=build(Preparation, _section(both, "prepare"), "prepare"),
        sampling=build(Sampling, _section(both, "sampling"), "sampling"),
        shared={section: _section(both, section) for section in FIT_SECTIONS},
        written=list(leaves(written)),
        overridden=list(leaves(overrides)),
    )
    _require_unused(removed, recipe)
    return recipe


def _with_first_targets(written: dict[str, Any], overrides: dict[str, Any], targets: list[str]) -> dict[str, Any]:
    changes = _section(overrides, "rounds")
    kept = [key for key in _section(written, "rounds") if changes.get(key, {}) is not None]
    if not kept:
        raise UserError("--targets is for a round, and this recipe has none. Leave it out.")
    if "targets" in _section(changes, kept[0]):
        raise UserError(f"--targets takes the place of rounds.{kept[0]}.targets. Give one of them.")
    return merged(overrides, {"rounds": {kept[0]: {"targets": targets}}})


def _require_no_training_settings(settings: dict[str, Any]) -> None:
    if idle := [f"{section}.{key}" for section, own in settings.items() for key in own if key != "wandb"]:
        raise UserError(f"{idle[0]} has no effect, as this recipe trains nothing. Leave it out.")


def _require_new_words(names: list[str], evaluations: list[str]) -> None:
    """Each is the name of a folder and of stages."""
    everything = [*names, *evaluations]
    for name in everything:
        if (
            not re.fullmatch(r"[A-Za-z][\w-]*", str(name), re.ASCII)
            or name in RESERVED_NAMES
            or everything.count(name) > 1
        ):
            what = "a round or scored units" if name in names else "an evaluation"
            raise UserError(f"{name} cannot name {what}. Use a new word of letters, digits, - and _.")


def _read_size(size: Any, beside: Path) -> dict[str, Any]:
    if not isinstance(size, str) or not size:
        found = "empty" if size in (None, "") else repr(size)
        raise UserError(f"`size` is {found}. Give a name such as base or small, or a file, or leave the setting out.")
    path = find_settings(size, ["models"], beside)
    settings = read_settings(path)
    _require_known(settings, ("task", *FIT_SECTIONS), path)
    import_named(settings, path.parent)
    return settings


def _require_removable(written: dict[str, Any], overrides: dict[str, Any]) -> None:
    """An override of null removes a round or scored units. On a group of settings it would do nothing."""
    for key, value in _section(overrides, "scored").items():
        if value is None and key not in _section(written, "scored"):
            known = ", ".join(map(str, _section(written, "scored"))) or "none"
            raise UserError(f"The recipe has no scored.{key} to remove. It scores: {known}.")
    groups = {f"rounds.{key}": own for key, own in _section(overrides, "rounds").items()}
    for place, own in (groups | {part: overrides.get(part) for part in (AUTOENCODER, "finetune")}).items():
        if emptied := [name for name in FIT_SECTIONS if (own or {}).get(name, {}) is None]:
            raise UserError(f"{place}.{emptied[0]} cannot be removed. Override the settings in it one by one.")


def _require_unused(removed: list[str], recipe: Recipe) -> None:
    users: dict[str, list[Any]] = {f"scored.{key}": [units.features] for key, units in recipe.scored.items()}
    for key, own in recipe.rounds.items():
        features = [each.features for each in own.clusterings]
        users[f"rounds.{key}"] = [*features, own.fit["model"].get("init_from")]
        if not isinstance(own.targets, str):  # the name of a round that is not there passes for a path
            users[f"rounds.{key}"] += own.targets
    users |= {each.place: [each.model, each.units] for each in recipe.measures.values()}
    users |= {each.place: [each.model.get("init_from")] for each in recipe.probes.values()}
    for user, names in users.items():
        if gone := [name for name in names if name in removed]:
            raise UserError(f"{user} needs {gone[0]}, which is removed. Add --{user}=null, or give it another model.")
    if not (
        recipe.rounds or recipe.scored or recipe.autoencoder or recipe.finetune or recipe.measures or recipe.probes
    ):
        raise UserError("This recipe has nothing to do. Give it a round, units to score, fine-tuning or an evaluation.")


def _targets(key: str, targets: Any, changed: Any, earlier: list[str]) -> list[Units | str] | str:
    if not isinstance(changed, dict):  # a list replaces the targets; a setting applies to each
        targets, changed = changed, {}
    if isinstance(targets, str) and targets in earlier:
        if changed:
            raise UserError(f"{key} shares the targets of {targets}. Change rounds.{targets}.targets instead.")
        return targets
    targets = targets if isinstance(targets, list) else [targets]
    if not targets or not all(isinstance(each, dict | str) and each != "" for each in targets):
        raise UserError(
            f"rounds.{key}.targets must be settings such as {{features: mfcc}}, the path of another run's units, "
            "a label folder or a codebook, a list of those, or an earlier round."
        )
    if named := [each for each in targets if each in earlier]:
        raise UserError(f"rounds.{key}.targets lists the round {named[0]}. An earlier round's name must stand alone.")
    if changed and not any(isinstance(each, dict) for each in targets):
        raise UserError(f"{key} takes its targets from {targets[0]}, so they have no {next(iter(changed))} to set.")
    place = f"rounds.{key}.targets"
    return [each if isinstance(each, str) else build(Units, merged(each, changed), place) for each in targets]


def _scored(entries: dict[str, Any], rounds: dict[str, Round]) -> dict[str, Units]:
    """An entry with lists of sizes or contexts is a sweep, with a set of units for each combination."""
    scored = {}
    for key in (key for key in entries if entries[key] is not None):
        settings = dict(_section(entries, key))
        if "like" in settings:
            settings = _like(settings.pop("like"), rounds, f"scored.{key}") | settings
            if settings["layer"] is None and settings["features"] in list(rounds):  # it has no layer to compare
                continue
        swept = {name: settings[name] for name in SWEPT if settings.get(name) and isinstance(settings[name], list)}
        for values in itertools.product(*swept.values()):
            chosen = dict(zip(swept, values, strict=True))
            name = "-".join([str(key), *(SWEPT[setting].format(value) for setting, value in chosen.items())])
            if name in scored:
                raise UserError(f"scored.{key} makes the units {name} a second time. Remove one.")
            scored[name] = build(Units, settings | chosen, f"scored.{key}")
    return scored


def _like(name: Any, rounds: dict[str, Round], place: str) -> dict[str, Any]:
    """The settings of a round's first targets."""
    if not isinstance(name, str) or name not in rounds:
        raise UserError(f"{place} is to be like {name}, which is not a round. Name one, or add --{place}=null.")
    targets = rounds[name].targets
    if not targets:
        raise UserError(f"{place} is to be like {name}, which has no targets. Spell its settings out.")
    if isinstance(targets, str):
        return _like(targets, rounds, place)
    if isinstance(targets[0], str):
        raise UserError(f"{place} is to be like {name}, whose targets are made elsewhere. Add --{place}=null.")
    return asdict(targets[0])


def _training(kind: type[Section], settings: dict[str, Any], place: str) -> Section:
    """The settings of `hubert fit` stay as written: checking them here would build any callbacks that they name."""
    own = {name: value for name, value in settings.items() if name not in FIT_SECTIONS}
    model, data, trainer = (_section(settings, name) for name in FIT_SECTIONS)
    return replace(build(kind, own, place), model=model, data=data, trainer=trainer)


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(section := settings.get(name) or {}, dict):
        raise UserError(f"{name} must hold settings, as `name: value`, not {section!r}.")
    return section


def _require_known(settings: dict[str, Any], known: tuple[str, ...], place: str | Path) -> None:
    if unknown := [name for name in settings if name not in known]:
        raise UserError(f"{place} has the unknown setting {unknown[0]}. Choose from: {', '.join(known)}.")

"""Which arms are set side by side, which of their settings differ, and whose scores can be compared."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from hubert_lightning.runs.comparing.arm import UNKNOWN, Arm, Data
from hubert_lightning.runs.comparing.training import AS_IN_TRAINING
from hubert_lightning.settings.resume_guard import value_before

TITLES = {
    "run": "Runs",
    "autoencoder": "Autoencoder",
    "pre-training": "Pre-training",
    "units": "Units",
    "fine-tuning": "Fine-tuning",
    "score": "Error rates",
    "probe": "Probe",
    "abx": "ABX",
    "sweep": "Layers",
    "align": "Alignment",
}
OF_THE_LOSS = ("task", "data.pieces", "model.label_smoothing", "model.ctc_weight")
MAX_NAMED_PARTS = 4


class Section:
    """Arms of one kind, in one table."""

    def __init__(self, arms: list[Arm]) -> None:
        self.arms, self.kind = arms, arms[0].kind
        parts = list(dict.fromkeys(arm.part for arm in arms))
        named = [part for part in parts if part not in ("", self.kind, "finetune")]
        self.title = TITLES[self.kind] + (f": {', '.join(named)}" if 0 < len(named) <= MAX_NAMED_PARTS else "")
        if len(parts) == 1:
            self.names = [arm.run for arm in arms]
        elif len({arm.run for arm in arms}) == 1:
            self.names = [arm.part for arm in arms]
        else:
            self.names = [f"{arm.run}/{arm.part}".removesuffix("/") for arm in arms]
        self.differences = differences(arms)
        """By a setting's name, each arm's value."""
        scored = [arm for arm in arms if set(arm.scores) - {"steps_made", "speed"}]
        self.groups, self._reasons = _comparable_groups(arms, scored)
        """Each arm's, unless all the scores can be compared."""

    @property
    def cautions(self) -> list[str]:
        cautions = [f"{arm.run} has failed in {arm.cause}" for arm in self.arms if arm.cause]
        if self._reasons:
            groups = [group for group in self.groups if group]
            which = (
                "These scores cannot be compared: the rows"
                if len(set(groups)) == len(groups)
                else ("Compare scores only within a group: the groups")
            )
            cautions.append(f"{which} differ in their {_listing(self._reasons)}.")
        if "targets" in self._reasons and not all(arm.targets for arm in self.arms):
            cautions.append("A model with no labels makes its own targets, so its loss is comparable with no other.")
        older = [name for name, arm in self._named if arm.settings.get("data.evaluation") == AS_IN_TRAINING]
        if older and "validation masks" in self._reasons:
            cautions.append(
                f"An earlier release began {_listing(older)}, and validated with the training masks. "
                "`hubert validate` scores such a model afresh."
            )
        if names := self.loss_settings:
            cautions.append(f"The rows differ in {_listing(names)}, so compare the error rates and not the losses.")
        return cautions

    @property
    def loss_settings(self) -> list[str]:
        """Those that differ, and that change what a recogniser's loss and token accuracy count."""
        return [name for name in OF_THE_LOSS if name in self.differences and self.kind == "fine-tuning"]

    @property
    def _named(self) -> Iterator[tuple[str, Arm]]:
        return zip(self.names, self.arms, strict=True)


def sections_of(arms: list[Arm]) -> list[Section]:
    """Arms go together if they have the same name in their runs, or the same targets. So do those left over."""
    sections = []
    for kind in TITLES:
        own = [arm for arm in arms if arm.kind == kind]
        tables: list[tuple[set[str], list[int]]] = []  # what links a table's arms, and their numbers
        for number, arm in enumerate(own):
            links, members = {f"part {arm.part}"}, [number]
            if arm.targets and arm.targets is not UNKNOWN:
                links.add(f"targets {_identity(arm.targets)}")
            for table in [table for table in tables if table[0] & links]:
                tables.remove(table)
                links, members = links | table[0], members + table[1]
            tables.append((links, sorted(members)))
        numbers = sorted(members for _, members in tables if len(members) > 1)
        left = sorted(members[0] for _, members in tables if len(members) == 1)
        if numbers and len(left) == 1 and [arm.run for arm in own].count(own[left[0]].run) == 1:
            numbers[-1].append(left.pop())  # or its run would be compared with nothing
        numbers.append(left)
        sections += [Section([own[number] for number in members]) for members in sorted(filter(None, numbers))]
    return sections


def differences(arms: list[Arm]) -> dict[str, list[Any]]:
    found = {}
    for name in dict.fromkeys(name for arm in arms for name in arm.settings):
        tasks = [arm.settings.get("task") for arm in arms if name in arm.settings]
        values = [arm.settings[name] if name in arm.settings else _if_absent(arm, name, tasks) for arm in arms]
        if _differ(values):
            found[name] = values
    # The labels for training and for validation come from the same codebook.
    if "data.valid_labels" in found and "data.train_labels" in found:
        del found["data.valid_labels"]
    return found


def _if_absent(arm: Arm, name: str, tasks_with_it: list[Any]) -> Any:
    """Another task lacks a setting, an earlier release had one value for it, and config.yaml leaves out a null."""
    takes_its_shape = name.startswith("model.encoder.") and arm.settings.get("model.init_from")
    lacks_its_stage = "task" not in arm.settings and "init_args" not in name  # as a run that prepares nothing does
    if takes_its_shape or lacks_its_stage or arm.settings.get("task") not in tasks_with_it:
        return UNKNOWN
    *_, section, key = f".{name}".split(".")
    if "init_args" in name:
        return None
    whole = value_before("", section, None)  # as `noise` is, with all its settings
    return whole.get(key) if isinstance(whole, dict) else value_before(section, key, None)


def _differ(values: Iterable[Any]) -> bool:
    return len({_identity(value) for value in values if value is not UNKNOWN}) > 1


def _identity(value: Any) -> str:
    """Alike for values that mean the same, such as 10 and 10.0."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_identity, value))}]"
    if isinstance(value, Data):
        return value.fingerprint
    is_whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if is_whole else value, default=str)


def _comparable_groups(arms: list[Arm], scored: list[Arm]) -> tuple[list[str | None], list[str]]:
    """A letter for each arm that has scores, and what the groups differ in."""
    names = dict.fromkeys(name for arm in scored for name in arm.basis)
    reasons = [name for name in names if _differ(arm.basis.get(name, UNKNOWN) for arm in scored)]
    if "validation audio" in reasons:  # these follow from it
        reasons = [name for name in reasons if name != "number of utterances"]
    letters: dict[str, str] = defaultdict(lambda: _letters(len(letters)))
    groups: list[str | None] = []
    for arm in arms:
        has_group = reasons and any(arm is each for each in scored)
        groups.append(letters[_identity([arm.basis.get(name, UNKNOWN) for name in reasons])] if has_group else None)
    return groups, reasons


def _letters(number: int) -> str:
    """A to Z, and then AA."""
    return (_letters(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def _listing(words: list[str], most: int = 6) -> str:
    words = words if len(words) <= most else [*words[: most - 1], f"{len(words) - most + 1} more"]
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]
